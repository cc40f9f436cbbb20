"""What goes into and comes out of kiln.compile."""

import collections
import copy
import dataclasses
import gc
import inspect
import io
import pickle
import weakref

import kiln
import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from architectures import DECODER
from harness import Counts, randn
from torch import nn

Pair = collections.namedtuple("Pair", "first second")


@dataclasses.dataclass(slots=True)
class Batch:
    x: torch.Tensor
    extras: dict


class Scaled(nn.Linear):
    def forward(self, x: torch.Tensor, scale: float = 2.0) -> torch.Tensor:
        return super().forward(x) * scale

    def twice(self, x):
        return self(self(x))


@kiln.compile(fullgraph=True)
def decorated(x):
    """Its own words."""
    return x + 1


def test_nested_arguments_and_results():
    def function(batch, *, pair):
        shared = [batch.x + pair.first]
        return Batch(batch.x.max(0), {"a": shared, "b": shared, "given": batch.extras, "n": 3})

    compiled, before, results = kiln.compile(function, fullgraph=True), kiln.stats(), []
    for _ in range(3):
        batch, pair = Batch(randn(4), {"k": [1]}), Pair(randn(4), None)
        results.append(result := compiled(batch, pair=pair))
        assert result.x.values == batch.x.max() and result.extras["n"] == 3
        assert result.extras["given"] is batch.extras and result.extras["a"] is result.extras["b"]
        torch.testing.assert_close(result.extras["a"], [batch.x + pair.first])
    assert results[1].extras["a"] is not results[2].extras["a"]
    assert Counts.since(before).compiled_runs == 2


def test_model_outputs_and_the_cache_that_they_hold(real_machine):
    model = hf.LlamaForCausalLM(hf.LlamaConfig(**DECODER)).to(real_machine.device).eval()
    compiled, before = real_machine.capture(model), kiln.stats()
    with torch.no_grad():
        for _ in range(3):
            ids = torch.randint(99, (2, 5), device=real_machine.device)
            ours, eagers = (m(input_ids=ids, use_cache=True) for m in (compiled, model))
            assert type(ours) is type(eagers) and list(ours) == list(eagers)
            assert ours.logits is ours["logits"]
            following = (
                model(ids, past_key_values=x.past_key_values).logits for x in (ours, eagers)
            )
            torch.testing.assert_close(*following)
    assert Counts.since(before).compiled_runs >= 1


def test_views_among_results_are_real():
    def function(x):
        y = x * 2
        return y, y[1:], x[:2], x

    def gradient(function):
        x = torch.ones(4, requires_grad=True)
        given = x.clone()
        whole, tail, head, same = function(given)
        assert same is given and head._base is given
        tail.mul_(3)
        return torch.autograd.grad(whole.sum() + head.sum(), x)

    compiled = kiln.compile(function, fullgraph=True)
    for _ in range(3):
        torch.testing.assert_close(gradient(compiled), gradient(function))


def slices(x):
    out = x.new_zeros(20, 6)
    out[::2, 1:4] = x[:10, :3]
    for k in range(3):
        out[k] += x[k].cos()
    out.diagonal().neg_()
    return out.t_().reshape(-1)


def mixed_types(x):
    narrow = x.bfloat16().mul_(x).lt_(0.3)
    return narrow, torch.add(x, 1, out=x.new_empty(0)), torch.sum(x, 0, out=x[0].clone())


def complex_views(x):
    turned = torch.view_as_complex(x.view(12, 3, 2)) * torch.tensor(1j)
    return torch.view_as_real(turned.conj().resolve_conj()).flatten(1)


def literals(x):
    table = torch.tensor([1.0, 2.0, 3.0], device=x.device)
    table[1] += x[0, 0]
    return table, torch.tensor([4, 5], device=x.device)


@pytest.mark.parametrize(
    "function", [slices, mixed_types, literals, lambda x: x[1:, ::2].mul_(2).sum()]
)
def test_mutation(machine, function):
    machine.check(function, randn(12, 6), route="capture")


def test_complex_views(real_machine):
    compiled, [x] = real_machine.capture(complex_views), real_machine.place([randn(12, 6)])
    for _ in range(2):
        torch.testing.assert_close(compiled(x), complex_views(x))


def test_a_literal_result_belongs_to_the_caller():
    compiled = kiln.compile(lambda: torch.tensor([1, 2]), fullgraph=True)
    assert [compiled().add_(1).tolist() for _ in range(3)] == [[2, 3]] * 3


def test_slices_of_a_dataset_share_a_recording(machine):
    [data] = machine.place([randn(64, 4)])
    compiled, before = machine.capture(lambda x, y: F.mse_loss(x, y)), kiln.stats()
    for start in range(0, 40, 4):
        x, y = data[start : start + 8], data[start + 1 : start + 9]
        torch.testing.assert_close(compiled(x, y), F.mse_loss(x, y))
    assert Counts.since(before).eager_runs == 1


