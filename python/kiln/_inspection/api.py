"""The public functions. They import the rest when they are called."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from kiln._inspection.report import Report
    from kiln._inspection.verdict import Verdict


def explain(function: Callable[..., Any], /, **options: Any) -> Callable[..., "Report"]:
    """Gives a function with the same arguments, whose result says what Kiln did, and why.

    It runs `function` several times, with a backward pass if a result needs gradients. Tensors that
    it writes and the random generators are put back; other Python state is not.

    function: a plain one is compiled with `options`, which are kiln.compile's. Of one that
        kiln.compile has made, the report also covers earlier calls.
    """
    from kiln._inspection.explainer import Explainer

    return Explainer(function, options)


def verify(function: Callable[..., Any], /, **options: Any) -> Callable[..., "Verdict"]:
    """Gives a function with the same arguments, whose result is true if Kiln agrees with eager.

    Results, gradients and written tensors are compared, with float64 as the referee. If they
    disagree, the verdict names the first op that goes wrong, its kernel and its line. `function` is
    run and compiled as for `explain`, but always afresh.
    """
    from kiln._inspection.verdict import Verifier

    return Verifier(function, options)
