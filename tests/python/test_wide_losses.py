"""A loss over many classes is computed a block of rows at a time, and never holds its logits."""

import kiln
import pytest
import torch
import torch.nn.functional as F
from harness import Counts, Machine, observe, randn
from torch.profiler import ProfilerActivity, profile

ROWS, DEPTH, CLASSES = 4096, 16, 2100


@pytest.fixture(autouse=True)
def two_threads():
    """More threads ask for more logits before they are split."""
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(threads)


def example(rows=ROWS, dtype=torch.float32, classes=CLASSES):
    labels = torch.randint(classes, (2, rows // 2))
    labels[:, ::7] = -100
    weight = (randn(classes, DEPTH) / 4).to(dtype).requires_grad_()
    return randn(2, rows // 2, DEPTH, dtype=dtype, grad=True), weight, labels


def plain(x, weight, labels):
    return F.cross_entropy(F.linear(x, weight).float().flatten(0, 1), labels.flatten())


def capped_and_smoothed(x, weight, labels):
    logits = 3 * (F.linear(x, weight, weight[:, 0]) / 3).tanh()
    loss = F.cross_entropy(logits.flatten(0, 1), labels.flatten(), label_smoothing=0.1)
    return loss + 0.01 * logits.logsumexp(-1).square().mean()


def weighted_by_token(x, weight, labels):
    picked = F.linear(x, weight).log_softmax(-1).gather(-1, labels.clamp(min=0)[..., None])
    return (picked.squeeze(-1).exp() * (labels >= 0)).sum() / (labels >= 0).sum()


def squared(x, weight, labels):
    return plain(x, weight, labels).square()


def with_predictions(x, weight, labels):
    logits = F.linear(x, weight).flatten(0, 1)
    return F.cross_entropy(logits, labels.flatten()), logits.detach().argmax(1)


def with_logits(x, weight, labels):
    logits = F.linear(x, weight).flatten(0, 1)
    return F.cross_entropy(logits, labels.flatten()), logits.detach()


def for_each_token(x, weight, labels):
    return F.cross_entropy(F.linear(x, weight).flatten(0, 1), labels.flatten(), reduction="none")


def across_rows(x, weight, labels):
    logits = F.linear(x, weight).flatten(0, 1)
    return F.cross_entropy(logits - logits.mean(0), labels.flatten())


def largest_allocation(function, args):
    """Scratch memory is not PyTorch's, so this sees what is saved for the backward pass."""
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as seen:
        observe(function, args)
    return max(event.self_cpu_memory_usage for event in seen.events())


@pytest.mark.parametrize(
    ("loss", "is_held"),
    [
        (plain, False),
        (capped_and_smoothed, False),
        (weighted_by_token, False),
        (squared, False),
        (with_predictions, False),
        (with_logits, True),
        (for_each_token, True),
        (across_rows, True),
    ],
)
def test_logits_are_held_only_where_they_are_needed_whole(loss, is_held):
    cpu, args, before = Machine("cpu"), example(), kiln.stats()
    compiled = cpu.capture(loss)
    cpu.rehearse(compiled, args)
    ours, eagers = observe(compiled, args), observe(loss, args)
    for part in ("results", "gradients"):
        torch.testing.assert_close(ours[part], eagers[part], rtol=1e-4, atol=1e-5)
    assert (largest_allocation(compiled, args) >= ROWS * CLASSES * 4) == is_held
    counts = Counts.since(before)
    assert counts.compiled_runs == 4 and not counts.fallbacks


def both_ways(x, weight, labels):
    logits, own = F.linear(x.flatten(0, 1), weight), torch.arange(len(weight))
    return F.cross_entropy(logits, own) + F.cross_entropy(logits.T, own)


def of_columns(x, weight, labels):
    return (F.linear(x.flatten(0, 1), weight).logsumexp(0) * weight[:, 0]).mean()


@pytest.mark.parametrize("loss", [capped_and_smoothed, across_rows, both_ways, of_columns])
def test_as_many_rows_as_classes(loss):
    args = example(2100, classes=2100)
    Machine("cpu").check(loss, *args, route="capture", tolerance=1e-4)


def test_on_each_machine(machine):
    machine.check(plain, *example(), route="capture", tolerance=1e-5)


def test_rows_that_fill_no_block_and_that_vary():
    calls = [example(rows) for rows in (ROWS + 6, 4, 2050)]
    counts = Machine("cpu").check_calls(plain, calls, route="capture", dynamic=True, tolerance=1e-5)
    assert counts.programs == 2


def test_a_second_backward_and_a_batch_with_no_labels():
    x, weight, labels = example()
    compiled = Machine("cpu").capture(plain)
    for own in (labels, labels, torch.full_like(labels, -100)):
        losses = [function(x, weight, own) for function in (compiled, plain)]
        for scale in (3.0, 0.5):
            ours, eagers = (
                torch.autograd.grad(loss * scale, (x, weight), retain_graph=True) for loss in losses
            )
            torch.testing.assert_close(ours, eagers)


@pytest.mark.parametrize(("dtype", "scale"), [(torch.bfloat16, 1 / 3), (torch.float16, 2.0**14)])
def test_narrow_gradients_are_about_as_exact_as_eagers(dtype, scale):
    def gradients(function, x, weight, labels):
        return torch.autograd.grad(function(x, weight, labels) * scale, (x, weight))

    x, weight, labels = example(2 * ROWS, dtype)
    compiled = Machine("cpu").capture(plain)
    gradients(compiled, x, weight, labels)
    before, ours = kiln.stats(), gradients(compiled, x, weight, labels)
    assert Counts.since(before).compiled_runs == 2
    eagers, exact = (
        gradients(plain, x, weight, labels),
        gradients(plain, x.float(), weight.float(), labels),
    )
    for own, eager, wanted in zip(ours, eagers, exact, strict=True):
        # Each of the eight blocks rounds the sum so far, and the scale rounds it once more.
        assert (own - wanted).norm() <= 3 * (eager - wanted).norm()
