"""A package is right at every size that it takes, or is not written."""

import itertools
import math

import kiln
import pytest
import torch
import transformers as hf
from architectures import DECODER
from harness import randn
from kiln._export.nesting import tensors_in
from packages import Calling, check_at
from torch import nn
from torch.export import Dim


@pytest.fixture
def export(tmp_path):
    """Gives the loaded package and its summary. One CPU level is enough for these tests."""

    def export(source, *args, **named):
        path = tmp_path / "model.kiln"
        summary = kiln.export(source, *args, path=path, target="native", **named)
        return kiln.load(path), summary

    with torch.no_grad():
        yield export


def by_length(x):
    if (length := x.size(0)) == 1:
        return x + 1
    return x[-8:].sum(0, keepdim=True) if length > 20 else x * length


def with_values_from_data(x):
    return by_length(x)[0] + x[x > 0].sum()


@pytest.mark.parametrize("function", [by_length, with_values_from_data])
def test_each_branch_on_a_size_has_a_variant(export, function):
    loaded, summary = export(
        Calling(function), randn(5, 3), dynamic_shapes=[({0: Dim("n", min=1)},)]
    )
    assert summary.variants == 3 and summary.needs_libtorch == (function is not by_length)
    calls = [[randn(n, 3)] for n in (1, 2, 3, 20, 21, 300)]
    check_at(loaded, function, [*calls, [-torch.ones(4, 3)]])


def test_a_branch_between_two_sizes_and_on_a_remainder(export):
    def function(x, y):
        return (x.sum() if len(x) > 3 * len(y) else y.sum()) * (
            math.sqrt(len(y)) if len(x) % 4 else 5
        )

    shapes = [({0: Dim("m", min=2)}, {0: Dim("n", min=2)})]
    loaded, _ = export(Calling(function), (randn(5), randn(6)), dynamic_shapes=shapes)
    sizes = itertools.product((2, 4, 7, 8, 41, 400), (2, 13))
    check_at(loaded, function, ((randn(m), randn(n)) for m, n in sizes))


def test_an_empty_batch_is_taken_where_the_model_takes_it(export):
    model, shapes = nn.Sequential(nn.Linear(3, 4), nn.LayerNorm(4)), [{0: Dim("batch", min=0)}]
    loaded, summary = export(model, randn(1, 3), dynamic_shapes=shapes)
    assert not summary.needs_libtorch and "[s0, 4]" in summary.outputs["output"]
    check_at(loaded, model, ([randn(n, 3)] for n in (0, 1, 2, 9)))
    _, summary = export(Calling(lambda x: x.amax(0)), randn(4, 3), dynamic_shapes=[(shapes[0],)])
    assert summary.inputs["args_0"].endswith("with s0 from 1")


def test_a_squeezed_dimension_goes_as_in_eager(export):
    loaded, _ = export(Calling(torch.squeeze), randn(4, 1, 3), dynamic_shapes=[({0: Dim("n")},)])
    check_at(loaded, torch.squeeze, ([randn(n, 1, 3)] for n in (1, 2)))


def row_by_row(x):
    total = 0
    for k in range(len(x)):
        total = total * 2 + x[k]
    return total


def test_a_loop_over_a_size_fits_a_short_range_and_else_names_its_line(export):
    def attempt(most):
        shapes = [({0: Dim("n", min=1, max=most)},)]
        return export(Calling(row_by_row), randn(3, 2), dynamic_shapes=shapes)[0]

    check_at(attempt(4), row_by_row, ([randn(n, 2)] for n in range(1, 5)))
    with pytest.raises(kiln.KilnError, match=r"exact value \(.*test_export_ranges.py:\d+\)"):
        attempt(1000)


def test_a_range_in_which_the_model_raises_is_refused_or_narrowed(export):
    table = randn(16)
    model = Calling(lambda x: x + table[: len(x)])
    with pytest.raises(kiln.KilnError, match=r"at n=\d+, it raises .*test_export_ranges.py:\d+"):
        export(model, randn(5), dynamic_shapes=[({0: Dim("n")},)])
    loaded, summary = export(model, randn(5), dynamic_shapes=[({0: Dim.AUTO},)])
    assert summary.inputs["args_0"].endswith("from 1 to 16")
    check_at(loaded, model, ([randn(n)] for n in (1, 16)))


def test_sizes_that_are_not_named_follow_the_others(export):
    def function(past, new, mask):
        return torch.cat([past, new]) * mask

    shapes = [({0: Dim("past")}, {0: Dim("new", min=1)}, {0: Dim.AUTO})]
    loaded, summary = export(
        Calling(function), (randn(3), randn(2), randn(5)), dynamic_shapes=shapes
    )
    assert summary.inputs["args_2"].startswith("float32[s0 + s1]")
    sizes = itertools.product((0, 1, 6), (1, 4))
    check_at(loaded, function, ((randn(m), randn(n), randn(m + n)) for m, n in sizes))


