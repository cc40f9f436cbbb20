"""What cannot be replayed runs in Python, and the modules that it calls are compiled."""

import copy
import gc
import threading
import time
import warnings
import weakref

import kiln
import pytest
import torch
import transformers as hf
from architectures import ARCHITECTURES, DECODER
from harness import Counts, line_with, randn
from torch import nn

pytestmark = pytest.mark.filterwarnings("ignore:kiln.compile cannot replay")


class Block(nn.Module):
    def __init__(self, number):
        super().__init__()
        self.number, self.up, self.down = number, nn.Linear(8, 16), nn.Linear(16, 8)

    def forward(self, x):
        return x + self.down(self.up(x).tanh()) if self.number >= 0 else x


class Timed(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(map(Block, range(12)))

    def forward(self, x):
        time.monotonic()  # clock
        for block in self.blocks:
            x = block(x)
        return x


def last_counts(call, times=3):
    for _ in range(times):
        before = kiln.stats()
        call()
    return Counts.since(before)


@pytest.mark.parametrize("trains", [False, True])
def test_the_largest_modules_are_compiled_and_equal_ones_once(real_machine, trains):
    eager = nn.Sequential(Timed(), nn.Tanh()).to(real_machine.device)
    compiled, start = kiln.compile(copy.deepcopy(eager)), kiln.stats()

    @torch.set_grad_enabled(trains)
    def call():
        x, outcomes = randn(4, 8).to(real_machine.device).requires_grad_(trains), []
        for model in (compiled, eager):
            y = model(x)
            outcomes.append((y, trains and torch.autograd.grad(y.sum(), [x, *model.parameters()])))
        torch.testing.assert_close(*outcomes, rtol=1e-4, atol=1e-4)

    counts = last_counts(call)
    assert (counts.compiled_runs, counts.eager_runs) == (13 * (1 + trains), 1)
    counts = Counts.since(start)
    assert counts.programs == 2 * (1 + trains)


@torch.no_grad()
def test_it_warns_once_with_the_line_and_the_way_out():
    compiled = kiln.compile(Timed())
    with warnings.catch_warnings(record=True, action="always") as seen:
        for size in (2, 2, 3, 3, 3):
            compiled(randn(size, 8))
    [warning] = seen
    assert f"{warning.filename}:{warning.lineno}" == line_with("clock")
    assert "time.monotonic" in str(warning.message) and "torch.compile" in str(warning.message)
    assert line_with("clock") in str(kiln.explain(compiled)(randn(2, 8)))


@torch.no_grad()
def test_the_warning_never_fails_the_call(caplog):
    with warnings.catch_warnings(action="error"):
        assert kiln.compile(Timed())(randn(2, 8)).shape == (2, 8)
    assert "time.monotonic" in caplog.text


@torch.no_grad()
def test_the_original_stays_eager_also_on_another_thread():
    model, x, counts = Timed(), randn(2, 8), []

    def function(y):
        thread = threading.Thread(target=lambda: counts.append(last_counts(lambda: model(x))))
        thread.start()
        thread.join()
        return model(y)

    compiled = kiln.compile(function)
    assert last_counts(lambda: compiled(x), 6).compiled_runs == 12
    assert not any(own.compiled_runs for own in [*counts, last_counts(lambda: model(x))])
    traced = torch.compile(model.blocks[0], backend="eager", fullgraph=True)
    torch.testing.assert_close(traced(x), model.blocks[0](x))


@torch.no_grad()
def test_modules_that_are_made_in_the_call_are_not_kept():
    made = []

    def function(x):
        made.append(weakref.ref(layer := nn.Tanh()))
        return layer(x) * (time.time() > 0)

    compiled = kiln.compile(function)
    counts = last_counts(lambda: compiled(randn(2)), 6)
    gc.collect()
    assert counts.eager_runs == 1 and not any(reference() for reference in made)


class Adapter(nn.Module):
    """As peft's wrappers do, it passes on what it does not have."""

    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def __getattr__(self, name):
        try:
            return super().__getattr__(name)
        except AttributeError:
            return getattr(self.inner, name)

    def forward(self, *args, **kwargs):
        return self.inner.forward(*args, **kwargs)

    def stream(self, ids):
        for _ in range(3):
            yield self.inner(ids, use_cache=False).logits


@torch.no_grad()
def test_every_method_of_a_wrapper_runs_programs():
    model = Adapter(hf.LlamaForCausalLM(hf.LlamaConfig(**DECODER)).eval())
    compiled, ids = kiln.compile(model), torch.tensor([[5, 6, 7]])

    def generate():
        request = {"max_new_tokens": 2, "do_sample": False, "use_cache": False}
        assert compiled.generate(ids, **request).equal(model.generate(ids, **request))

    def stream():
        torch.testing.assert_close(list(compiled.stream(ids)), list(model.stream(ids)))

    assert (last_counts(generate).compiled_runs, last_counts(stream).compiled_runs) == (2, 3)
    assert kiln.explain(compiled.stream)(ids).programs


@torch.no_grad()
def test_an_encoder_that_generate_calls_directly():
    model, inputs = ARCHITECTURES["whisper"]()
    model = hf.WhisperForConditionalGeneration(model.config).eval()
    compiled, request = kiln.compile(model), {"max_new_tokens": 1, "use_cache": False}

    def generate(own=compiled):
        return own.generate(inputs["input_features"], **request, begin_suppress_tokens=None)

    counts = last_counts(generate)
    assert (counts.compiled_runs, counts.eager_runs) == (2, 0) and generate().equal(generate(model))


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x: (print(end=""), x + 1)[1], "it calls print"),
        (kiln.compile(nn.Linear(2, 2)).extra_repr, "calls no module"),
    ],
)
def test_explain_gives_a_reason_wherever_it_shows_no_program(function, reason):
    report = kiln.explain(function)(*[randn(2)][: reason.startswith("it")])
    assert not report.programs and reason in str(report)


def test_explain_names_what_makes_a_call_eager():
    with torch.autograd.set_detect_anomaly(True):
        report = kiln.explain(torch.sin)(randn(2))
    assert not report.programs and "anomaly detection" in str(report)
