"""OpInfo samples, recorded at their own sizes and replayed at others, forward and backward.

Each size becomes another wherever it stands, or in one tensor only, so some calls are errors. The
quick suite runs a seeded slice.
"""

import random
import warnings

import kiln
import pytest
import torch
from harness import Counts
from torch.testing._internal import common_methods_invocations as database
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

OPS = {op.full_name: op for op in database.op_db}
ALWAYS = ("matmul", "cat", "gather", "nn.functional.conv2d", "unfold", "reshape", "nonzero")
QUICK = {*ALWAYS, *random.Random(0).sample(sorted(OPS), len(OPS) // 60)}
# Their results are not defined, or their kernels trust the sizes that they are given.
LEFT_OUT = ("empty", "new_empty", "resize", "sparse", "_segment", "_unsafe", "to_sparse")
# Under any mode, its backward skips a check of its data.
LEFT_OUT += ("linalg.eig",)
UNCHECKED = (
    "batch_norm",
    "max_unpool",
    "lu_solve",
    "ldl_solve",
    "lu_unpack",
    "ctc_loss",
    "attention",
)
SAMPLES, LARGEST = 5, 1 << 14


def is_dense(value):
    return isinstance(value, torch.Tensor) and value.layout is torch.strided


def grown(tensor, sizes):
    """It repeats the elements, so indices stay in range. Floats differ a little, to avoid ties."""
    whole = tensor.detach()
    for dim, size in enumerate(tensor.shape):
        if (new := sizes.get(size, size)) != size:
            whole = whole.index_select(dim, torch.arange(new) % size)
    if whole.is_floating_point() and whole.shape != tensor.shape:
        whole = whole * (1 - torch.rand(whole.shape) / 16)
    return whole.clone().requires_grad_(tensor.requires_grad)


def variations(tensors, draw, may_differ):
    sizes = sorted({size for x in tensors for size in x.shape if size > 1})
    for change in (lambda n: n, lambda n: n + 1, lambda n: 2 * n + draw.choice((0, 1))):
        mapping = {size: change(size) for size in sizes}
        yield [grown(x, mapping) for x in tensors]
    if sizes:
        mapping = {(size := draw.choice(sizes)): size + 2}
        yield [grown(x, mapping) for x in tensors]
        chosen = draw.choice(tensors)
        yield [grown(x, mapping if x is chosen or not may_differ else {}) for x in tensors]


def outcome(function, tensors):
    torch.manual_seed(0)
    given = [x.detach().clone().requires_grad_(x.requires_grad) for x in tensors]
    try:
        results = tree_leaves(function(*given))
        roots = [x for x in results if is_dense(x) and x.requires_grad]
        leaves = [x for x in given if x.requires_grad]
        seeds = [torch.arange(x.numel()).cos().view_as(x).to(x.dtype) for x in roots]
        if roots and leaves:
            results += torch.autograd.grad(roots, leaves, seeds, materialize_grads=True)
    except (RuntimeError, ValueError, IndexError, AssertionError) as error:
        return error
    return [x.to_dense() if isinstance(x, torch.Tensor) else x for x in results]


def check(op, sample, draw, lowers):
    """Gives the number of calls at other sizes that were replayed."""
    leaves, structure = tree_flatten(((sample.input, *sample.args), sample.kwargs))
    tensors = [x for x in leaves if is_dense(x)]
    rest = [None if is_dense(x) else [x] for x in leaves]

    def call(*given):
        pending = list(given)
        args, kwargs = tree_unflatten([x[0] if x else pending.pop(0) for x in rest], structure)
        return function(*args, **kwargs)

    function = op.op
    if not tensors or max(x.numel() for x in tensors) > LARGEST:
        return 0
    compiled, replays = kiln.compile(call, dynamic=True), 0
    if not lowers:
        # Left to PyTorch, the ops need no compiler, and each result's size is checked.
        compiled._making.journal.first_unlowered = (0, 0)
    for given in variations(tensors, draw, not any(word in op.name for word in UNCHECKED)):
        expected, before = outcome(call, given), kiln.stats()
        actual, shapes = outcome(compiled, given), [tuple(x.shape) for x in given]
        assert isinstance(actual, Exception) == isinstance(expected, Exception), (shapes, actual)
        if not isinstance(expected, Exception):
            torch.testing.assert_close(
                actual, expected, equal_nan=True, rtol=2e-3, atol=2e-3, msg=f"{shapes}: {{}}".format
            )
            replays += not Counts.since(before).eager_runs
    return replays


@pytest.fixture(autouse=True)
def _quiet(monkeypatch):
    monkeypatch.setattr(database, "wrapper_set_seed", lambda op, *args, **named: op(*args, **named))
    with warnings.catch_warnings(action="ignore"):
        yield


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.long] * (name not in QUICK)) for name in OPS]
)
@pytest.mark.usefixtures("eager_without_races")
def test_op(name, request):
    op, draw = OPS[name], random.Random(0)
    dtypes = [x for x in (torch.float32, torch.int64) if x in op.supported_dtypes("cpu")]
    if name.startswith(LEFT_OUT) or not dtypes:
        pytest.skip("its results are not defined at other sizes")
    has_gradient = op.supports_autograd and dtypes[0] in op.supported_backward_dtypes("cpu")
    samples = list(op.sample_inputs("cpu", dtypes[0], requires_grad=has_gradient))
    lowers = name in QUICK or request.config.getoption("--every-op")
    chosen = draw.sample(samples, min(len(samples), SAMPLES))
    replays = sum(check(op, sample, draw, lowers) for sample in chosen)
    assert replays or name not in ALWAYS
    if not replays:
        pytest.skip("no sample is replayed at another size")
