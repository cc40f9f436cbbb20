"""PyTorch's own OpInfo database, against eager.

    pytest tests/python/test_conformance.py --every-op -n auto -k "cpu and capture"

An entry runs in each of four dtypes, forward and backward, on a seeded choice of its samples, of
which every other one is not contiguous. The route `capture` is kiln.compile, which also takes
complex numbers and the variants that write in place or to `out`. The route `compile` is
torch.compile, with static and with dynamic shapes; there a sample that also fails with
backend="eager" is PyTorch's to fix, and does not count.
"""

import copy
import functools
import itertools
import random
import warnings
from pathlib import Path

import kiln
import pytest
import torch
from conformance_exceptions import EXCEPTIONS
from harness import Counts, duplicate
from torch.testing._internal import common_methods_invocations as database
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only, tree_unflatten

DTYPES = (torch.float32, torch.bfloat16, torch.int64, torch.bool)
ENTRIES = {op.full_name: op for op in database.op_db}
SLICE = 24
LARGEST_SAMPLE = 1 << 17
UNINITIALISED = ("empty", "new_empty", "resize_")


def source_of_lowerings():
    """As a seed, it gives each change to them another slice, and any one commit the same."""
    files = sorted((Path(__file__).parents[2] / "src" / "aten").rglob("*.cpp"))
    return b"".join(path.read_bytes() for path in files)


def pytest_generate_tests(metafunc):
    names = sorted(ENTRIES)
    if not metafunc.config.getoption("--every-op"):
        names = sorted(random.Random(source_of_lowerings()).sample(names, SLICE))
    metafunc.parametrize("name", names)


class Batch:
    """Several samples of one op, as one function of their tensors."""

    def __init__(self, op, samples):
        self.op, self.samples = op, samples
        self.leaves, self.structure = tree_flatten([(s.input, s.args, s.kwargs) for s in samples])
        self.places = [k for k, leaf in enumerate(self.leaves) if isinstance(leaf, torch.Tensor)]

    def function(self, widened=False):
        # As source, so that what is not a tensor is a literal, as it would be in a model.
        constants = {"op": self.op.op, "torch": torch, "inf": float("inf"), "nan": float("nan")}

        class Text(str):
            __repr__ = str.__str__

        def spell(k, leaf):
            if k in self.places:
                return Text(f"tensors[{self.places.index(k)}]")
            if type(leaf) in (int, float, bool, str, type(None)):
                return leaf
            is_narrow = widened and isinstance(leaf, torch.dtype) and leaf.is_floating_point
            constants[f"constant{k}"] = torch.float64 if is_narrow else leaf
            return Text(f"constant{k}")

        spelled = tree_unflatten(
            list(itertools.starmap(spell, enumerate(self.leaves))), self.structure
        )
        calls = ", ".join(
            f"op({x!r}, *{tuple(args)!r}, **{kwargs!r})" for x, args, kwargs in spelled
        )
        return eval(f"lambda *tensors: [{calls}]", constants)

    def observe(self, function, widened=False):
        tensors = []
        for k in self.places:
            x = self.leaves[k]
            if widened and (x.is_floating_point() or x.is_complex()):
                wide = torch.promote_types(x.dtype, torch.float64)
                tensors.append(x.detach().to(wide).requires_grad_(x.requires_grad))
            else:
                tensors.append(duplicate(x, x.device) if x.layout == torch.strided else x)
        torch.manual_seed(0)
        results = tree_leaves(function(*tensors))
        leaves = [x for x in tensors if x.requires_grad]
        roots = [r for r in results if isinstance(r, torch.Tensor) and r.requires_grad]
        if self.op.name.startswith(UNINITIALISED):
            return [torch.zeros_like(r) for r in results]
        if not (leaves and roots):
            return results + tensors
        generator = torch.Generator().manual_seed(1)
        seeds = [torch.randn(r.shape, generator=generator).bfloat16().to(r) for r in roots]
        gradients = torch.autograd.grad(roots, leaves, seeds, materialize_grads=True)
        return [*results, *tensors, *(g.contiguous() for g in gradients)]

    def mismatch(self, compile_):
        """What is wrong once the function has been compiled, or None."""
        function = self.function()
        expected = self.observe(function)
        torch.compiler.reset()
        try:
            compiled, before = compile_(function), kiln.stats()
            actual = self.observe(compiled)
            if Counts.since(before).eager_runs:
                actual = self.observe(compiled)
            assert len(actual) == len(expected)
            for k, (ours, eagers) in enumerate(zip(actual, expected, strict=True)):
                compare(
                    ours, eagers, lambda k=k: self.observe(self.function(True), widened=True)[k]
                )
        except Exception as error:
            return f"{type(error).__name__}: {' '.join(str(error).split())[:400]}"
        return None


