"""What a call does to its arguments, and who owns its results."""

import torch
import torch.nn.functional as F
from harness import randn


def test_results_keep_eager_strides_and_aliases(machine):
    def function(x, y):
        doubled = x.t() * 2
        return doubled, doubled[1:], x[0], y.clone(), y + 0, y.expand(3, 6)

    machine.check(function, randn(5, 7), randn(6))


def test_arguments_with_gaps_and_odd_offsets(machine):
    base = randn(9, 50)
    calls = [(base[1:, start : start + 40 : 2], base[start, 3:23]) for start in (1, 4, 2)]
    machine.check_calls(lambda x, y: (x * y).softmax(1), calls)


def test_empty_and_scalar_tensors(machine):
    def function(empty, scalar):
        return empty + scalar, empty.sum(0), scalar.exp(), torch.cat((empty, empty))

    machine.check(function, randn(0, 4), randn(grad=True))


def test_batch_norm_updates_its_statistics(machine):
    def normalize(x, mean, variance, weight):
        return F.batch_norm(x, mean, variance, weight, weight * 2, training=True).relu()

    args = randn(4, 6, 5, 5, grad=True), randn(6), torch.ones(6), randn(6, grad=True)
    machine.check(normalize, *args, tolerance=1e-4)


def test_later_calls_leave_results_alone(machine):
    compiled = machine.compile(lambda x: (x @ x).relu() @ x)
    inputs = machine.place([randn(16, 16) for _ in range(3)])
    results = [compiled(x) for x in inputs]
    torch.testing.assert_close(results, [(x @ x).relu() @ x for x in inputs])
