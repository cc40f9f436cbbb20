"""Serves a backward pass under create_graph=True by one more compiled call.

That call computes the forward again and then the gradients, so it has a backward of its own, and
this file serves that in turn. Derivatives of any order follow.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from kiln import _native
from kiln._autograd import rewinding
from kiln._autograd.call import Call
from kiln._autograd.derivative_function import Derivative
from kiln._base.errors import KilnError
from kiln._private import autograd, eager
from kiln._recording import wrappers
from kiln._recording.backward import WATCHED_TWICE, Pattern

_Tensors = dict[int, torch.Tensor]


def _obstacle(call: Call, pattern: Pattern, tangents: Mapping[int, torch.Tensor]) -> str:
    """Says why only eager can serve the pass, if that is so."""
    interface = call.passes.interface
    if interface.effect:
        return f"it is differentiated again, and {interface.effect} must not run twice"
    if interface.writes.adds_to_logs or interface.assigned:
        return "it is differentiated again, and adds to a log or sets a .grad"
    if interface.generators and interface.topology.has_python_nodes:
        return "it is differentiated again, and its backward pass may draw"
    if pattern.cut or min(pattern.wanted or [0]) < 0:
        return WATCHED_TWICE
    is_plain = not interface.has_subclasses and all(map(wrappers.is_ordinary, tangents.values()))
    if not is_plain or any(interface.result_paths[k] is None for k in tangents):
        return "it is differentiated again, through a result of an unusual kind"
    if not interface.settings.differ_only_by_modes():
        return "it is differentiated again, under other settings than it ran with"
    return ""


def gradients_of(
    call: Call, pattern: Pattern, tangents: Mapping[int, torch.Tensor]
) -> tuple[_Tensors, Any] | None:
    """Gives them by input, with the new call's lowest node if it was replayed.

    It gives None if the pass is left to eager.
    """
    passes, interface = call.passes, call.passes.interface
    if reason := _obstacle(call, pattern, tangents):
        passes.give_up(reason)
    if passes.is_eager or eager.mode_count() or rewinding.changed_inputs(call):
        return None
    inputs = tuple([call.picked[k] for k in interface.differentiable_inputs])
    given = tuple(sorted(tangents))
    wanted = tuple(range(len(inputs)) if pattern.wanted is None else sorted(pattern.wanted))
    if not (wanted and all(x.requires_grad for x in inputs)):
        return None
    key = given, wanted, pattern.settings[0]
    if key not in passes.derivatives:
        function = Derivative(passes.subject.function, interface.result_paths, given, wanted)
        passes.add_derivative(key, function)
    arguments = call.args, call.kwargs, inputs, tuple([tangents[k] for k in given])
    gradients, node = _call_rewound(call, passes.derivatives[key], arguments)
    if node is None and not passes.is_eager:
        # That was a recording. Its own graph would have each origin compile a backward pass that
        # merging then makes needless, so a replay takes its place.
        del gradients
        gradients, node = _call_rewound(call, passes.derivatives[key], arguments)
    return {k: own for k, own in zip(wanted, gradients, strict=True) if own is not None}, node


def _call_rewound(call: Call, derivative: Callable[..., Any], arguments: Any) -> tuple[Any, Any]:
    changes = [
        *rewinding.tensors_put_back(call, []),
        *rewinding.state_put_back(call),
        *rewinding.writes_taken_back(call),
        *rewinding.generators_put_back(call),
        *call.passes.interface.settings.modes_put_back(),
    ]
    gradients, results = _native.call_within(changes, derivative, arguments, {})
    nodes = (x.grad_fn for x in results if x is not None)
    return gradients, next((lowest_node(own) for own in nodes if hasattr(own, "level")), None)


def lowest_node(node: Any) -> Any:
    """Takes the node of any level of a replayed call."""
    while node.level:
        node = node.next_functions[0][0]
    return node


class _Tripwire(torch.autograd.Function):
    """Stands for the edges that eager has from such gradients to the results that it had saved.

    No gradient takes them here, which shows only if somebody looks at those results' gradients.
    """

    @staticmethod
    def forward(ctx: Any, call: Call, results: Sequence[torch.Tensor], *tensors: Any) -> Any:
        ctx.set_materialize_grads(False)
        ctx.passes, ctx.results = call.passes, results
        return tuple([x.detach() for x in tensors[len(results) :]])

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        if any(map(autograd.is_watched, ctx.results)):
            ctx.passes.give_up(WATCHED_TWICE)
            raise KilnError(
                "This backward pass goes through a gradient that was made with create_graph=True, "
                "and looks at the gradient of a compiled function's result. Kiln cannot give that "
                "for this call, since earlier ones did not look. Later calls run eagerly."
            )
        return None, None, *[None] * len(ctx.results), *gradients


eager.hide_from_dynamo(_Tripwire.backward.__code__)


def tied_to_results(call: Call, gradients: _Tensors, results: Sequence[torch.Tensor]) -> _Tensors:
    """`results` are those of the call that its own nodes had saved, and that are still alive."""
    tied = {k: own for k, own in gradients.items() if own.requires_grad}
    if not (results and tied):
        return gradients
    made = _Tripwire.apply(call, results, *results, *tied.values())
    return gradients | dict(zip(tied, made, strict=True))