def compare(ours, eagers, referee):
    is_dense = isinstance(eagers, torch.Tensor) and eagers.layout == torch.strided
    if is_dense and eagers.numel() and ours.shape == eagers.shape:
        steps = zip(ours.stride(), eagers.stride(), eagers.shape, strict=True)
        assert all(a == b or n == 1 for a, b, n in steps), (
            f"strides {ours.stride()}, not {eagers.stride()}"
        )
    try:
        torch.testing.assert_close(ours, eagers, equal_nan=True)
    except AssertionError:
        if not (
            is_dense
            and (eagers.is_floating_point() or eagers.is_complex())
            and (ours.dtype, ours.shape) == (eagers.dtype, eagers.shape)
        ):
            raise
        # Sums may be reordered and kept wider, so float64 is the referee.
        truth = referee().to(torch.promote_types(eagers.dtype, torch.float64))
        finite = truth.isfinite() & eagers.isfinite()
        agrees = [(ours == other) | (ours.isnan() & other.isnan()) for other in (eagers, truth)]
        error, eagers_error = ((x - truth).where(finite, 0).abs().max() for x in (ours, eagers))
        rounding = 4 * torch.finfo(ours.dtype).eps * truth.where(finite, 0).abs().max()
        if not ((finite | agrees[0] | agrees[1]).all() and error <= 2 * eagers_error + rounding):
            raise


def nans_from_poisoned_memory(op, sample):
    """Where eager's results are NaN, if new memory holds NaN."""
    batch = Batch(op, [sample])
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        with torch.no_grad():
            results = batch.observe(batch.function())
    finally:
        torch.use_deterministic_algorithms(False)
    return [bool(x.isnan().any()) for x in results if isinstance(x, torch.Tensor)]


def reads_unwritten_memory(op, sample):
    """As native_batch_norm does, into `out`, for an input that is not contiguous."""
    functional = ENTRIES[op.full_name]
    return op is not functional and sum(nans_from_poisoned_memory(op, sample)) > sum(
        nans_from_poisoned_memory(functional, sample)
    )


def eager_has_an_answer(op, sample):
    batch = Batch(op, [sample])
    try:
        if all(batch.leaves[k].numel() <= LARGEST_SAMPLE for k in batch.places):
            batch.observe(batch.function())
            return not reads_unwritten_memory(op, sample)
    except Exception:
        return False
    return False


def choose_samples(op, device, dtype, seed, count):
    torch.manual_seed(0)
    differentiable = op.supports_autograd and dtype in op.supported_backward_dtypes(device)
    samples = list(
        op.sample_inputs(device, dtype, requires_grad=differentiable and dtype.is_floating_point)
    )
    random.Random(seed).shuffle(samples)
    # What as_strided and its like read depends on the layout.
    keeps_layout = "strided" in op.name or "sparse" in op.name
    varied = (s.noncontiguous() if k % 2 and not keeps_layout else s for k, s in enumerate(samples))
    return list(itertools.islice((s for s in varied if eager_has_an_answer(op, s)), count))


def with_mutating_variants(op):
    """A recording meets these as they are, where tracing would have made them functional."""

    def variant(function):
        own = copy.copy(op)
        own.op = function
        return own

    def into_out(*args, **named):
        with torch.no_grad():
            out = tree_map_only(torch.Tensor, lambda x: x.new_empty(0), op.op(*args, **named))
            return op.op(*args, **named, out=out)

    yield op
    if op.inplace_variant:
        yield variant(lambda x, *args, **named: op.inplace_variant(x.clone(), *args, **named))
    if op.supports_out:
        yield variant(into_out)


def check_entry(op, machine, route, count):
    """The failures that are Kiln's."""
    cases = itertools.product(DTYPES, (False, True))
    if route == "capture":
        cases = itertools.product((*DTYPES, torch.complex64), [False])
    for dtype, dynamic in cases:
        if dtype not in op.supported_dtypes(machine.device):
            continue
        samples = choose_samples(
            op, machine.device, dtype, f"{dtype}{dynamic}", count // 2 if dynamic else count
        )
        if route == "capture":
            ours, theirs = functools.partial(machine.capture, fullgraph=False), lambda f: f
        else:
            ours, theirs = (
                functools.partial(torch.compile, backend=backend, dynamic=dynamic, fullgraph=True)
                for backend in (machine.backend, "eager")
            )
        if not samples or not Batch(op, samples).mismatch(ours):
            continue
        for sample in samples:
            single = Batch(op, [sample])
            problem = single.mismatch(ours)
            if problem and not single.mismatch(theirs):
                yield f"{dtype} dynamic={dynamic} {sample.summary()}: {problem}"


@pytest.mark.parametrize("route", ["compile", "capture"])
@torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True, capture_scalar_outputs=True)
def test_entry(real_machine, name, route, pytestconfig, monkeypatch):
    # Dynamo cannot trace the seeding that entries which draw are wrapped in, and `observe` seeds.
    monkeypatch.setattr(database, "wrapper_set_seed", lambda op, *args, **named: op(*args, **named))
    before = kiln.stats()
    with warnings.catch_warnings(action="ignore"):
        ops = with_mutating_variants(ENTRIES[name]) if route == "capture" else [ENTRIES[name]]
        count = pytestconfig.getoption("--samples")
        failures = [one for op in ops for one in check_entry(op, real_machine, route, count)]
    if failures and name in EXCEPTIONS[route]:
        pytest.xfail(EXCEPTIONS[route][name])
    assert not failures, "\n".join(failures)
    if not Counts.since(before).compiled_runs:
        pytest.skip("PyTorch gives no back end a graph for it")
