"""A call of kiln.compile is right after any change that eager would see."""

import contextvars
import copy
import dataclasses
import random
import threading
import types

import kiln
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from harness import Counts, randn
from torch import nn

SCALE = 2.0
TABLE = {"shift": [1.0, 2.0]}
CONTEXT = contextvars.ContextVar("gain", default=1.0)
LOCAL = threading.local()
helpers = types.ModuleType("helpers")


@dataclasses.dataclass(slots=True)
class Config:
    power: int = 2
    weights: np.ndarray = dataclasses.field(default_factory=lambda: np.ones(2))


class Base(nn.Module):
    offset = 0.5

    def activate(self, x, slope=0.1):
        return F.leaky_relu(x, slope)


class Model(Base):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(6, 6), nn.BatchNorm1d(6), nn.Dropout(0.2))
        self.head, self.config, self.gain1, self.tags = nn.Linear(6, 3), Config(), 1.5, {"a"}

    def forward(self, x):
        y = self.activate(self.body(x.to(self.head.weight.dtype))) ** self.config.power
        y = y * getattr(self, f"gain{len(self.tags) % 1 + 1}") * float(self.config.weights.sum())
        y = helpers.finish(y * SCALE + TABLE["shift"][-1] + self.offset + len(self.tags))
        return self.head(y * CONTEXT.get() * LOCAL.gain)


class World:
    """A model, a function that closes over it, and that function compiled."""

    def __init__(self, monkeypatch):
        self.patch, self.model, bias = monkeypatch, Model(), 0.25
        monkeypatch.setattr(helpers, "finish", torch.tanh, raising=False)
        monkeypatch.setitem(TABLE, "shift", [1.0, 2.0])
        model, LOCAL.gain, self.undo = self.model, 1.0, []
        CONTEXT.set(1.0)

        def function(x):
            return model(x) + bias

        self.function, self.compiled = function, kiln.compile(function, fullgraph=True)

    def observe(self, function, x):
        self.model.zero_grad()
        buffers = [buffer.clone() for buffer in self.model.buffers()]
        torch.manual_seed(0)
        result = function(x)
        if result.requires_grad:
            result.sum().backward()
        after = [buffer.clone() for buffer in self.model.buffers()]
        for buffer, old in zip(self.model.buffers(), buffers, strict=True):
            buffer.copy_(old)
        return result, result.requires_grad, [p.grad for p in self.model.parameters()], after

    def check(self, calls=1):
        """Returns whether the last call was compiled."""
        for _ in range(calls):
            x, before = torch.randn(8, 6, generator=torch.Generator()), kiln.stats()
            actual, expected = (self.observe(f, x) for f in (self.compiled, self.function))
            tolerance = 0.1 if expected[0].dtype == torch.bfloat16 else 1e-3
            torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance)
        return Counts.since(before).eager_runs == 0


def step(world):
    for parameter in world.model.parameters():
        parameter.grad = torch.ones_like(parameter)
    torch.optim.SGD(world.model.parameters(), lr=0.1).step()


def like(world, module):
    return module.to(world.model.head.weight.dtype)


def hook(world, register):
    world.undo.append(register(lambda module, args, result: result * 1.5).remove)


def some():
    return random.uniform(1.1, 2)


