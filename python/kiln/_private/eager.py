"""The dispatcher and Dynamo's hooks, as recording an eager call needs them."""

import collections
import contextlib
import functools
import operator
import sys
from collections.abc import Callable, Iterator
from types import CodeType
from typing import Any, NamedTuple

import torch

from kiln._private.core import OpOverload

_C: Any = torch._C
_Key = _C.DispatchKey

push_mode = _C._push_on_torch_dispatch_stack
pop_mode = functools.partial(_C._pop_torch_dispatch_stack, None)
mode_count: Callable[[], int] = _C._len_torch_dispatch_stack
# DTensor works out its results' sizes under such a mode, in which ops compute nothing.
fake_mode = functools.partial(_C._get_dispatch_mode, _C._TorchDispatchModeKey.FAKE)
has_storage: Callable[[torch.Tensor], bool] = _C._has_storage
push_function_mode = _C._push_on_torch_function_stack
pop_function_mode = _C._pop_torch_function_stack
increment_versions = _C._increment_version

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
# A mode runs its ops without this, on which some kernels rely.
with_conjugation = functools.partial(_C._SetExcludeDispatchKeyGuard, _Key.Conjugate, False)
are_modes_bypassed = functools.partial(_C._dispatch_tls_is_dispatch_key_excluded, _Key.Python)


def entering(mode: "Mode") -> tuple[Callable[[], object], Callable[[], object]]:
    """For _native.call_within."""
    return functools.partial(push_mode, mode), pop_mode


class Mode:
    """What `push_mode` takes. A TorchDispatchMode would import Dynamo."""

    supports_higher_order_operators = True

    @classmethod
    def is_infra_mode(cls) -> bool:
        return False

    def ignore_compile_internals(self) -> bool:
        """Unless it is true, Dynamo compiles nothing, which `fullgraph=True` makes an error."""
        return True


@contextlib.contextmanager
def with_modes() -> Iterator[None]:
    """PyTorch 2.11 bypasses the snapshot too, without which a mode cannot be entered."""
    exclude = _C._SetExcludeDispatchKeyGuard
    with exclude(_Key.Python, False), exclude(_Key.PythonTLSSnapshot, False):
        yield


def hide_from_dynamo(code: CodeType) -> None:
    """And all that it calls. Unlike torch.compiler.disable, this imports nothing."""
    frames = _C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(code, frames._FrameExecStrategy(skip, skip))


def is_dynamos(code: CodeType) -> bool:
    """Once it is in use, it keeps books on every module that is made. So do its wrappers."""
    return "/torch/_dynamo/" in code.co_filename or code.co_filename == torch._compile.__file__


def links_to_wrapped(code: CodeType) -> list[Any]:
    """What leads from a wrapper of Dynamo's to its function: an attribute, or its closure."""
    is_unmarked = code.co_qualname.startswith("wrap_dunder_call_ctx_manager.")
    return [code] if is_unmarked else ["__wrapped__"]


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


DYNAMOS_NOTES = frozenset(
    (
        *(f"_dynamo_{kind}_indices" for kind in ("dynamic", "weak_dynamic", "unbacked", "static")),
        *("_dynamo_static_input_type", "_dynamo_dynamic_range", "_dynamo_hint_overrides"),
        *("_has_dynamo_dim_marking", "_specialize_on"),
    )
)


def has_own_dispatch(cls: Any) -> bool:
    return cls.__torch_dispatch__ is not _C._disabled_torch_dispatch_impl


def dispatches_itself(tensor: torch.Tensor) -> bool:
    """Whether it is of a subclass that turns each op into others, on the tensors that it holds."""
    return bool(_C._dispatch_keys(tensor).has(_Key.Python))


def requires_grad(tensor: torch.Tensor) -> bool:
    """It runs none of a subclass's code."""
    with _C.DisableTorchFunctionSubclass():
        return tensor.requires_grad


def as_plain(tensor: torch.Tensor) -> torch.Tensor:
    """Of a subclass that has memory of its own."""
    return torch.Tensor._make_subclass(torch.Tensor, tensor)


def wrapper_like(tensor: torch.Tensor) -> Callable[[], torch.Tensor]:
    """Makes another object of a subclass that dispatches itself, with no attributes yet."""
    return functools.partial(
        torch.Tensor._make_wrapper_subclass,
        type(tensor),
        tensor.shape,
        tensor.stride(),
        tensor.storage_offset(),
        dtype=tensor.dtype,
        device=tensor.device,
    )


def version_of(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def versions_of(tensors: list[torch.Tensor]) -> list[int]:
    try:
        return [tensor._version for tensor in tensors]
    except RuntimeError:  # An inference tensor has none.
        return list(map(version_of, tensors))


base_of: Callable[[torch.Tensor], torch.Tensor | None] = operator.attrgetter("_base")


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


def returns_list(op: OpOverload) -> bool:
    return any(isinstance(result.type, torch.ListType) for result in op._schema.returns)


def decomposition(op: OpOverload) -> Callable[..., Any] | None:
    """What autograd would have broken the op into, had inference mode not skipped it."""
    has = functools.partial(_C._dispatch_has_kernel_for_dispatch_key, op.name())
    if not _C._dispatch_has_kernel(op.name()) or not has(_Key.CompositeImplicitAutograd):
        return None
    if has(_Key.CPU) or has(_Key.CUDA):
        return None
    if op.namespace == "aten":
        return functools.partial(op._op_dk, _Key.CompositeImplicitAutograd)
    # The guards must see a kernel in Python, and `decompose` shows them which op it belongs to.
    # That would prefer a kernel that only tracing uses.
    return None if _Key.CompositeImplicitAutograd in op.py_kernels else op.decompose


# A module's call goes to this attribute, unless it is None.
MODULE_CALL_OVERRIDE = "_compiled_call_impl"
