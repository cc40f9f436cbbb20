"""Tensors whose sizes are SymInts, and kernels that only one thread sees."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

_C: Any = torch._C
_aten = torch.ops.aten

set_data: Callable[[torch.Tensor, torch.Tensor], None] = _C.TensorBase.data.__set__
unseen_by_modes = _C._DisableTorchDispatch
# Most meta kernels that take symbolic sizes are in Python.
with_python_kernels = _C._EnablePythonDispatcher
FUSED_STEPS = (torch._fused_adam_, torch._fused_adamw_, torch._fused_sgd_, torch._fused_adagrad_)
# Of the ops that have no shape rule, those whose derivative formulas take symbolic sizes.
_SYMBOLIC_GRADIENTS = ("_fft_", "_cdist", "_upsample_", "linalg_solve", "_trilinear")
_SELECT_BY_MASK = ("index", "masked_select")
# Native code that asks a tensor for plain sizes reaches a mode as one of these.
SIZE_QUERIES = frozenset(
    getattr(packet, overload)
    for packet in (_aten.size, _aten.stride, _aten.numel, _aten.storage_offset)
    for overload in packet.overloads()
)


class _Sized(torch.Tensor):
    """Only a subclass can be made with symbolic sizes. It lends them to plain tensors."""

    __torch_function__ = _C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, *_: Any, **__: Any) -> Any:
        return NotImplemented


def with_geometry(
    real: torch.Tensor, sizes: Sequence[Any], strides: Sequence[Any], offset: Any
) -> torch.Tensor:
    """The same memory, for `set_data`."""
    if real.is_inference() != torch.is_inference_mode_enabled():
        with torch.inference_mode(real.is_inference()):
            return with_geometry(real, sizes, strides, offset)
    # Without a size for its storage, PyTorch would work one out from the symbols.
    made = torch.Tensor._make_wrapper_subclass(
        _Sized, sizes, strides, offset, dtype=real.dtype, device=real.device, storage_size=0
    )
    torch._functionalize_unsafe_set(made, real)
    if real.is_complex():
        _C._set_conj(made, real.is_conj())
    return made


def has_symbolic_gradient(name: str) -> bool:
    return name in _SELECT_BY_MASK or name.startswith(_SYMBOLIC_GRADIENTS)


def marked_dims(tensor: torch.Tensor) -> tuple[set[int], set[int]]:
    """Those that the user has marked as dynamic, and as static."""
    notes = vars(tensor)
    marks = ("_dynamo_dynamic_indices", "_dynamo_weak_dynamic_indices", "_dynamo_unbacked_indices")
    dynamic = {dim for mark in marks for dim in notes.get(mark, ())}
    return dynamic, set(notes.get("_dynamo_static_indices", ()))


# These come before autograd, and no tensor has them.
KEY_FOR_COMPOSITES, KEY_FOR_SCALARS = "TESTING_ONLY_GenericMode", "TESTING_ONLY_GenericWrapper"


class Overrides:
    """Kernels that take the place of composite ops, on the threads that have turned them on."""

    def __init__(self, kernels: Mapping[str, Callable[..., Any]], spare_key: str) -> None:
        key = _C._dispatch_key_parse(spare_key)
        self._libraries = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
        self._libraries[0].fallback(torch.library.fallthrough_kernel, spare_key)
        for name, kernel in kernels.items():
            packet, _, overload = name.partition(".")
            op = getattr(getattr(_aten, packet), overload or "default")
            self._libraries[1].impl(op, functools.partial(_try, key, kernel, op), spare_key)
        # A higher-order op has a table of its own, in which a missing kernel is an error.
        vars(torch._ops)["_HIGHER_ORDER_OP_DEFAULT_FALLTHROUGH_DISPATCH_KEYS"].append(key)
        for higher_order in torch._ops._higher_order_ops.values():
            higher_order.fallthrough(key)
        turn = functools.partial(functools.partial, _C._dispatch_tls_set_dispatch_key_included, key)
        # For _native.call_within.
        self.turned_on = turn(True), turn(False)


def _try(key: Any, kernel: Callable[..., Any], op: Any, *args: Any) -> Any:
    with _C._SetExcludeDispatchKeyGuard(key, True):
        result = kernel(*args)
        return op(*args) if result is NotImplemented else result
