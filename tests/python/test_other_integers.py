"""A replay is right for other values in each integer tensor than it was recorded with.

Native code can read such values without the dispatcher, and a recording would keep them. The quick
suite runs the entries that are known to, and a seeded slice of the others.
"""

import copy
import random
import warnings

import kiln
import pytest
import torch
from harness import Counts
from torch.testing._internal import common_methods_invocations as database
from torch.testing._internal.common_modules import module_db
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

OPS = {op.full_name: op for op in database.op_db}
MODULES = {info.name: info for info in module_db}
ALWAYS = ("tensor_split", "nn.functional.ctc_loss", "repeat_interleave", "nn.CTCLoss")
UNINITIALISED = ("empty", "new_empty", "resize")


def names_of(entries):
    quick = {*ALWAYS, *random.Random(0).sample(sorted(entries), len(entries) // 40)}
    return [pytest.param(name, marks=[pytest.mark.long] * (name not in quick)) for name in entries]


def is_integer(value):
    return (
        isinstance(value, torch.Tensor)
        and value.layout is torch.strided
        and not (value.is_floating_point() or value.is_complex() or value.is_meta)
        and value.numel() > 0
    )


def other_values(tensor):
    """They stay within its range where they can, since kernels trust some indices and lengths."""
    if tensor.dtype == torch.bool:
        yield ~tensor
        return
    flat = tensor.flatten()
    yield torch.where(tensor > 1, tensor - 1, tensor)
    if flat.numel() > 2 and flat[1] > flat[2] + 1:  # It keeps their sum, as packed sequences must.
        yield (flat + torch.tensor([0, -1, 1, *[0] * (len(flat) - 3)]).to(flat)).view_as(tensor)
    if not (flat[1:] >= flat[:-1]).all() and not (flat[1:] <= flat[:-1]).all():
        yield flat.roll(1).view_as(tensor)


def outcome(function, leaves):
    torch.manual_seed(0)
    given = [x.detach().clone() if isinstance(x, torch.Tensor) else x for x in leaves]
    try:
        results = tree_leaves(function(*given))
    except Exception:
        return "an error"
    return [x.to_dense() if isinstance(x, torch.Tensor) else x for x in results]


def check(function, args, kwargs, lowers):
    """Gives the number of replays."""
    leaves, structure = tree_flatten((args, kwargs))

    def call(*given):
        own, named = tree_unflatten(list(given), structure)
        return function(*own, **named)

    if not any(map(is_integer, leaves)) or outcome(call, leaves) == "an error":
        return 0
    compiled, before = kiln.compile(call, dynamic=False), kiln.stats()
    if not lowers:
        # The subject is the recording. Left to PyTorch, its ops need no compiler.
        compiled._making.journal.first_unlowered = (0, 0)
    variations = [
        [*leaves[:k], torch.empty_like(x).copy_(other), *leaves[k + 1 :]]
        for k, x in enumerate(leaves)
        if is_integer(x)
        for other in other_values(x)
    ]
    for given in [leaves, leaves, *variations]:
        if (expected := outcome(call, given)) != "an error":
            actual = outcome(compiled, given)
            assert actual != "an error"
            torch.testing.assert_close(actual, expected, equal_nan=True, rtol=1e-3, atol=1e-4)
    return Counts.since(before).compiled_runs


@pytest.fixture(autouse=True)
def _quiet(monkeypatch):
    monkeypatch.setattr(database, "wrapper_set_seed", lambda op, *args, **named: op(*args, **named))
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        yield


@pytest.mark.parametrize("name", names_of(OPS))
@pytest.mark.usefixtures("eager_without_races")
def test_op(name):
    op, replays = OPS[name], 0
    if name.startswith(UNINITIALISED) or name.startswith(("sparse", "_segment", "_unsafe")):
        pytest.skip("its results are not defined for all such values")
    for dtype in {torch.float32, torch.int64} & set(op.supported_dtypes("cpu")):
        for sample in op.sample_inputs("cpu", dtype):
            replays += check(op.op, (sample.input, *sample.args), sample.kwargs, name in ALWAYS)
    assert replays or name not in ALWAYS
    if not replays:
        pytest.skip("no sample with an integer tensor is replayed")


@pytest.mark.parametrize("name", names_of(MODULES))
def test_module(name):
    info, replays = MODULES[name], 0
    for sample in info.module_inputs_func(info, "cpu", torch.float32, False, False):
        made, given = sample.constructor_input, sample.forward_input
        if given is not None and any(map(is_integer, tree_leaves((given.args, given.kwargs)))):
            module = info.module_cls(*copy.deepcopy(made.args), **made.kwargs).eval()
            replays += check(module, given.args, given.kwargs, name in ALWAYS)
    assert replays or name not in ALWAYS
    if not replays:
        pytest.skip("no sample with an integer tensor is replayed")
