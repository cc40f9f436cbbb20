"""The dispatcher and autograd, as recording an eager call needs them."""

import collections
import contextlib
import functools
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from types import CodeType
from typing import Any, NamedTuple

import torch
from torch.autograd import forward_ad
from torch.autograd.graph import Node
from torch.utils._device import DeviceContext

from kiln._private.core import LIBRARY_SETTINGS, OpOverload

_C: Any = torch._C
_Key = _C.DispatchKey

push_mode = _C._push_on_torch_dispatch_stack
pop_mode = functools.partial(_C._pop_torch_dispatch_stack, None)
mode_count: Callable[[], int] = _C._len_torch_dispatch_stack
has_storage: Callable[[torch.Tensor], bool] = _C._has_storage
increment_versions = _C._increment_version
next_sequence_number: Callable[[], int] = _C._autograd._get_sequence_nr
current_node: Callable[[], Node | None] = _C._current_autograd_node
graph_task: Callable[[], int] = _C._current_graph_task_id
keeps_graph: Callable[[], bool] = _C._autograd._get_current_graph_task_keep_graph
# True in a backward pass that was not asked for only some gradients.
wants_every_gradient: Callable[[], bool] = torch.autograd._is_checkpoint_valid
is_any_autocast_enabled: Callable[[], bool] = _C._is_any_autocast_enabled
saved_tensor_hooks = functools.partial(_C._autograd._top_saved_tensors_default_hooks, False)
function_mode_count: Callable[[], int] = _C._len_torch_function_stack

# A recorded op has been through autograd and autocast already. Views still share their versions.
as_recorded = functools.partial(
    _C._ExcludeDispatchKeyGuard,
    functools.reduce(
        _C.DispatchKeySet.__or__,
        map(
            _C.DispatchKeySet,
            (_Key.AutogradFunctionality, _Key.AutogradOther, _Key.AutocastCPU, _Key.AutocastCUDA),
        ),
    ),
)
without_script_fusion = functools.partial(torch.jit._fuser.optimized_execution, False)
# A mode runs its ops without this, on which some kernels rely.
with_conjugation = functools.partial(_C._SetExcludeDispatchKeyGuard, _Key.Conjugate, False)
are_modes_bypassed = functools.partial(_C._dispatch_tls_is_dispatch_key_excluded, _Key.Python)


class Mode:
    """What `push_mode` takes. A TorchDispatchMode would import Dynamo."""

    supports_higher_order_operators = True

    @classmethod
    def is_infra_mode(cls) -> bool:
        return False

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return False


@contextlib.contextmanager
def with_modes() -> Iterator[None]:
    """PyTorch 2.11 bypasses the snapshot too, without which a mode cannot be entered."""
    exclude = _C._SetExcludeDispatchKeyGuard
    with exclude(_Key.Python, False), exclude(_Key.PythonTLSSnapshot, False):
        yield


# While one of these is true, something else is watching or transforming each op.
INTERPOSERS: tuple[Callable[[], Any], ...] = (
    mode_count,
    _C._are_functorch_transforms_active,
    _C._is_tracing,
    torch.is_anomaly_enabled,
)
dual_level = functools.partial(getattr, forward_ad, "_current_level")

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


def unchanged_since_now() -> Callable[[], bool]:
    """A test of grad mode, autocast, the default dtype, determinism and the thread count."""
    check: Callable[[], bool] = _C._dynamo.guards.GlobalStateGuard().check
    return check


def function_modes() -> list[torch.device | None]:
    """The device of each mode that only sets the default one, and None for any other mode."""
    modes = map(_C._get_function_stack_at, range(function_mode_count()))
    return [mode.device if type(mode) is DeviceContext else None for mode in modes]


def hide_from_dynamo(code: CodeType) -> None:
    """And all that it calls. Unlike torch.compiler.disable, this imports nothing."""
    frames = _C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(code, frames._FrameExecStrategy(skip, skip))


def is_dynamos(code: CodeType) -> bool:
    """Once it is in use, it keeps books on every module that is made."""
    return "/torch/_dynamo/" in code.co_filename


def enters_dynamo(code: CodeType) -> bool:
    return is_dynamos(code) and code.co_name == "compile_wrapper"


def graph_breaks() -> collections.Counter[str]:
    """By reason, in this process. No back end hears of those that make Dynamo skip a frame."""
    utils = sys.modules.get("torch._dynamo.utils")
    kinds = ("graph_break", "unimplemented") if utils else ()
    counters: Any = getattr(utils, "counters", {})
    return sum((counters.get(kind, collections.Counter()) for kind in kinds), collections.Counter())


