"""A model may ask whether it is being exported, but only the user's code may then differ."""

import ctypes

import kiln
import pytest
import torch
from harness import randn
from packages import Calling, check_at
from torch.export import Dim


def installed(body):
    """Gives a function of `x` that seems to come from a library."""
    scope = {"torch": torch}
    exec(compile(f"def run(x):\n    {body}", "/lib/site-packages/library.py", "exec"), scope)
    return scope["run"]


@pytest.fixture
def export(tmp_path):
    def export(model, rows=3):
        path, shapes = tmp_path / "a.kiln", [({0: Dim("rows", min=2, max=999)},)]
        kiln.export(model, randn(rows, 2), path=path, dynamic_shapes=shapes, target="native")
        return kiln.load(path)

    return export


@pytest.mark.parametrize("question", ["is_compiling", "is_exporting"])
def test_a_library_that_would_differ_is_not_told(export, question):
    function = installed(f"return x.cumsum(0) if torch.compiler.{question}() else x + 1")
    check_at(export(Calling(function)), function, ([randn(n, 2)] for n in (2, 7)))


def test_a_library_that_would_differ_in_one_variant_is_not_told(export):
    function = installed("return x * (2 if len(x) > 9 and torch.compiler.is_compiling() else 3)")
    check_at(export(Calling(function)), function, ([randn(n, 2)] for n in (2, 17)))


def test_a_library_keeps_a_shortcut_that_needs_no_data(export):
    function = installed("return x + 1e-6 if torch.compiler.is_exporting() else x * 1")
    x = randn(5, 2)
    assert torch.equal(export(Calling(function))(x), x)


@pytest.mark.parametrize("shortcut", ["x.isnan().any()", "len(x) > 9", "ctypes.CDLL(None).abs(0)"])
def test_a_library_is_told_if_its_shortcut_would_cost_the_package(tmp_path, shortcut):
    body = f"import ctypes; return x if not torch.compiler.is_compiling() and {shortcut} else x * 1"
    path, shapes = tmp_path / "a.kiln", [({0: Dim.AUTO},)]
    function = installed(body)
    summary = kiln.export(Calling(function), randn(3, 2), path=path, dynamic_shapes=shapes)
    assert not summary.needs_libtorch
    check_at(kiln.load(path), function, ([randn(n, 2)] for n in (2, 17)))


def test_a_library_that_differs_and_must_be_told_is_refused(export, tmp_path):
    function = installed("return -x if torch.compiler.is_compiling() or x.isnan().any() else x + 1")
    with pytest.raises(kiln.KilnError, match="exporting changes the values of output"):
        export(Calling(function))
    assert not list(tmp_path.iterdir())


def test_a_library_that_would_leave_a_result_out_is_not_told(export):
    function = installed("return (x + 1,) if torch.compiler.is_exporting() else (x + 1, x * 2)")
    check_at(export(Calling(function)), function, [[randn(5, 2)]])


def test_the_users_own_question_gets_a_yes(export):
    loaded = export(Calling(lambda x: x.sigmoid() if torch.compiler.is_exporting() else x + 1))
    check_at(loaded, torch.sigmoid, [[randn(5, 2)]])


class Counting(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.ask, self.calls = installed("return torch.compiler.is_compiling()"), []
        self.register_buffer("total", torch.zeros(2))

    def forward(self, *inputs):
        if not self.ask(None):
            self.calls.append(torch.rand(()))
            self.total += 1
        return inputs[0] * 2


def test_the_comparison_leaves_the_model_and_the_generator_alone(tmp_path):
    model, x = Counting(), randn(3, 2)
    state = torch.get_rng_state()
    kiln.export(model, x, path=tmp_path / "a.kiln", target="native")
    assert not model.calls and not model.total.any() and torch.equal(torch.get_rng_state(), state)


# The text of a traced size may have as many letters as the example's has digits.
@pytest.mark.parametrize("rows", [3, 128])
def test_a_trace_that_misses_a_use_of_a_size_is_refused(export, rows):
    with pytest.raises(kiln.KilnError, match="exporting changes the values of output"):
        export(Calling(lambda x: x * len(str(x.size(0)))), rows)


def test_a_trace_with_a_loop_and_a_branch_is_compared_whole(export):
    def function(x):
        def grow(k, y):
            return k + 1, torch.cond(k < 2, lambda: y * 2, lambda: y + 1)

        start = torch.tensor(ctypes.CDLL(None).abs(0))  # This cannot be recorded.
        return torch.while_loop(lambda k, _: k < 3, grow, (start, x))[1]

    check_at(export(Calling(function)), lambda x: 4 * x + 1, ([randn(n, 2)] for n in (2, 7)))


def test_a_trace_that_agrees_is_kept(export):
    def function(x):
        return x * ctypes.CDLL(None).abs(-3) + x.size(0)

    check_at(export(Calling(function)), function, ([randn(n, 2)] for n in (2, 7)))
