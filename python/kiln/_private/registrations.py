"""The kernels that Python code has registered with PyTorch's dispatcher."""

import gc
import weakref
from collections.abc import Callable
from types import CodeType, FrameType, FunctionType
from typing import NamedTuple

import torch
from torch._ops import OpOverload, OpOverloadPacket


class Kernel(NamedTuple):
    # Several, if they differ only in their closures.
    functions: list[FunctionType]
    # Its answer changes if another kernel takes this one's place.
    registration: Callable[[], str]


def calling_ops(frame: FrameType) -> tuple[str, ...]:
    """Names the overloads that may have called the frame's function, with no other arguments."""
    code, caller = frame.f_code, frame.f_back
    if caller is None or caller.f_code.co_filename != torch._ops.__file__:
        return ()
    op = caller.f_locals.get("self")
    if isinstance(op, OpOverloadPacket):
        overloads = [getattr(op, name) for name in op.overloads()]
    else:
        overloads = [op] if isinstance(op, OpOverload) else []
    count = code.co_argcount + code.co_kwonlyargcount
    return tuple(x.name() for x in overloads if len(x._schema.arguments) == count)


def find_kernel(code: CodeType, names: tuple[str, ...]) -> Kernel | None:
    """It looks through the whole heap, since the dispatcher does not give its kernels back."""
    holders = gc.get_referrers(code, torch.library.Library)
    prefixes = tuple(name.replace("::", "/") + "/" for name in names)
    # A library unregisters its kernels when it dies, so it must not be kept alive.
    libraries = [
        weakref.ref(x)
        for x in holders
        if isinstance(x, torch.library.Library)
        and getattr(x, "m", None) is not None
        and any(key.startswith(prefixes) for key in x._op_impls)
    ]

    def registration() -> str:
        is_alive = all(getattr(library(), "m", None) is not None for library in libraries)
        return "".join(map(torch._C._dispatch_dump, names)) if is_alive else ""

    functions = [x for x in holders if isinstance(x, FunctionType) and x.__code__ is code]
    return Kernel(functions, registration) if functions and libraries else None