def test_one_tensor_given_twice_is_two_inputs(export):
    x = randn(3)
    check_at(export(Calling(torch.sub), (x, x))[0], torch.sub, [(randn(3), randn(3))])


@pytest.mark.parametrize(
    ("shapes", "said"),
    [
        ({"other": None}, "the example has only"),
        ([({2: Dim("n")},)], "it has 2 dimensions"),
        ([({0: Dim("n", max=3)},)], "it is 4, which .* does not allow"),
        ([((Dim("n"), Dim("n")),)], "it makes n 3"),
        ([({0: "n"},)], "'n' is no Dim"),
    ],
)
def test_a_wrong_declaration_is_explained(export, shapes, said):
    with pytest.raises(kiln.KilnError, match=said):
        export(Calling(torch.neg), randn(4, 3), dynamic_shapes=shapes)


class Averaging(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(3))

    def forward(self, x):
        self.mean = self.mean.lerp(x.mean(0), 0.5)
        return x - self.mean


@pytest.mark.parametrize("route", ["module", "program", "functional"])
def test_a_buffer_that_is_assigned_is_state(export, route):
    model, x, shapes = Averaging(), randn(4, 3), [{0: Dim("n", min=1)}]
    if route == "module":
        loaded, summary = export(model, x, dynamic_shapes=shapes)
    else:
        program = torch.export.export(model, (x,), dynamic_shapes=shapes)
        loaded, summary = export(program.run_decompositions() if route == "functional" else program)
    assert summary.mutable_buffers == ("mean",) and not model.mean.any()
    check_at(loaded, model, ([randn(n, 3)] for n in (4, 1, 7)))


def test_a_scatter_into_an_expanded_tensor(export):
    def function(row, x):
        return row.expand(x.size(0), 3).select_scatter(x, 1, 0) + x[x > 0].sum()

    shapes = [(None, {0: Dim("n", min=2)})]
    loaded, _ = export(Calling(function), (randn(3), randn(4)), dynamic_shapes=shapes)
    check_at(loaded, function, [(randn(3), randn(6))])


def test_a_cache_goes_out_and_comes_back(export):
    model = hf.LlamaForCausalLM(hf.LlamaConfig(**DECODER | {"use_cache": True})).eval()
    tokens, length = torch.randint(99, (1, 9)), Dim("length", min=1, max=64)
    example = {"input_ids": tokens[:, :3], "past_key_values": model(tokens).past_key_values}
    shapes = {"input_ids": {1: length}, "past_key_values": {2: Dim("past", min=1, max=64)}}
    start, _ = export(model, tokens, dynamic_shapes=[{1: length}])
    go_on, summary = export(model, example, dynamic_shapes=shapes)
    assert not summary.needs_libtorch and "past_key_values.layers.0.keys" in summary.inputs
    result = start(tokens[:, :4])
    for begin, end in ((4, 5), (5, 8), (8, 9)):
        assert type(result.past_key_values) is hf.DynamicCache
        result = go_on(tokens[:, begin:end], result.past_key_values)
        torch.testing.assert_close(result.logits, model(tokens).logits[:, begin:end])


def test_a_sliding_window_and_the_count_in_its_cache(export):
    config = hf.MistralConfig(**DECODER | {"use_cache": True, "sliding_window": 6})
    model, shapes = hf.MistralForCausalLM(config).eval(), [{1: Dim("length", min=1, max=64)}]
    loaded, _ = export(model, torch.randint(99, (2, 4)), dynamic_shapes=shapes)
    for length in (1, 2, 5, 6, 7, 30):
        ours, eagers = (own(torch.arange(2 * length).view(2, -1)) for own in (loaded, model))
        torch.testing.assert_close(tensors_in(ours), tensors_in(eagers))
        assert ours.past_key_values.get_seq_length() == length


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (nn.LSTM, {"num_layers": 2, "bidirectional": True, "batch_first": True}),
        (nn.GRU, {"num_layers": 2, "bias": False}),
        (nn.RNN, {"bidirectional": True}),
        (nn.RNN, {"nonlinearity": "relu"}),
    ],
)
def test_a_recurrent_network_takes_any_length(kind, options, export):
    model = kind(12, 37, **options).eval()
    shapes = ({0: Dim("rows", min=2, max=900), 1: Dim("columns", min=2, max=900)},)
    package, summary = export(model, randn(3, 5, 12), dynamic_shapes=shapes)
    assert not summary.needs_libtorch and summary.variants == 1
    for sizes in ((2, 2), (300, 11), (9, 70)):
        x = randn(*sizes, 12)
        torch.testing.assert_close(package(x), model(x), check_stride=True)