def behind_dynamo(function: Any) -> Any:
    """What torch.compile was given, if it made `function`. Otherwise None."""
    if isinstance(function, torch.nn.Module):
        return vars(function)["_modules"].get("_orig_mod")
    return getattr(function, "_torchdynamo_orig_callable", None)


DYNAMOS_NOTES = frozenset(("_dynamo_static_input_type",))


def is_marked_dynamic(tensor: torch.Tensor) -> bool:
    marks = ("_dynamo_dynamic_indices", "_dynamo_weak_dynamic_indices", "_dynamo_unbacked_indices")
    return any(vars(tensor).get(mark) for mark in marks)


@contextlib.contextmanager
def as_dynamic(tensors: Iterable[tuple[torch.Tensor, Sequence[int | None]]]) -> Iterator[None]:
    """Has Dynamo try a symbol for each size that is None, by the mark that it does not guard."""
    marked = []
    for tensor, sizes in tensors:
        if None in sizes and not any(name.startswith("_dynamo_") for name in vars(tensor)):
            vars(tensor)[_unguarded_mark()] = {k for k, size in enumerate(sizes) if size is None}
            marked.append(tensor)
    try:
        yield
    finally:
        for tensor in marked:
            vars(tensor).pop(_unguarded_mark(), None)


def _unguarded_mark() -> str:
    from torch._functorch._aot_autograd import runtime_wrappers

    is_new = hasattr(runtime_wrappers, "mark_dynamo_propagated_dynamic_indices")
    return "_dynamo_propagated_dynamic_indices" if is_new else "_dynamo_weak_dynamic_indices"


def version_of(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def base_of(tensor: torch.Tensor) -> torch.Tensor | None:
    return tensor._base


def hooks_of(tensor: torch.Tensor) -> list[dict[Any, Any]]:
    both: Any = (tensor._backward_hooks, tensor._post_accumulate_grad_hooks)
    return [hooks for hooks in both if hooks]


@contextlib.contextmanager
def without_hooks(tensors: Sequence[torch.Tensor]) -> Iterator[None]:
    saved = [(hooks, dict(hooks)) for tensor in tensors for hooks in hooks_of(tensor)]
    try:
        for hooks, _ in saved:
            hooks.clear()
        yield
    finally:
        for hooks, items in saved:
            hooks.update(items)


def spare_hooks_none(tensor: torch.Tensor) -> None:
    """For the rest of this backward pass. Autograd would call them though no gradient arrives."""
    hooks: Any = tensor._backward_hooks
    if not hooks:
        return
    originals = dict(hooks)
    for key, hook in originals.items():
        hooks[key] = lambda gradient, hook=hook: None if gradient is None else hook(gradient)
    wrapped = dict(hooks)
    after_backward(
        lambda: hooks.update({k: v for k, v in originals.items() if hooks.get(k) is wrapped[k]})
    )


def sequence_number(node: Node) -> int:
    return node._sequence_nr()


def is_written_in_python(node: Node | None) -> bool:
    return isinstance(node, _C._FunctionBase)


def will_execute(node: Node | None) -> bool:
    try:
        return node is not None and _C._will_engine_execute_node(node)
    except RuntimeError:  # a leaf whose gradient torch.autograd.grad returns
        return True


def after_backward(callback: Callable[[], None]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def direct_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`apply` without its Python wrapper, which inspects every argument for torch.func."""
    apply: Callable[..., Any] = super(torch.autograd.Function, function).apply  # type: ignore[misc]
    return apply


class Parameter(NamedTuple):
    name: str
    type: str
    is_written: bool
    is_out: bool


def parameters_of(op: OpOverload) -> list[Parameter]:
    return [
        Parameter(
            own.name,
            str(own.real_type),
            bool(own.alias_info and own.alias_info.is_write),
            own.is_out,
        )
        for own in op._schema.arguments
    ]


def aliasing_results(op: OpOverload) -> list[bool]:
    return [result.alias_info is not None for result in op._schema.returns]


def decomposition(op: OpOverload) -> Callable[..., Any] | None:
    """What autograd would have broken the op into, had inference mode not skipped it."""
    has = functools.partial(_C._dispatch_has_kernel_for_dispatch_key, op.name())
    if not _C._dispatch_has_kernel(op.name()) or not has(_Key.CompositeImplicitAutograd):
        return None
    if has(_Key.CPU) or has(_Key.CUDA):
        return None
    return functools.partial(op._op_dk, _Key.CompositeImplicitAutograd)
