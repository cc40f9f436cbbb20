"""Holds compiled functions to eager, on the CPU, on the emulated GPU and on a real one."""

import functools
import re
from collections import Counter
from dataclasses import dataclass

import kiln
import torch
from emulator import toolchain
from kiln import _native
from kiln._backend import Backend
from kiln._fx import compile_graph
from torch.utils._pytree import tree_leaves, tree_map

MACHINES = ("cpu", "emulator", "cuda")
LIBRARY_OP = re.compile(
    r"aten\.(mm|addmm|bmm|baddbmm|convolution|_scaled_dot_product_\w+?)(_backward)?\.default"
)

_emulating_backend = Backend(
    functools.partial(compile_graph, compiler=_native.Compiler(toolchain.build))
)


@dataclass
class Counts:
    """What kiln.stats() gained."""

    programs: int
    compiled_runs: int
    kernel_steps: int
    fallbacks: Counter

    @staticmethod
    def since(before):
        now = kiln.stats()
        gained = {
            name: now[name] - before[name] for name in ("programs", "compiled_runs", "kernel_steps")
        }
        return Counts(**gained, fallbacks=Counter(now["fallbacks"]) - Counter(before["fallbacks"]))

    def unexpected_fallbacks(self):
        return {name for name in self.fallbacks if not LIBRARY_OP.fullmatch(name)}


def randn(*shape, dtype=torch.float32, grad=False):
    return torch.randn(shape).to(dtype).requires_grad_(grad)


def duplicate(value, device):
    """A copy with the same strides and offset."""
    if not isinstance(value, torch.Tensor):
        return value
    storage = (
        torch.empty(0, dtype=value.dtype).set_(value.untyped_storage().cpu()).to(device, copy=True)
    )
    copy = torch.empty(0, dtype=value.dtype, device=device)
    copy.set_(storage.untyped_storage(), value.storage_offset(), value.shape, value.stride())
    return copy.requires_grad_(value.requires_grad)


def observe(function, args):
    """Everything about a call that must be as in eager."""
    torch.manual_seed(1)
    results = tree_leaves(function(*args))
    tensors = [r for r in results if isinstance(r, torch.Tensor)]
    arguments = [a for a in tree_leaves(args) if isinstance(a, torch.Tensor)]
    leaves = [a for a in arguments if a.requires_grad]
    differentiable = [r for r in tensors if r.requires_grad]
    gradients = ()
    if leaves and differentiable:
        generator = torch.Generator().manual_seed(2)
        seeds = [torch.randn(r.shape, generator=generator).to(r) for r in differentiable]
        gradients = torch.autograd.grad(differentiable, leaves, seeds, allow_unused=True)
    storages = [t.untyped_storage().data_ptr() for t in arguments + tensors if t.numel()]
    return {
        "results": results,
        "arguments": arguments,
        "gradients": gradients,
        "strides": [
            [s for s, n in zip(r.stride(), r.shape, strict=True) if n > 1]
            for r in tensors
            if r.numel()
        ],
        "aliasing": [storages.index(storage) for storage in storages],
    }


class Machine:
    def __init__(self, name):
        self.name = name
        self.device = "cuda" if name == "cuda" else "cpu"
        self.backend = _emulating_backend if name == "emulator" else "kiln"

    def compile(self, function, **options):
        return torch.compile(function, backend=self.backend, **({"fullgraph": True} | options))

    def place(self, args):
        return tree_map(lambda value: duplicate(value, self.device), args)

    def check(self, function, *args, **settings):
        return self.check_calls(function, [args], **settings)

    def check_calls(
        self, function, calls, *, kernels=None, fallbacks=(), dynamic=False, tolerance=None
    ):
        """`fallbacks` are the ops that must go to PyTorch, besides products and convolutions."""
        before = kiln.stats()
        compiled = self.compile(function, dynamic=dynamic)
        for args in calls:
            expected = observe(function, self.place(args))
            actual = observe(compiled, self.place(args))
            for exact in ("strides", "aliasing"):
                assert actual.pop(exact) == expected.pop(exact), exact
            torch.testing.assert_close(
                actual, expected, equal_nan=True, rtol=tolerance, atol=tolerance
            )
        counts = Counts.since(before)
        assert counts.compiled_runs >= len(calls)
        assert counts.unexpected_fallbacks() == set(fallbacks)
        assert kernels is None or counts.kernel_steps == kernels
        return counts
