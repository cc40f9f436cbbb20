"""A subclass dispatches as in eager, and the plain ops that it becomes are recorded."""

import kiln
import pytest
import torch
import torch.nn.functional as F
from harness import Machine, randn
from sequences import SIZES, check
from torch import nn
from torch.testing._internal.two_tensor import TwoTensor


class Tagged(torch.Tensor):
    pass


class Quantized(torch.Tensor):
    """Integers with a scale."""

    def __new__(cls, whole, scale):
        return torch.Tensor._make_wrapper_subclass(
            cls, whole.shape, whole.stride(), dtype=scale.dtype, device=whole.device
        )

    def __init__(self, whole, scale):
        self.whole, self.scale = whole, scale

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        if op in (torch.ops.aten.t.default, torch.ops.aten.detach.default):
            return cls(op(args[0].whole), args[0].scale)
        plain = [x.whole * x.scale if isinstance(x, cls) else x for x in args]
        return op(*plain, **kwargs or {})


def quantized(*shape):
    return Quantized(torch.randint(-9, 9, shape, dtype=torch.int8), torch.rand(()))


def test_results_keep_their_class_and_their_gradients():
    def program(compile_):
        layer = nn.Linear(4, 4)
        compiled = compile_(lambda x: layer(x).sin())
        for _ in range(4):
            y = compiled(randn(3, 4).as_subclass(Tagged))
            y.sum().backward()
            yield type(y), y.as_subclass(torch.Tensor), layer.weight.grad.as_subclass(torch.Tensor)

    assert check(program, kiln.compile(fullgraph=True)).compiled_runs == 6


def test_a_weight_that_dispatches_itself():
    def program(compile_):
        own = {"weight": quantized(5, 4)}
        compiled = compile_(lambda x: F.linear(x, own["weight"]).relu())
        for size in SIZES:
            x = randn(size, 4, grad=True)
            compiled(x).sum().backward()
            own["weight"] = quantized(5, 4)
            yield x.grad

    assert check(program, kiln.compile(fullgraph=True)).compiled_runs >= 8


def test_one_as_an_argument_and_as_a_result():
    def program(compile_):
        compiled = compile_(lambda x: (x + 1, Quantized(x.whole.abs(), x.scale * 2).t()))
        for _ in range(4):
            plain, made = compiled(quantized(2, 3))
            yield plain, type(made), made.shape, made.whole, made.scale

    assert check(program, kiln.compile(fullgraph=True)).compiled_runs == 3


class Scaled(torch.Tensor):
    __slots__ = ("scale",)


def test_slots_are_guarded():
    def program(compile_):
        own = torch.ones(3).as_subclass(Scaled)
        compiled = compile_(lambda x: x * own.scale)
        for scale in (2, 2, 2, 3, 3):
            own.scale = scale
            yield compiled(torch.ones(3))

    assert check(program, kiln.compile(fullgraph=True)).compiled_runs == 3


@pytest.mark.parametrize("route", ["capture", "compile"])
@pytest.mark.parametrize("sizes", [(5,) * 6, (5, 7) * 6])
def test_results_and_gradients_that_dispatch_themselves(route, sizes):
    def pair(*shape):
        return TwoTensor(randn(*shape), randn(*shape))

    def program(compile_):
        weight = pair(3, 3).requires_grad_()
        compiled = compile_(lambda x: ((x @ weight).tanh() @ weight, x.sin()))
        for size in sizes:
            y, plain = compiled(randn(size, 3))
            y.backward(pair(size, 3))
            yield type(y), y.a, y.b, plain, type(weight.grad), weight.grad.a, weight.grad.b

    assert check(program, getattr(Machine("cpu"), route)).compiled_runs >= 8
