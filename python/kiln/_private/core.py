"""Ops, tensors, settings and memory pools."""

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.utils import _python_dispatch, _pytree

OpOverload = torch._ops.OpOverload
# Their ops have no effect that their schemas do not show.
BUILTIN_NAMESPACES = "aten", "prims", "kiln"
storage_address = torch._C._storage_id  # type: ignore[attr-defined]
free_weak_reference = torch.UntypedStorage._free_weak_ref
is_copy_on_write = torch._C._is_cow_tensor
is_profiling = torch._C._autograd._profiler_enabled
profiler_range = torch._C._profiler._RecordFunctionFast
flatten = _pytree.tree_flatten
unflatten = _pytree.tree_unflatten

# Within this, ops skip autograd and the tracking of views and versions.
below_autograd = torch._C._AutoDispatchBelowADInplaceOrView


class Signature(NamedTuple):
    name: str
    parameters: list[tuple[str, Any]]  # names and defaults
    keywords: tuple[str, ...]  # the last parameters, which must be passed by name
    may_have_effect: bool
    dropout: int | None  # the position of an attention's dropout probability
    mutates: bool
    shares_memory: bool
    is_pointwise: bool

    def has_effect(self, given: Sequence[Any], named: Mapping[str, Any]) -> bool:
        if self.dropout is None:
            return self.may_have_effect
        probability = (
            given[self.dropout] if self.dropout < len(given) else named.get("dropout_p", 0)
        )
        return bool(probability != 0)


@functools.cache
def signature(op: OpOverload) -> Signature:
    schema = op._schema
    is_builtin = op.namespace in BUILTIN_NAMESPACES
    arguments = schema.arguments  # Each read makes the list anew.
    names = [argument.name for argument in arguments]
    return Signature(
        name=str(op),
        parameters=[(argument.name, argument.default_value) for argument in arguments],
        keywords=tuple(argument.name for argument in arguments if argument.kwarg_only),
        may_have_effect=torch.Tag.nondeterministic_seeded in op.tags
        or not is_builtin
        or not schema.returns
        or schema.is_mutable,
        dropout=names.index("dropout_p") if is_builtin and "dropout_p" in names else None,
        is_pointwise=torch.Tag.pointwise in op.tags or schema.name == "aten::floor_divide",
        mutates=schema.is_mutable,
        shares_memory=not is_builtin
        or "unsafe" in schema.name
        or any(argument.alias_info for argument in arguments),
    )


def without_modes() -> contextlib.AbstractContextManager[Any]:
    """PyTorch's own way imports modules, even if there is no mode to leave."""
    if torch._C._len_torch_dispatch_stack() or torch._ops._len_torch_dispatch_stack_pre_dispatch():
        return _python_dispatch._disable_current_modes()
    return contextlib.nullcontext()


def impl_address(tensor: torch.Tensor) -> int:
    return tensor._cdata


def make_copy_on_write(tensor: torch.Tensor) -> bool:
    """With no copy left, the first write only ends that state. It fails for borrowed memory."""
    try:
        with without_modes(), below_autograd():
            torch._lazy_clone(tensor)
    except RuntimeError:
        return False
    return bool(is_copy_on_write(tensor))


def is_only_user(tensor: torch.Tensor) -> bool:
    """Of its storage, besides that storage's own Python object."""
    return bool(torch._C._storage_Use_Count(tensor.untyped_storage()._cdata) <= 2)


def fastest_entry(op: OpOverload) -> Callable[..., Any]:
    """The op without its Python wrapper."""
    return op._op if type(op) is OpOverload else op


# Builds without CUDA lack it.
current_gpu = getattr(torch._C, "_cuda_getDevice", None)


def allocators(cuda_index: int) -> tuple[Callable[..., torch.Tensor], ...]:
    """Both take sizes, strides and a dtype. The first skips the dispatcher, which is most of the
    cost of a call, but serves a GPU only while that is the current one."""
    direct: Any = torch._C._dynamo.guards
    if cuda_index < 0:
        return (direct._empty_strided_cpu,) * 2
    if torch.cuda.device_count() == 1:
        return (direct._empty_strided_cuda,) * 2
    device = torch.device("cuda", cuda_index)
    return (
        direct._empty_strided_cuda,
        lambda sizes, strides, dtype: torch.empty_strided(
            sizes, strides, dtype=dtype, device=device
        ),
    )


def is_plain_tensor(value: torch.Tensor) -> bool:
    """Whether its elements are simply the numbers that its strides point at."""
    return (
        value.layout is torch.strided
        and not (value.is_nested or value.is_quantized or value.is_conj() or value.is_neg())
        and not value._is_zerotensor()
    )


def allows_tf32() -> bool:
    return bool(torch.backends.cuda.matmul.fp32_precision == "tf32")


def convolves_in_tf32() -> bool:
    return bool(torch._C._get_fp32_precision_getter("cuda", "conv") == "tf32")


def _int4_block() -> int:
    rows = {"AVX2": 32, "AVX512": 64}.get(torch.backends.cpu.get_cpu_capability(), 0)
    # A second block would start PyTorch's threads, which a fork does not survive.
    halves = torch.arange(2 * rows, dtype=torch.int32, device="cpu").ge(rows).int().view(rows, 2)
    return rows if rows and torch._convert_weight_to_int4pack_for_cpu(halves, 1).eq(16).all() else 0


TIED_KEYS = [k % 3 for k in range(40)]
with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
    # Earlier releases turn a number that is too large for this type into NaN.
    SATURATES_FLOAT8 = torch.tensor(1e4, device="cpu").to(torch.float8_e4m3fn).item() == 448
    # They also keep equal values in order without being asked to.
    ORDER_OF_TIED_KEYS: list[int] = torch.tensor(TIED_KEYS, device="cpu").argsort().tolist()
    INT4_BLOCK = _int4_block()

LIBRARY_SETTINGS = (
    torch._C._get_cudnn_enabled,
    torch._C._get_cudnn_benchmark,
    torch._C._get_cudnn_deterministic,
    torch._C._get_deterministic_algorithms,
    torch._C._get_cublas_allow_bf16_reduced_precision_reduction,
    torch._C._get_cublas_allow_fp16_reduced_precision_reduction,
    torch._C._get_cublas_allow_fp16_accumulation,
    functools.partial(torch._C._get_fp32_precision_getter, "cuda", "matmul"),
    functools.partial(torch._C._get_fp32_precision_getter, "cuda", "conv"),
)


def library_settings() -> int:
    return hash(tuple([setting() for setting in LIBRARY_SETTINGS]))


def begin_pool(device: int, pool: Any) -> None:
    """Sends this thread's allocations to the pool, and takes a reference to it."""
    torch._C._cuda_beginAllocateCurrentThreadToPool(device, pool)


def end_pool(device: int, pool: Any) -> None:
    torch._C._cuda_endAllocateToPool(device, pool)


def release_pool(device: int, pool: Any) -> None:
    torch._C._cuda_releasePool(device, pool)


def decorate_device_waits(decorator: Callable[[Any], Any]) -> None:
    """Wraps what torch.cuda and torch.accelerator call to synchronize."""
    for name in ("_cuda_synchronize", "_accelerator_synchronizeDevice"):
        setattr(torch._C, name, decorator(getattr(torch._C, name)))