EDITS = {
    "mode": lambda w: w.model.train(not w.model.training),
    "attribute": lambda w: setattr(w.model.body[2], "p", some() / 4),
    "attribute by a made-up name": lambda w: setattr(w.model, "gain1", some()),
    "class attribute": lambda w: w.patch.setattr(Base, "offset", some()),
    "shadowing attribute": lambda w: w.patch.setattr(Model, "offset", some(), raising=False),
    "global": lambda w: w.patch.setitem(globals(), "SCALE", some()),
    "list in a global": lambda w: TABLE["shift"].append(some()),
    "set": lambda w: w.model.tags.add(some()),
    "function in a module": lambda w: setattr(
        helpers, "finish", random.choice([torch.sin, torch.erf])
    ),
    "closure cell": lambda w: setattr(w.function.__closure__[0], "cell_contents", some()),
    "slot of a config": lambda w: setattr(w.model.config, "power", 3 - w.model.config.power),
    "replaced config": lambda w: setattr(w.model, "config", Config(1, np.full(2, some()))),
    "array": lambda w: w.model.config.weights.fill(some()),
    "context variable": lambda w: CONTEXT.set(some()),
    "thread-local": lambda w: setattr(LOCAL, "gain", some()),
    "submodule": lambda w: w.model.body.__setitem__(0, like(w, nn.Linear(6, 6, bias=False))),
    "like submodule": lambda w: setattr(w.model, "head", like(w, nn.Linear(6, 3))),
    "parameter": lambda w: setattr(w.model.head, "bias", nn.Parameter(w.model.head.bias + 1)),
    "parameter's data": lambda w: setattr(
        w.model.head.weight, "data", w.model.head.weight.data.t().contiguous().t() * 2
    ),
    "method": lambda w: w.patch.setattr(Base, "activate", lambda self, x, slope=0: x.cos()),
    "method of an instance": lambda w: setattr(w.model, "activate", torch.sigmoid),
    "default argument": lambda w: w.patch.setattr(Base.activate, "__defaults__", (some(),)),
    "function of PyTorch": lambda w: w.patch.setattr(F, "leaky_relu", lambda x, slope: x.abs()),
    "hook": lambda w: hook(w, w.model.body[0].register_forward_hook),
    "global hook": lambda w: hook(w, nn.modules.module.register_module_forward_hook),
    "load_state_dict": lambda w: w.model.load_state_dict(
        {k: v + 1 for k, v in w.model.state_dict().items()}
    ),
    "assigned state_dict": lambda w: w.model.load_state_dict(
        {k: v * 2 for k, v in w.model.state_dict().items()}, assign=True
    ),
    "optimizer step": step,
    "dtype": lambda w: w.model.to(
        torch.float64 if w.model.head.bias.dtype == torch.float32 else torch.float32
    ),
    "requires_grad": lambda w: w.model.head.weight.requires_grad_(
        not w.model.head.weight.requires_grad
    ),
}


@pytest.fixture
def world(monkeypatch):
    made = World(monkeypatch)
    yield made
    for undo in made.undo:
        undo()


@pytest.mark.parametrize("name", EDITS)
def test_edit_is_seen(world, name):
    assert world.check(3)
    EDITS[name](world)
    assert world.check(3)


@pytest.mark.parametrize("seed", range(4))
def test_random_edits_between_calls(world, seed):
    random.seed(seed)
    compiled = 0
    for _ in range(20):
        for name in random.sample(sorted(EDITS), random.randint(0, 2)):
            EDITS[name](world)
        with torch.set_grad_enabled(random.random() < 0.3):
            compiled += world.check(random.randint(2, 3))
    assert compiled >= 15


@pytest.mark.parametrize(
    "name",
    ["like submodule", "parameter", "load_state_dict", "assigned state_dict", "optimizer step"],
)
def test_new_weights_need_no_new_recording(world, name):
    world.check(2)
    EDITS[name](world)
    assert world.check()


def test_settings_are_seen(world):
    world.check(2)
    for setting in (
        lambda: torch.autocast("cpu"),
        torch.no_grad,
        torch.inference_mode,
        lambda: torch.device("cpu"),
    ):
        with setting():
            assert not world.check() and world.check(2)
    assert world.check()


def test_matmul_precision_is_seen(world):
    world.check(2)
    torch.set_float32_matmul_precision("high")
    try:
        assert not world.check() and world.check()
    finally:
        torch.set_float32_matmul_precision("highest")
    assert world.check(2)


@torch.no_grad()
def test_attributes_that_no_code_names_do_not_count():
    model, x = nn.Sequential(nn.Linear(4, 4), nn.Tanh()), randn(2, 4)
    compiled, before = kiln.compile(model, fullgraph=True), kiln.stats()
    model.history, model.loader = [], iter(range(99))
    for count in range(8):
        model.steps = next(model.loader)
        model.history.append(count)
        torch.testing.assert_close(compiled(x), model(x))
    assert Counts.since(before).eager_runs == 1


