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


def test_strides_follow_the_real_kernel_where_tracing_mispredicts(machine):
    def function(columns, rows):
        signed = columns.copysign(rows)
        return (
            signed + 1,
            signed[1:],
            signed.reshape(-1),
            (columns // rows).t().softmax(0),
            columns[:, ::2].index_fill(0, rows[0, :1].long() * 0, 2),
        )

    calls = [(randn(n, 3).t(), randn(3, n)) for n in (7, 9)]
    machine.check_calls(function, calls, dynamic=True)


def test_scatter_of_nothing_keeps_its_base(machine):
    def function(base, rows, x):
        return base.index_add(0, rows, x) * 2

    args = randn(4, 3, dtype=torch.bfloat16), torch.zeros(0, dtype=torch.int64)
    machine.check(function, *args, randn(0, 3, dtype=torch.bfloat16))


def test_write_into_a_copy_of_an_expanded_tensor(machine):
    def function(x, row):
        return x.expand(3, 5).select_scatter(row, 0, 1).sum(0)

    machine.check(function, randn(5), randn(5), kernels=1)


def test_kernels_overwrite_only_what_is_dead(machine):
    def function(x):
        dead, alive, crossed, twice = x @ x, x.T @ x, x @ x.T, x.T @ x.T
        early = dead.softmax(1) @ alive.tanh() @ (crossed + crossed.T)
        return early + alive, (twice * 2) @ (twice - twice.mean(1, keepdim=True))

    machine.check(function, randn(37, 37) / 4, tolerance=1e-4)
