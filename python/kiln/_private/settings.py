"""PyTorch's settings: how to read and write each, and which ops can tell."""

import enum
import functools
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.autograd import forward_ad
from torch.utils._device import DeviceContext

from kiln._private.core import LIBRARY_SETTINGS

_C: Any = torch._C
_DEVICE_TYPES = ("cpu", "cuda")


class Reach(enum.Enum):
    """Of a setting, among PyTorch's own ops. A custom op's code can read any."""

    NO_KERNEL = enum.auto()  # at most it chooses which op is called
    CPU_LIBRARIES = enum.auto()
    GPU_LIBRARIES = enum.auto()
    LIBRARIES = enum.auto()
    ALL_BUT_POINTWISE = enum.auto()
    ALL = enum.auto()


@dataclass(frozen=True, eq=False)
class Setting:
    get: Callable[[], Any]
    # Takes a value, and gives a native callable that sets it.
    setter: Callable[[Any], Callable[[], object]]
    reach: Reach = Reach.NO_KERNEL


def _plain(get: Callable[..., Any], set_: Callable[..., Any], reach: Reach, *key: str) -> Setting:
    def setter(value: Any) -> Callable[[], object]:
        return functools.partial(set_, *key, *(value if type(value) is tuple else [value]))

    return Setting(functools.partial(get, *key), setter, reach)


def _named(name: str, reach: Reach) -> Setting:
    return _plain(getattr(_C, f"_get_{name}"), getattr(_C, f"_set_{name}"), reach)


def _older(name: str, reach: Reach) -> Setting:
    """Its value is None while the newer settings of precision contradict it."""
    plain = _named(name, reach)

    def get() -> Any:
        try:
            return plain.get()
        except RuntimeError:
            return None

    return Setting(get, lambda value: tuple if value is None else plain.setter(value), reach)


def _precision(backend: str, op: str, reach: Reach) -> Setting:
    """As it is stored, where PyTorch can tell that from what it inherits."""
    get, set_ = _C._get_fp32_precision_getter, _C._set_fp32_precision_setter
    if "raw" in get.__doc__:
        get, set_ = functools.partial(get, raw=True), functools.partial(set_, raw=True)
    return _plain(get, set_, reach, backend, op)


def _attention(name: str) -> Setting:
    get, set_ = getattr(_C, f"_get_{name}_sdp_enabled"), getattr(_C, f"_set_sdp_use_{name}")
    return _plain(get, set_, Reach.NO_KERNEL)


def _flushes_denormals() -> bool:
    """PyTorch has no getter for it, and the processor's flag acts on Python's floats too."""
    return sys.float_info.min / 2 == 0


# Setting one may change those after it, and never those before.
PRECISIONS = (
    _older("float32_matmul_precision", Reach.GPU_LIBRARIES),
    _older("cudnn_allow_tf32", Reach.GPU_LIBRARIES),
    _precision("generic", "all", Reach.LIBRARIES),
    _precision("cuda", "all", Reach.GPU_LIBRARIES),
    _precision("mkldnn", "all", Reach.CPU_LIBRARIES),
    *(_precision("cuda", op, Reach.GPU_LIBRARIES) for op in ("matmul", "conv", "rnn")),
    *(_precision("mkldnn", op, Reach.CPU_LIBRARIES) for op in ("matmul", "conv", "rnn")),
)
# PyTorch itself changes it, just before its first attention on some GPUs.
ATTENTION_ORDER = _named("sdp_priority_order", Reach.NO_KERNEL)
SETTINGS = (
    *PRECISIONS,
    *(
        _named(name, Reach.GPU_LIBRARIES)
        for name in (
            "cudnn_enabled",
            "cudnn_benchmark",
            "cudnn_deterministic",
            "cublas_allow_bf16_reduced_precision_reduction",
            "cublas_allow_fp16_reduced_precision_reduction",
            "cublas_allow_fp16_accumulation",
        )
    ),
    _named("mkldnn_enabled", Reach.CPU_LIBRARIES),
    _named("mkldnn_deterministic", Reach.CPU_LIBRARIES),
    *map(_attention, ("flash", "mem_efficient", "cudnn", "math", "overrideable")),
    _named("math_sdp_allow_fp16_bf16_reduction", Reach.NO_KERNEL),
    ATTENTION_ORDER,
    Setting(
        lambda: (_C._get_deterministic_algorithms(), _C._get_deterministic_algorithms_warn_only()),
        lambda pair: functools.partial(
            _C._set_deterministic_algorithms, pair[0], warn_only=pair[1]
        ),
        Reach.ALL_BUT_POINTWISE,
    ),
    _plain(torch.get_default_dtype, _C._set_default_dtype, Reach.ALL),
    _plain(_flushes_denormals, _C.set_flush_denormal, Reach.ALL),
)