def test_state_that_only_the_backward_reads():
    factor = [2.0]

    class Scaled(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())
        backward = staticmethod(lambda ctx, gradient: gradient * SCALE * factor[0])

    compiled, x = kiln.compile(lambda y: Scaled.apply(y).sum(), fullgraph=True), randn(3, grad=True)
    before = kiln.stats()
    with pytest.MonkeyPatch.context() as patch:
        for scale, factor[0] in [(2, 2), (2, 2), (3, 2), (3, 2), (3, 5), (3, 5)]:
            patch.setitem(globals(), "SCALE", scale)
            assert torch.autograd.grad(compiled(x), x)[0].tolist() == [scale * factor[0]] * 3
    counts = Counts.since(before)
    assert (counts.compiled_runs, counts.eager_runs) == (8, 3)


@pytest.mark.filterwarnings("ignore:.*quantiz")
def test_a_quantized_layer_is_replayed_until_its_weight_is_replaced():
    model = torch.ao.quantization.quantize_dynamic(nn.Sequential(nn.Linear(8, 8), nn.Tanh()))
    compiled, x = kiln.compile(model, fullgraph=True), randn(4, 8)
    for _ in range(2):
        before = kiln.stats()
        for _ in range(4):
            torch.testing.assert_close(compiled(x), model(x))
        assert Counts.since(before).compiled_runs >= 2
        model[0].set_weight_bias(model[0].weight(), model[0].bias() + 1)


def test_arguments_that_share_memory(machine):
    def function(a, b):
        a.add_(1)
        return a * b

    def calls():
        x = torch.arange(12.0, device=machine.device)
        return [
            (x[:4], x.clone()[:4]),
            (x[:4], x[:4]),
            (x[:4], x[2:6]),
            (x[:4], x[3:7]),
            (x[:4], x[8:]),
        ]

    compiled, before = machine.capture(function), kiln.stats()
    for _ in range(2):
        for ours, eagers in zip(calls(), calls(), strict=True):
            torch.testing.assert_close((compiled(*ours), ours), (function(*eagers), eagers))
    assert Counts.since(before).compiled_runs >= 5


def test_an_argument_that_is_also_state():
    weight = randn(3)
    compiled = kiln.compile(lambda x: x * 2 - weight, fullgraph=True)
    for x in (weight, weight, randn(3), randn(3), weight):
        torch.testing.assert_close(compiled(x), x * 2 - weight)


def test_modules_as_arguments_share_a_recording():
    layers = [nn.Linear(4, 4) for _ in range(5)]
    compiled, x, before = (
        kiln.compile(lambda layer, y: layer(y).relu(), fullgraph=True),
        randn(2, 4),
        kiln.stats(),
    )
    with torch.no_grad():
        for layer in (*layers, copy.deepcopy(layers[0])):
            torch.testing.assert_close(compiled(layer, x), layer(x).relu())
    assert Counts.since(before).eager_runs == 1


@torch.no_grad()
def test_dynamo_at_work_beside_it_changes_nothing():
    layers, x = nn.ModuleList([nn.Linear(4, 4), nn.Tanh()]), randn(2, 4)

    def function(y):
        for layer in layers[:2]:  # A slice is a new module, of which Dynamo takes note.
            y = layer(y)
        return y

    compiled, peer = (
        kiln.compile(function, fullgraph=True),
        torch.compile(function, backend="eager"),
    )
    for _ in range(3):
        before = kiln.stats()
        torch.testing.assert_close(peer(x), compiled(x))
    assert Counts.since(before).eager_runs == 0


def test_popping_one_attribute_of_a_copy_leaves_other_objects_unread():
    class Plain:
        pass

    config, progress = Plain(), Plain()
    config.gain, progress.offset = 2, 1
    # The first copy leaves a note on the class.
    copy.copy(config)

    def function(x):
        own = copy.copy(config)
        return x * own.__dict__.pop("gain", 1) + progress.offset

    compiled, x, before = kiln.compile(function, fullgraph=True), torch.ones(2), kiln.stats()
    for note in "abcde":
        progress.note = note
        assert compiled(x).tolist() == [3, 3]
    assert Counts.since(before).compiled_runs == 4
    del config.gain
    assert compiled(x).tolist() == [2, 2]
