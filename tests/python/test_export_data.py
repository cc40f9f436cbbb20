"""A package holds for any data: in its branches and loops, and in the sizes that data decide."""

import os

import kiln
import numpy
import pytest
import torch
from harness import randn, run_python
from packages import FIXTURES, Calling, check_at, halved_if_positive
from torch import nn
from torch.export import Dim

ROWS = [({0: Dim("rows", min=1, max=500)},)]


@pytest.fixture(params=["module", "program"])
def export(request, tmp_path):
    """Gives the loaded package and its summary."""

    def export(model, *args, shapes=None):
        model, path = model if isinstance(model, nn.Module) else Calling(model), tmp_path / "a.kiln"
        if request.param == "module":
            summary = kiln.export(model, args, path=path, dynamic_shapes=shapes, target="native")
        else:
            program = torch.export.export(model, args, dynamic_shapes=shapes)
            summary = kiln.export(program, path=path, target="native")
        return kiln.load(path), summary

    with torch.no_grad():
        yield export


def with_positives(rows, count):
    x = -1 - torch.rand(rows * 3)
    x[torch.randperm(rows * 3)[:count]] *= -1
    return x.view(rows, 3)


class Routed(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(3, 20), nn.Linear(3, 20)

    def inner(self, x):
        return torch.cond(x[0, 0] > 0, lambda: self.first(x).relu(), lambda: self.second(x * 2))

    def forward(self, x):
        shared = x.exp()
        y = torch.cond(x.sum() > 0, self.inner, lambda x: self.second(shared - x), (x,))
        return y + shared.sum()


def test_nested_branches_with_weights(export, real_machine):
    model, device = Routed().to(real_machine.device), real_machine.device
    loaded, summary = export(model, randn(4, 3).to(device), shapes=ROWS[0])
    assert not summary.needs_libtorch

    def in_eager(x):
        if x.sum() <= 0:
            return model.second(x.exp() - x) + x.exp().sum()
        return (model.first(x).relu() if x[0, 0] > 0 else model.second(x * 2)) + x.exp().sum()

    calls = [torch.full((n, 3), value) for n in (1, 9) for value in (-1.0, 1.0)]
    calls.append(torch.tensor([[-1.0, 2, 3]] * 2))
    check_at(loaded, in_eager, ([x.to(device)] for x in calls))


def halved_until_small(x):
    def halve(x, turns):
        return x / 2, turns + 1

    return torch.while_loop(lambda x, _: x.abs().max() > 1, halve, (x, x.new_zeros(())))


def test_a_loop_takes_any_number_of_turns(export, real_machine):
    def in_eager(x):
        turns = x.abs().max().log2().ceil().clamp(min=0)
        return x / 2**turns, turns

    device = real_machine.device
    loaded, summary = export(halved_until_small, randn(4, 3).to(device) * 9, shapes=ROWS)
    assert not summary.needs_libtorch
    calls = [[randn(n, 3).to(device) * scale] for n in (1, 7) for scale in (0.01, 3, 1e6)]
    check_at(loaded, in_eager, calls)
    small = calls[0][0]
    assert loaded(small)[0].data_ptr() != small.data_ptr()


def test_a_loop_that_counts_in_an_integer(export):
    def by_rows(x):
        def add_row(k, total):
            torch._check(k >= 0)
            torch._check(k < x.size(0))
            return k + 1, total * 0.5 + x[k]

        return torch.while_loop(lambda k, _: k < x.size(0), add_row, (0, x.new_zeros(3)))[1]

    def in_eager(x):
        return sum(row * 0.5**k for k, row in enumerate(x.flip(0)))

    loaded, summary = export(by_rows, randn(4, 3), shapes=ROWS)
    assert not summary.needs_libtorch
    check_at(loaded, in_eager, ([randn(n, 3)] for n in (1, 2, 40)))


@pytest.mark.parametrize("is_new", [True, False])
def test_branches_and_loops_run_without_pytorch(tmp_path, is_new):
    path = tmp_path / "a.kiln" if is_new else FIXTURES / "halving-v2.kiln"
    if is_new:
        kiln.export(Calling(halved_if_positive), randn(2), path=path, target="native")
    elif os.uname().machine != "x86_64":
        pytest.skip("its kernels are for x86-64")
    done = run_python(f"""
        import sys, kiln, numpy
        model = kiln.load("{path}")
        print([model(numpy.float32([x, 1])).tolist() for x in (8, -8)], "torch" in sys.modules)
    """)
    assert done.stdout.strip() == "[[1.0, 0.125], [8.0, -1.0]] False", done.stderr


def doubled_where_positive(x):
    y = x.clone()
    y[x > 0] = x[x > 0] * 2
    return y


def by_experts(x):
    out, (weights, chosen) = torch.zeros_like(x), x.softmax(1).topk(2)
    for k, mask in enumerate(torch.nn.functional.one_hot(chosen, 3).unbind(2)):
        rows, ranks = torch.where(mask)
        out.index_add_(0, rows, (x[rows] + k).sin_() * weights[rows, ranks, None])
    return out


def counted_out(x):
    return torch.cond((x > 0).nonzero().size(0) > 1, lambda: x + 1, lambda: x - 1)


FROM_DATA = {
    "masked": lambda x: x[x > 0] * 2,
    "rows": lambda x: x[x[:, 0] > 0].softmax(1) @ x.T,
    "positions": lambda x: torch.where(x > 0),
    "selected": lambda x: x.masked_select(x > 0).sum(),
    "distinct": lambda x: x.clamp(min=0).unique(return_inverse=True, return_counts=True),
    "joined": lambda x: torch.cat([x[x > 0], x[x < -1.5], x[0]]).cumsum(0),
    "experts": by_experts,
    "written": doubled_where_positive,
    "scaled": lambda x: x * x.max().item() + (x > 0).sum().item(),
}


@pytest.mark.parametrize("count", [0, 5])
@pytest.mark.parametrize("name", FROM_DATA)
def test_sizes_and_numbers_from_data(export, name, count):
    loaded, _ = export(FROM_DATA[name], with_positives(4, count), shapes=ROWS)
    cases = [(1, 0), (1, 1), (1, 3), (5, 0), (5, 1), (5, 2), (5, 15), (40, 77)]
    check_at(loaded, FROM_DATA[name], ([with_positives(*case)] for case in cases))


@pytest.mark.parametrize(
    "function",
    [lambda x: x[x > 0][1:4], lambda x: x[x > 0][-3:], lambda x: x[: (x > 0).sum().item()]],
)
def test_slices_clamp_as_in_eager(tmp_path, function):
    kiln.export(Calling(function), with_positives(9, 5), path=tmp_path / "a.kiln", target="native")
    calls = ([with_positives(9, count)] for count in (0, 1, 2, 3, 4, 9, 20))
    check_at(kiln.load(tmp_path / "a.kiln"), function, calls)


def test_integers_counted_with_a_float_step(export):
    def distances(x):
        return torch.arange(x.size(0), -x.size(0), -2.0, dtype=torch.int64) * x.sum()

    loaded, summary = export(distances, randn(4, 3), shapes=ROWS)
    assert not summary.needs_libtorch
    check_at(loaded, distances, ([randn(rows, 3)] for rows in (1, 2, 7)))


def test_a_branch_on_a_size_from_data(export):
    loaded, _ = export(counted_out, with_positives(4, 5))
    calls = ([with_positives(4, count)] for count in (0, 1, 2, 9))
    check_at(loaded, lambda x: x + (1 if (x > 0).sum() > 1 else -1), calls)


def test_data_that_break_a_check_are_an_error(export):
    def zeros(x):
        count = x.sum().item()
        torch._check(count >= 0)
        return torch.zeros(count)

    loaded, _ = export(zeros, torch.tensor([2, 3]))
    check_at(loaded, zeros, ([torch.tensor([n, 0])] for n in (0, 1, 8)))
    with pytest.raises(kiln.KilnError, match="breaks a condition"):
        loaded(torch.tensor([-4, 0]))


def if_any(x):
    return x + 1 if len(x[x > 0]) > 0 else x


def if_positive(x):
    return x + 1 if x.sum() > 0 else x


def if_caught(x):
    try:
        return if_any(x)
    except Exception:
        return x


def writes_outside(x):
    y = x.clone()
    return torch.cond(x.sum() > 0, lambda: y.zero_() + 1, lambda: y + 1) + y


def unequal(x):
    return torch.cond(x.sum() > 0, lambda: x[:1] + 1, lambda: x + 1)


@pytest.mark.parametrize(
    ("function", "said"),
    [
        (if_any, r"decides by a size .*test_export_data.py:\d+"),
        (if_positive, r"decides by the values .*test_export_data.py:\d+"),
        (if_caught, "decides by a size"),
        (lambda x: x[x > 0].squeeze(), "decides by a size"),
        (writes_outside, "writes to a tensor that it has not made"),
        (unequal, "differ in their sizes"),
    ],
)
def test_what_would_hold_only_for_some_data_is_refused(tmp_path, function, said):
    with pytest.raises(kiln.KilnError, match=said):
        kiln.export(Calling(function), with_positives(4, 5), path=tmp_path / "a.kiln")


@torch.library.custom_op("export_data::pairs", mutates_args=())
def pairs(x: torch.Tensor) -> torch.Tensor:
    return torch.cat([x, -x])


pairs.register_fake(lambda x: x.new_empty(2 * x.size(0), x.size(1)))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: torch.linalg.svdvals(x) + 1,
        lambda x: pairs(x).view(-1, 6).sum(0),
        lambda x: x.sigmoid().erfinv_().median(0).values,
    ],
)
def test_ops_that_kiln_has_no_rule_for(export, function):
    loaded, summary = export(function, randn(2, 3), shapes=[({0: Dim.AUTO},)])
    assert summary.needs_libtorch
    check_at(loaded, function, ([randn(n, 3)] for n in (2, 3)))


def test_an_output_that_numpy_has_no_dtype_for(tmp_path):
    model = Calling(lambda x: (x.to(torch.float8_e4m3fn), x.bfloat16(), -x))
    summary = kiln.export(model, randn(3), path=tmp_path / "a.kiln", target="native")
    assert summary.outputs["output.0"].startswith("float8_e4m3fn[3]")
    narrow, half, plain = kiln.load(tmp_path / "a.kiln")(numpy.ones(3, "f"))
    assert narrow.float().tolist() == half.tolist() == (-plain).tolist() == [1, 1, 1]
    assert isinstance(plain, numpy.ndarray)


def test_a_custom_op_that_only_tracing_would_choose_is_left_out(tmp_path):
    def function(x):
        if not torch.compiler.is_compiling() and not x.any():
            return torch.cat([x, x])
        return pairs(x) if torch.compiler.is_compiling() else torch.cat([x, -x])

    path = tmp_path / "a.kiln"
    assert not kiln.export(Calling(function), randn(2, 3), path=path).needs_libtorch
    check_at(kiln.load(path), function, [[randn(2, 3)]])
