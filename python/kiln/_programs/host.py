"""What the extension asks of Python. See python_host.cpp and bind_recorder.cpp in src/python."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

from kiln._native import DType
from kiln._private import core, eager, generators
from kiln._programs import graph_memory

# The dtypes that Kiln has kernels for. All others are opaque to it.
DTYPES = {getattr(torch, own.name): own for own in DType if own is not DType.opaque}

DLPACK_API = torch.Tensor.__dlpack_c_exchange_api__
CPU_LIBRARY = str(Path(torch.__file__).parent / "lib" / "libtorch_cpu.so")

thread_count = torch.get_num_threads
library_settings = core.library_settings
current_gpu = core.current_gpu
capture = graph_memory.capture
TENSOR_TYPES = (torch.Tensor, torch.nn.Parameter)
SYMBOLIC_TYPES = (torch.SymInt, torch.SymFloat, torch.SymBool)
dispatches_itself = eager.dispatches_itself
storage_address = core.storage_address
free_weak_reference = core.free_weak_reference
is_profiling = core.is_profiling
profiler_range = core.profiler_range

# Hand-written bindings parse their arguments several times faster than the schema's general one.
_BINDINGS: dict[str, Callable[..., Any]] = {
    "aten.mm.default": torch.mm,
    "aten.addmm.default": torch.addmm,
    "aten.bmm.default": torch.bmm,
    "aten.baddbmm.default": torch.baddbmm,
    "aten.convolution.default": torch.convolution,
}


def resolve(name: str, given: Any, writes_out: bool) -> tuple[Callable[..., Any], tuple[str, ...]]:
    """What to call for a step, and the names of its last arguments."""
    if given is None:
        namespace, packet, overload = name.split(".")
        given = getattr(getattr(getattr(torch.ops, namespace), packet), overload)
    if not isinstance(given, core.OpOverload):
        return given, ()
    keywords = core.signature(given).keywords + (("out",) if writes_out else ())
    return _BINDINGS.get(name) or core.fastest_entry(given), keywords


def allocators(dtype: DType, cuda_index: int) -> tuple[Any, ...]:
    return *core.allocators(cuda_index), getattr(torch, dtype.name)


def draw(cuda_index: int, count: int) -> tuple[int, int]:
    return generators.reserve(torch.cuda.default_generators[cuda_index], count)


def view(
    base: torch.Tensor, sizes: Sequence[int], strides: Sequence[int], offset: int
) -> torch.Tensor:
    return base.as_strided(sizes, strides, base.storage_offset() + offset if offset else None)