def read_all() -> tuple[Any, ...]:
    return tuple([setting.get() for setting in SETTINGS])


# These act above the dispatcher's modes, so only a custom op's own code depends on them.
GRAD_MODE = _plain(torch.is_grad_enabled, _C._set_grad_enabled, Reach.NO_KERNEL)
CACHES_CASTS = _plain(_C.is_autocast_cache_enabled, _C.set_autocast_cache_enabled, Reach.NO_KERNEL)
AUTOCASTS = {
    kind: (
        _plain(_C.is_autocast_enabled, _C.set_autocast_enabled, Reach.NO_KERNEL, kind),
        _plain(_C.get_autocast_dtype, _C.set_autocast_dtype, Reach.NO_KERNEL, kind),
    )
    for kind in _DEVICE_TYPES
}
# Autograd's other threads and TorchScript's fused kernels would hide ops from a mode.
BACKWARD_THREADS = _plain(
    _C._is_multithreading_enabled, _C._set_multithreading_enabled, Reach.NO_KERNEL
)
SCRIPT_FUSION = _named("graph_executor_optimize", Reach.NO_KERNEL)

Values = tuple[tuple[Setting, Any], ...]
Change = tuple[Callable[[], object], Callable[[], object]]


def differing(values: tuple[Any, ...], *others: tuple[Any, ...]) -> list[Setting]:
    """Each is as `read_all` gives it."""
    rows = zip(SETTINGS, values, *others, strict=True)
    return [setting for setting, own, *rest in rows if any(other != own for other in rest)]


def values_of(chosen: list[Setting], values: tuple[Any, ...]) -> Values:
    """With all that setting them would disturb."""
    group = PRECISIONS if any(setting in PRECISIONS for setting in chosen) else ()
    pairs = zip(SETTINGS, values, strict=True)
    return tuple(pair for pair in pairs if pair[0] in chosen or pair[0] in group)


def changes_to(values: Values) -> list[Change]:
    """For _native.call_within. The old values come back in the same order as the new ones go in."""
    old = [(tuple, setting.setter(setting.get())) for setting, _ in reversed(values)]
    return [*old, *((setting.setter(value), tuple) for setting, value in values)]


def autocasts() -> Values:
    return tuple([(own, own.get()) for pair in AUTOCASTS.values() for own in pair])


def default_device(device: torch.device) -> Change:
    context = DeviceContext(device)
    return context.__enter__, functools.partial(context.__exit__, None, None, None)


def callers_modes(op_name: str) -> Values:
    """Within a dispatch mode: what the code of this op would run under if there were none."""
    values = [(GRAD_MODE, GRAD_MODE.get()), (CACHES_CASTS, False)]
    with _C._RestorePythonTLSSnapshot():
        for kind, (is_enabled, dtype) in AUTOCASTS.items():
            has_rule = _C._dispatch_has_kernel_for_dispatch_key(op_name, f"Autocast{kind.upper()}")
            if is_enabled.get() and not has_rule:
                values += [(is_enabled, True), (dtype, dtype.get())]
    return tuple(values)


# What decides which op a convolution, a norm or an attention becomes, and which kernel serves it.
KERNEL_CHOICES: tuple[Callable[[], Any], ...] = (
    *LIBRARY_SETTINGS,
    _C._get_mkldnn_enabled,
    _C._get_flash_sdp_enabled,
    _C._get_mem_efficient_sdp_enabled,
    _C._get_cudnn_sdp_enabled,
    _C._get_math_sdp_enabled,
    _C._get_math_sdp_allow_fp16_bf16_reduction,
    _C._get_sdp_priority_order,
)

# While one of these is true, something else is watching or transforming each op.
INTERPOSERS: tuple[Callable[[], Any], ...] = (
    _C._len_torch_dispatch_stack,
    _C._are_functorch_transforms_active,
    _C._is_tracing,
    torch.is_anomaly_enabled,
)
is_transforming: Callable[[], bool] = _C._are_functorch_transforms_active
dual_level = functools.partial(getattr, forward_ad, "_current_level")
is_any_autocast_enabled: Callable[[], bool] = _C._is_any_autocast_enabled
function_mode_count: Callable[[], int] = _C._len_torch_function_stack


def unchanged_since_now() -> Callable[[], bool]:
    """A test of grad mode, autocast, the default dtype, determinism and the thread count."""
    check: Callable[[], bool] = _C._dynamo.guards.GlobalStateGuard().check
    return check


def function_modes() -> list[torch.device | None]:
    """The device of each mode that only sets the default one, and None for any other mode."""
    modes = map(_C._get_function_stack_at, range(function_mode_count()))
    return [mode.device if type(mode) is DeviceContext else None for mode in modes]
