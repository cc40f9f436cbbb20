"""Bad input and a broken set-up give exceptions that say what is wrong."""

import kiln
import pytest
import torch
import torch.nn.functional as F
from harness import Machine, line_with, randn, run_python

INDEXING = {
    "aten.embedding": lambda x, i: F.embedding(i, x) * 2,
    "aten.index.Tensor": lambda x, i: x[i].sum(1),
    "aten.gather": lambda x, i: x.gather(0, i[:, None]),
    "aten.index_add": lambda x, i: x.index_add(0, i, x[:3]),
    "aten.index_put": lambda x, i: x.index_put((i,), x[0]),
    "aten.nll_loss_forward": lambda x, i: F.cross_entropy(x.t()[:3], i),
}


def recorded(machine, function, *args):
    """Through torch.compile, where an error comes from the program and not from eager."""
    compiled = Machine(machine).compile(function)
    compiled(*args)
    return compiled


@pytest.mark.parametrize("op", INDEXING)
def test_bad_index_names_the_op(op):
    x, good = randn(5, 40), torch.tensor([4, 0, 1])
    compiled = recorded("cpu", INDEXING[op], x, good)
    for bad in (5, -6, 2**40, -(2**62)):
        with pytest.raises(IndexError, match=f"{op}.* out of range .* size 5"):
            compiled(x, torch.tensor([0, bad, 1]))
    torch.testing.assert_close(compiled(x, good), INDEXING[op](x, good))


@pytest.mark.parametrize("op", INDEXING)
def test_bad_index_stops_the_emulated_gpu(op):
    compiled = recorded("emulator", INDEXING[op], randn(5, 40), torch.tensor([4, 0, 1]))
    with pytest.raises(kiln.KilnError, match="stopped"):
        compiled(randn(5, 40), torch.tensor([0, 2**40, 1]))


def test_errors_name_the_line_the_op_and_the_shapes():
    def function(x, rows):
        x = x.sin()[rows]  # index
        return torch.multinomial(x - rows[0], 1)  # fallback

    compiled = Machine("cpu").compile(function)
    compiled(torch.eye(5), torch.tensor([0, 1]))
    with pytest.raises(kiln.KilnIndexError) as caught:
        compiled(torch.eye(5), torch.tensor([0, 7]))
    assert f"aten.index.Tensor(f32[5, 5], i64[2]) at {line_with('index')}" in str(caught.value)
    with pytest.raises(RuntimeError, match="probability") as caught:
        compiled(torch.eye(5), torch.tensor([1, 2]))
    assert line_with("fallback") in caught.value.__notes__[0]


def test_an_error_names_its_own_line_among_kernels_that_start_together():
    def function(x, first, second):
        one = x[first].sin()  # first
        return one, x[second].cos()  # second

    x, compiled = randn(5, 64), Machine("cpu").compile(function)
    good = [torch.randint(5, (count,)) for count in (900, 700)]
    for _ in range(2):
        torch.testing.assert_close(compiled(x, *good), function(x, *good))
    for k, name in enumerate(("first", "second")):
        with pytest.raises(kiln.KilnIndexError, match=f"at {line_with(name)}"):
            compiled(x, *(own + 5 * (n == k) for n, own in enumerate(good)))


def test_bad_index_writes_nothing_outside_its_tensor():
    def put(table, rows):
        table[rows] = 1.0

    guarded = torch.zeros(3, 4, 8)
    compiled = recorded("cpu", put, torch.zeros(4, 8), torch.tensor([0, 1, 2]))
    with pytest.raises(IndexError):
        compiled(guarded[1], torch.tensor([1, 4, -5]))
    assert not guarded[0].any() and not guarded[2].any()


def test_bad_index_on_a_gpu_is_a_device_assertion(gpu):
    done = run_python("""
        import torch
        look_up = torch.compile(lambda x, i: x[i] * 2, backend="kiln")
        for row in (2, 7):
            look_up(torch.ones(5, 4, device="cuda"), torch.tensor([1, row], device="cuda"))
        torch.cuda.synchronize()
    """)
    assert "device-side assert triggered" in done.stderr
    assert "aten.index.Tensor" in done.stdout + done.stderr


def test_probability_out_of_range():
    compiled = recorded("cpu", F.binary_cross_entropy, torch.rand(20), torch.ones(20))
    with pytest.raises(RuntimeError, match=r"binary_cross_entropy.* outside the range"):
        compiled(torch.linspace(0, 1.01, 20), torch.ones(20))


def test_integer_division_by_zero():
    compiled = recorded("cpu", lambda x, y: x // y, torch.arange(20), torch.arange(1, 21))
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        compiled(torch.arange(20), torch.arange(20))


def test_unknown_option_suggests_the_nearest():
    with pytest.raises(RuntimeError, match="Did you mean 'cpp_wrapper'"):
        Machine("cpu").compile(lambda x: x + 1, options={"cpp_wraper": True})(randn(2))


def test_back_end_is_found_without_an_import():
    done = run_python("""
        import sys, torch
        compiled = torch.compile(lambda x: x + 1, backend="kiln")
        assert [compiled(torch.ones(1)).item() for _ in range(2)] == [2, 2]
        print(sys.modules["kiln"].stats()["compiled_runs"])
    """)
    assert done.stdout.strip() == "1", done.stderr