def test_a_custom_op_needs_no_fake(real_machine):
    calls = []

    @torch.library.custom_op(f"interface::halve_{real_machine.name}", mutates_args=["count"])
    def halve(x: torch.Tensor, count: torch.Tensor) -> torch.Tensor:
        calls.append(count.add_(1).item())
        return x / 2

    compiled = real_machine.capture(lambda x, count: halve(x + 1, count).exp())
    x, count = real_machine.place((randn(5), torch.tensor(0)))
    before = kiln.stats()
    for _ in range(3):
        torch.testing.assert_close(compiled(x, count), ((x + 1) / 2).exp())
    assert calls == [1, 2, 3] and count == 3 and Counts.since(before).compiled_runs == 2


@torch.no_grad()
def test_a_compiled_module_acts_as_the_original():
    model, x = Scaled(3, 3), randn(2, 3)
    compiled = kiln.compile(model, fullgraph=True)
    assert isinstance(compiled, Scaled) and repr(compiled) == repr(model)
    assert inspect.signature(compiled.forward) == inspect.signature(model.forward)
    assert inspect.signature(type(compiled).forward) == inspect.signature(Scaled.forward)
    assert list(compiled.state_dict()) == ["weight", "bias"] and compiled.weight is model.weight
    compiled.eval().note = "shared"
    assert model.note == "shared" and not model.training

    compiled(x)
    before = kiln.stats()
    expected = model.twice(x)
    assert Counts.since(before).compiled_runs == 0
    torch.testing.assert_close(compiled.twice(x), expected)
    assert Counts.since(before).compiled_runs == 2


@torch.no_grad()
def test_a_module_that_changes_its_class():
    model, x = nn.LazyLinear(3), randn(2, 4)
    compiled = kiln.compile(model, fullgraph=True)
    compiled(x)
    nn.utils.parametrizations.weight_norm(compiled)
    for _ in range(2):
        before = kiln.stats()
        torch.testing.assert_close(compiled(x), model(x))
    assert isinstance(model, nn.Linear) and Counts.since(before).compiled_runs == 1


def through_torch_save(value):
    file = io.BytesIO()
    torch.save(value, file)
    file.seek(0)
    return torch.load(file, weights_only=False)


@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x)), through_torch_save]
)
@torch.no_grad()
def test_copies_are_compiled_and_have_their_own_state(duplicate):
    compiled, x = kiln.compile(Scaled(3, 3), fullgraph=True), randn(2, 3)
    expected = compiled(x)
    twin, before = duplicate(compiled), kiln.stats()
    compiled.weight.zero_()
    for _ in range(2):
        torch.testing.assert_close(twin(x), expected)
    assert Counts.since(before).compiled_runs == 1 and duplicate(decorated) is decorated


@torch.no_grad()
def test_a_class_is_not_told_of_the_compiled_subclass():
    registered = []

    class Registering(nn.Linear):
        def __init_subclass__(cls):
            registered.append(cls)
            inherited = cls.forward
            cls.forward = lambda self, x: inherited(self, x) + 1

    class Model(Registering):
        pass

    model, x, before = Model(3, 3), randn(2, 3), kiln.stats()
    compiled = kiln.compile(model, fullgraph=True)
    for _ in range(2):
        torch.testing.assert_close(compiled(x), model(x))
    assert registered == [Model] and Counts.since(before).compiled_runs == 1


def test_decorators():
    class Model(nn.Linear):
        @kiln.compile
        def forward(self, x):
            return decorated(F.linear(x, self.weight))

    assert (decorated.__name__, decorated.__doc__) == ("decorated", "Its own words.")
    model, x, before = Model(3, 3), randn(2, 3), kiln.stats()
    with torch.no_grad():
        for _ in range(3):
            torch.testing.assert_close(model(x), x @ model.weight.T + 1)
    counts = Counts.since(before)
    assert (counts.programs, counts.compiled_runs, counts.not_replayed) == (1, 2, {})


@pytest.mark.parametrize("holds_itself", [False, True])
def test_dropping_it_frees_its_memory(holds_itself):
    model, x = Scaled(3, 3), randn(2, 3)
    compiled = kiln.compile(model)
    if holds_itself:
        model.compiled = kiln.compile(model.twice)
        model.compiled(x).sum().backward()
    for _ in range(3):
        compiled(x).sum().backward()
    argument = weakref.ref(x)
    del x
    assert argument() is None
    weight = weakref.ref(model.weight)
    del model, compiled
    if holds_itself:
        gc.collect()
    assert weight() is None


def test_bad_arguments():
    with pytest.raises(TypeError, match="function or a module, not int"):
        kiln.compile(3)
    with pytest.raises(ValueError, match="Did you mean 'cuda_graphs'"):
        kiln.compile(torch.sin, cuda_graph=False)
    with pytest.raises(RuntimeError, match="must match"):
        kiln.compile(torch.add)(randn(2), randn(3))
