"""PyTorch's features beyond plain ops."""

import copy

import kiln
import pytest
import torch
import torch.nn.functional as F
from harness import Counts, observe, randn
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.checkpoint import checkpoint

from_data = torch._dynamo.config.patch(
    capture_dynamic_output_shape_ops=True, capture_scalar_outputs=True
)
LOG = []


@torch.library.custom_op("kiln_tests::halves", mutates_args=())
def halves(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    return (x / 2).t().contiguous().t(), x.sum(0)


@halves.register_fake
def _(x):
    # The strides are wrong on purpose.
    return x.new_empty(x.shape), x.new_empty(x.shape[1:])


@torch.library.custom_op("kiln_tests::bump", mutates_args=("x",))
def bump(x: torch.Tensor, by: torch.Tensor) -> None:
    LOG.append(float(x.sum()))
    x += by


@from_data
def test_sizes_from_data(machine):
    def select(x, labels):
        kept = x[x[:, 0] > 0]
        return kept.softmax(1).sum(0), labels.unique() * 2, kept * kept.shape[0]

    calls = [(randn(9, 20, grad=True) + shift, torch.randint(5, (30,))) for shift in (0, -9, 9)]
    fallbacks = ["aten.nonzero.default", "aten._unique2.default"]
    # An empty selection has programs of its own.
    assert machine.check_calls(select, calls, fallbacks=fallbacks, tolerance=1e-4).programs == 4


@from_data
@pytest.mark.parametrize(
    "dtype", [torch.float32, torch.float16, torch.bfloat16, torch.int8, torch.bool], ids=str
)
def test_scalars_from_data(machine, dtype):
    calls = [(randn(20), torch.tensor([1, value]).to(dtype)) for value in (-3, 0, 2**-20, 5.5)]
    programs = machine.check_calls(lambda x, s: x * s[1].item(), calls).programs
    assert programs == (2 if dtype is torch.bool else 1)


@from_data
def test_run_time_assertion(machine):
    def first(x, count):
        n = count.item()
        torch._check(n >= 0)
        torch._check(n <= x.shape[0])
        return x[:n] * 2

    # For a count of 1, PyTorch 2.11 gives the slice a size of its own, so that it falls back.
    counts = (0, 2, 6) if torch.__version__ < "2.14" else (0, 1, 6)
    machine.check_calls(first, [(randn(6), torch.tensor(n)) for n in counts])
    with pytest.raises(RuntimeError, match="6"):
        machine.warmed(first)(*machine.place((randn(6), torch.tensor(7))))


@from_data
@pytest.mark.skipif(torch.__version__ < "2.14", reason="it cannot be traced")
def test_slice_at_a_position_from_data(machine):
    def window(x, start):
        return x.narrow(1, start, 2) * 2

    calls = [(randn(3, 6, grad=True), torch.tensor(start)) for start in (1, -3, 4)]
    compiled = machine.warmed(window)
    for args in calls:
        torch.testing.assert_close(*(observe(f, machine.place(args)) for f in (compiled, window)))


def test_custom_op_with_two_results_and_unexpected_strides(machine):
    def function(x):
        half, total = halves(x + 1)
        return (half * total).sum(1)

    machine.check(function, randn(5, 7), fallbacks=["kiln_tests.halves.default"])


def test_custom_ops_mutate_in_order(machine):
    def function(x):
        before, local = x * 2, x + 1
        bump(x, before)
        bump(local[1:], x[0])
        return before, local + x

    LOG.clear()
    for route in ("compile", "capture"):
        machine.check(function, torch.ones(4), fallbacks=["kiln_tests.bump.default"], route=route)
    assert LOG == [4, 6] * 6


def test_cond_compiles_its_branches(machine):
    def branch(x):
        return torch.cond(x.sum() > 0, lambda y: y.sin() * 2, lambda y: y.cos() - 1, (x,)) + 1

    calls = [((randn(12) + shift).requires_grad_(),) for shift in (3, -3)]
    # The condition has one, and each branch and the rest have a forward and a backward.
    assert machine.check_calls(branch, calls, fallbacks=["higher_order.cond"]).programs == 7


def test_while_loop(machine):
    def halve(x, count):
        return torch.while_loop(
            lambda n, y: y.abs().max() > 1, lambda n, y: (n + 1, y / 2), (count, x)
        )

    calls = [(randn(9) * scale, torch.tensor(0)) for scale in (100, 5)]
    assert machine.check_calls(halve, calls, fallbacks=["higher_order.while_loop"]).programs == 3


def test_users_triton_kernel(gpu):
    triton = pytest.importorskip("triton")
    from triton_kernels import add_one

    def function(x):
        out = torch.empty_like(x)
        add_one[(triton.cdiv(x.numel(), 64),)](x * 2, out, x.numel(), 64)
        return out.tanh()

    fallbacks = ["higher_order.triton_kernel_wrapper_mutation"]
    gpu.check(function, randn(200), fallbacks=fallbacks)


def test_autocast(machine):
    def layer(x, weight):
        with torch.autocast(machine.device, torch.bfloat16):
            return F.layer_norm(F.linear(x, weight).relu(), (8,)).softmax(1)

    machine.check(
        layer, randn(6, 16), randn(8, 16, grad=True), tolerance=2e-2, computes_in=[torch.bfloat16]
    )


def test_tensor_subclass(machine):
    before = kiln.stats()
    pair = TwoTensor(*machine.place((randn(4, 9), randn(4, 9))))
    compiled = machine.compile(lambda x: (x * 2).softmax(1))
    _, result = compiled(pair), compiled(pair)
    torch.testing.assert_close(
        (result.a, result.b), ((pair.a * 2).softmax(1), (pair.b * 2).softmax(1))
    )
    assert Counts.since(before).kernel_steps == (2 if machine.name == "cpu" else 1)


def test_graph_breaks(machine):
    def function(x):
        y = x.exp()
        return y.log1p() if y.sum() > 0 else y

    before = kiln.stats()
    args = (randn(8, grad=True),)
    actual = observe(machine.warmed(function, fullgraph=False), machine.place(args))
    torch.testing.assert_close(actual, observe(function, machine.place(args)))
    assert Counts.since(before).compiled_runs == 4


def test_per_sample_gradients(machine):
    def loss(weight, x):
        return (weight * x).tanh().sum()

    machine.check(torch.func.vmap(torch.func.grad(loss), (None, 0)), randn(9), randn(5, 9))


def test_checkpointed_attention_draws_nothing(machine):
    def block(x):
        return F.scaled_dot_product_attention(x, x, x).tanh()

    machine.check(
        lambda x: checkpoint(block, x, use_reentrant=False),
        randn(1, 2, 8, 16, grad=True),
        tolerance=1e-4,
    )


def test_draws_come_in_eagers_order(machine):
    def noisy(x):
        late = torch.rand_like(x)
        early = torch.randn(x.shape, device=x.device)
        return F.dropout(early + x, 0.4) * late + torch.randint_like(x, 9)

    args = (randn(5, 12, grad=True),)
    compiled = machine.warmed(noisy)
    torch.testing.assert_close(
        observe(compiled, machine.place(args)), observe(noisy, machine.place(args))
    )


@pytest.mark.parametrize("foreach", [False, True])
@pytest.mark.parametrize("kind", [torch.optim.AdamW, torch.optim.SGD, torch.optim.RMSprop])
def test_optimizer_step(real_machine, kind, foreach):
    models = [torch.nn.Linear(9, 5, device=real_machine.device)]
    models.append(copy.deepcopy(models[0]))
    extra = {} if kind is torch.optim.AdamW else {"momentum": 0.9}
    eager, ours = (kind(m.parameters(), lr=0.01, foreach=foreach, **extra) for m in models)
    before = kiln.stats()
    step = real_machine.compile(lambda: ours.step(), fullgraph=False)
    x = randn(4, 9).to(real_machine.device)
    for _ in range(7):
        for model in models:
            model.zero_grad()
            model(x).square().sum().backward()
        eager.step()
        step()
    torch.testing.assert_close(*(list(model.parameters()) for model in models))
    counts = Counts.since(before)
    assert counts.compiled_runs >= 4 and counts.kernel_steps and not counts.fallbacks


def test_graph_on_two_devices(gpu):
    def function(x, host):
        return (x * host.sum()).relu().cpu().exp() + host, x + host.cuda()

    x, host = randn(7).cuda(), randn(7)
    before, compiled = kiln.stats(), gpu.compile(function)
    for _ in range(4):
        torch.testing.assert_close(compiled(x, host), function(x, host))
    assert Counts.since(before).compiled_runs == 3


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_gpu_that_is_not_the_current_one(gpu):
    x = torch.randn(8, 8, device="cuda:1")
    compiled = gpu.warmed(lambda y: (y @ y).softmax(1))
    for _ in range(3):
        torch.testing.assert_close(compiled(x), (x @ x).softmax(1))


def test_retain_graph_after_a_backward_that_did_not(real_machine):
    def function(x):
        return (x @ x).softmax(1).sin()

    compiled, [x] = real_machine.warmed(function), real_machine.place([randn(8, 8, grad=True)])
    expected = torch.autograd.grad(function(x).sum(), x)
    torch.autograd.grad(compiled(x).sum(), x)
    loss = compiled(x).sum()
    for _ in range(2):
        torch.testing.assert_close(torch.autograd.grad(loss, x, retain_graph=True), expected)
