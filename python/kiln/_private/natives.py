"""What PyTorch's native functions and classes do, apart from the ops that a mode sees."""

import functools
import os
import re
from collections.abc import Callable
from types import CodeType
from typing import Any

import torch
from torch._functorch import vmap
from torch._library import simple_registry
from torch._library.custom_ops import CustomOpDef
from torch.utils import _python_dispatch, _pytree

_C: Any = torch._C
# The transforms of torch.func end as plain ops too, and must be over when the call returns.
_OP_MODULES = frozenset(
    f"torch._C._{name}"
    for name in ("nn", "linalg", "fft", "special", "sparse", "nested", "functorch")
)


def words(text: str) -> frozenset[str]:
    return frozenset(text.split())


# Functions and methods of tensors that are named after no op, and only call some or read sizes.
_HELPERS = words(
    """
    _dtensor__new__ _functionalize_unsafe_set _is_view _make_subclass _make_wrapper_subclass
    _parse_to as_subclass asarray bfloat16 bool byte cdouble
    cfloat char double dsmm float from_numpy half has_names hsmm int ipu long mtia ndimension
    nelement new new_tensor saddmm short spmm type xpu
    """
)
# These are named after ops, and act out of a mode's sight.
_UNSEEN = words(
    """
    _cufft_clear_plan_cache _cufft_set_plan_cache_max_size _print data_ptr from_file get_gradients
    initial_seed manual_seed record_stream retain_grad save seed set_data tolist wait warn
    """
)
# Their answers follow from their arguments, or from what the guards always hold. The setters among
# them act above the dispatcher's modes, and a call must leave those settings as it found them.
_FOLLOW_FROM_GUARDS = words(
    """
    __enter__ __exit__ __getitem__ __hash__ __index__ __int__ __reduce__
    _accelerator_synchronizeDevice _after_autograd_keyset _any_output_is_alias_to_input_or_output
    _any_requires_grad _are_functorch_transforms_active _autocast_available _can_use_cudnn_attention
    _can_use_flash_attention _can_use_mem_efficient_attention _cuda_exchangeDevice
    _cuda_maybeExchangeDevice _cuda_synchronize _current_graph_task_id _disabled_torch_dispatch_impl
    _disabled_torch_function_impl
    _dispatch_has_kernel_for_dispatch_key _dispatch_keys
    _dispatch_tls_is_dispatch_key_included _enter_dual_level _exit_dual_level
    _get_device_properties _get_dispatch_mode _get_dispatch_mode_pre_dispatch _get_function_stack_at
    _get_tracing_state _group_tensors_by_device_and_dtype _has_storage _has_torch_function
    _has_torch_function_unary _has_torch_function_variadic _increment_version _infer_size
    _is_alias_of _is_any_autocast_enabled _is_autocast_available _is_checkpoint_valid
    _is_contiguous_or_false
    _is_fake_tensor _is_fwd_grad_enabled _is_key_in_tls _is_torch_function_all_disabled
    _is_torch_function_enabled _is_torch_function_mode_enabled _is_tracing _len_torch_dispatch_stack
    _len_torch_function_stack _log_api_usage_once _make_saved_tensor
    _pop_saved_tensors_default_hooks _pop_torch_function_stack _push_on_torch_function_stack
    _push_saved_tensors_default_hooks _remove_obj_from_tls _saved_tensors_hooks_disable
    _saved_tensors_hooks_enable _saved_tensors_hooks_get_disabled_error_message
    _saved_tensors_hooks_is_enabled _set_fwd_grad_enabled _set_grad_enabled
    _set_multithreading_enabled _stash_obj_in_tls _top_saved_tensors_default_hooks
    _vmapmode_decrement_nesting _vmapmode_increment_nesting apply autocast_decrement_nesting
    autocast_increment_nesting call_boxed clear_autocast_cache get_autocast_cpu_dtype
    get_autocast_dtype get_autocast_gpu_dtype get_default_dtype get_state has highestPriorityTypeId
    is_anomaly_enabled is_autocast_cache_enabled is_autocast_cpu_enabled is_autocast_enabled
    is_grad_enabled is_inference_mode_enabled numel rank redispatch_boxed run_backward
    set_autocast_cache_enabled set_autocast_dtype set_autocast_enabled size unpack
    """
)
# They write, or read by a key, what kiln._private.settings.SETTINGS holds.
_TOUCH_SETTINGS = re.compile(
    r"set_flush_denormal|_set_(default_dtype|deterministic_algorithms|float32_matmul_precision|"
    r"fp32_precision_setter|cublas_allow_\w+|cudnn_(allow_tf32|benchmark|deterministic|enabled)|"
    r"mkldnn_\w+|onednn_allow_tf32|sdp_\w+|math_sdp_\w+|miopen_immediate)|"
    r"_get_(fp32_precision_getter|float32_matmul_precision|cudnn_allow_tf32|cublas_allow_tf32)|"
    r"_cuda_set_cudnn_benchmark_limit|_set_cudnn_depthwise_kernel"
)
_GETTER = re.compile(r"(_|_cuda_|_accelerator_|_cudnn_)?(get|is|has)(_|[A-Z])\w+|_profiler_enabled")
_NEVER_REPEATED = frozenset(("_get_sequence_nr", "_cuda_getCurrentBlasHandle"))

# Composite ops that read a tensor's values for themselves: which argument, by position and name.
VALUE_READERS = {
    "tensor_split": (1, ("tensor_indices_or_sections", "indices_or_sections")),
    "_pack_padded_sequence": (1, ("lengths",)),
    **dict.fromkeys(
        ("_pad_packed_sequence", "gru", "lstm", "rnn_relu", "rnn_tanh"), (1, ("batch_sizes",))
    ),
}
# Under any mode, these leave their `out` unwritten.
IGNORE_OUT = frozenset(("linalg_matrix_rank",))

# What a tensor's history and identity give away, by the attribute or method that shows each.
TENSOR_FACTS: dict[str, Callable[[Any], Any]] = {
    "is_leaf": lambda x: x.is_leaf,
    "grad_fn": lambda x: type(x.grad_fn),
    "output_nr": lambda x: x.output_nr,
    "retains_grad": lambda x: x.retains_grad,
    "is_inference": lambda x: x.is_inference(),
    "_version": lambda x: None if x.is_inference() else x._version,
    "_is_view": lambda x: x._is_view(),
    "_base": lambda x: None if x._base is None else (x._base.shape, x._base.stride()),
    "_backward_hooks": lambda x: len(x._backward_hooks or ()),
    "_cdata": lambda x: x._cdata,
}

# It reads these only after its inner function has run, which names them too.
NAMED_IN_VAIN = {
    torch.nn.Module._call_impl.__code__: words(
        "_forward_hooks_with_kwargs _forward_hooks_always_called"
    )
}

# Their objects hold nothing that a call could read or change, other than by calling a method.
INERT = (
    torch._ops.OperatorBase,
    torch._ops.OpOverloadPacket,
    torch._ops._Ops,
    torch._ops._OpNamespace,
    torch.dtype,
    torch.layout,
    torch.memory_format,
    torch.qscheme,
    _C.Generator,
    torch.Stream,
    torch.Event,
    _C.DispatchKeySet,
    _C.FunctionSchema,
    _C._ImperativeEngine,
    type(_C._VariableFunctions),
    getattr(_C, "_SafeKernelFunction", torch.dtype),
    *([_C._distributed_c10d.ProcessGroup] if torch.distributed.is_available() else []),
)
NATIVE_MODULE = _C
TRANSFORMS_MODULE = torch.vmap.__globals__["__name__"]
_LOADS_RULES = vmap.lazy_load_decompositions.__code__  # type: ignore[attr-defined]
_FINDS_RULE = simple_registry.find_torch_dispatch_rule.__code__
_ALIASES_WRAPPERS = _python_dispatch.return_and_correct_aliasing.__code__
_FILES_OF_RULES = (
    os.path.join(*torch.distributed.__path__, "tensor", "_sharding_prop.py"),
    os.path.join(*torch.jit.__path__, "_builtins.py"),
)
CustomOp = CustomOpDef
TensorBase = _C.TensorBase
ScriptFunction = _C.ScriptFunction
map_leaves = _pytree.tree_map
without_overrides = _C.DisableTorchFunction


def is_op_lookup(file: str) -> bool:
    """Whether the code finds or calls an op, and keeps tables only for that."""
    return file == torch._ops.__file__


def only_keeps_rules(code: CodeType) -> bool:
    """Says whether it only keeps or consults one of PyTorch's tables about ops.

    Those hold vmap's rules, the ops that modes and TorchScript know, which of a subclass's results
    are views, and the placements that DTensor gives to results.
    """
    is_known = code is _LOADS_RULES or code is _FINDS_RULE or code is _ALIASES_WRAPPERS
    return is_known or code.co_filename in _FILES_OF_RULES


def is_packed_weight(value: Any) -> bool:
    """A quantized layer's, which never changes: the layer is given another."""
    return type(value) is _C.ScriptObject and bool(
        re.fullmatch(r".*\.(quantized|rnn)\.\w+ParamsBase", value._type().qualified_name())
    )


def only_numbers_classes(value: Any) -> bool:
    """Whether it is the counter that gives each new autograd function a name for Dynamo."""
    return value is getattr(torch.autograd.function, "AUTOGRAD_FUNCTION_COUNTER", None)


def hides_ops(cls: type) -> bool:
    return cls is _C._DisableTorchDispatch or issubclass(cls, _C.StorageBase)


@functools.cache
def _op_names() -> frozenset[str]:
    return frozenset(dir(_C._VariableFunctions)) | frozenset(vars(TensorBase))


def only_calls_ops(home: str, owner: type | None, name: str) -> bool:
    if name in _UNSEEN:
        return False
    if home in _OP_MODULES or name in _HELPERS:
        return True
    is_bound_here = owner is TensorBase or (home == "torch" and owner is None)
    is_special = name.startswith("__") and name.endswith("__")
    return is_bound_here and name in _op_names() and (is_special or _is_op(name))


def _is_op(name: str) -> bool:
    return bool(_C._jit_get_schemas_for_operator(f"aten::{name}"))


def follows_from_guards(name: str) -> bool:
    return name in _FOLLOW_FROM_GUARDS


def touches_settings(name: str) -> bool:
    return bool(_TOUCH_SETTINGS.fullmatch(name))


def is_getter(name: str) -> bool:
    return bool(_GETTER.fullmatch(name)) and name not in _NEVER_REPEATED


def scripted_from(value: Any) -> Any:
    return getattr(value, "_torchdynamo_inline", None) if type(value) is ScriptFunction else None


def unseen_work_of(script: Any) -> str:
    """A node of a TorchScript function that does something outside the dispatcher, if any does."""
    graph = str(script.inlined_graph)
    for kind, name in re.findall(r"= (\w+)::(\w+)", graph):
        is_unseen = name in ("Print", "PythonOp", "GetAttr", "SetAttr", "id", *_UNSEEN)
        if (is_unseen and name != "warn") or name in VALUE_READERS:
            return f"{kind}::{name}"
    return ""
