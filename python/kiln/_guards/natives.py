"""Which native callables a recorded call may use: those whose work shows in the trace, or in the
state that the guards see."""

import operator
import types
from typing import Any

import torch

from kiln._guards import rules

_HARMLESS_MODULES = frozenset(
    [
        "_abc",
        "_bisect",
        "_collections",
        "_collections_abc",
        "_contextvars",
        "_decimal",
        "_functools",
        "_hashlib",
        "_heapq",
        "_json",
        "_operator",
        "_sre",
        "_string",
        "_struct",
        "_typing",
        "_warnings",
        "_weakref",
        "array",
        "builtins",
        "cmath",
        "collections",
        "decimal",
        "functools",
        "itertools",
        "math",
        "numpy",
        "re",
        "torch",
        "types",
        "typing",
        "unicodedata",
        "weakref",
    ]
)
_HARMLESS = frozenset(
    [
        "_thread.acquire",
        "_thread.release",
        "_thread.__enter__",
        "_thread.__exit__",
        "_thread.get_ident",
        "_thread.allocate_lock",
        "_thread._is_owned",
        "sys._getframe",
        "sys._getframemodulename",
        "sys.exc_info",
        "sys.intern",
        "sys.setprofile",
        "sys.getprofile",
        "sys.gettrace",
        "sys.getrecursionlimit",
        "posix.getpid",
        "posix.fspath",
    ]
)
_EXCEPTIONS = {
    "builtins": frozenset(["breakpoint", "eval", "exec", "globals", "input", "open", "print"]),
    "numpy": frozenset(["fromfile", "tofile", "dump"]),
    "torch": frozenset(
        [
            "_cuda_memoryStats",
            "_cuda_setStream",
            "_pop_torch_dispatch_stack",
            "_push_on_torch_dispatch_stack",
            "_register_hook_dict",
            "_to_dlpack",
            "_to_dlpack_versioned",
            "apply_",
            "const_data_ptr",
            "data_ptr",
            "elapsed_time",
            "get_offset",
            "graphsafe_set_state",
            "initial_seed",
            "manual_seed",
            "map2_",
            "map_",
            "numpy",
            "query",
            "record",
            "register_hook",
            "register_prehook",
            "replay",
            "retain_grad",
            "seed",
            "set_offset",
            "set_state",
            "untyped_storage",
        ]
    ),
}
_CLOSED_PACKAGES = ("numpy.random", "torch._C._distributed")


def _home(function: Any) -> str:
    owner = getattr(function, "__self__", None)
    if isinstance(owner, types.ModuleType):
        return owner.__name__
    if function.__module__ or owner is None:
        return function.__module__ or "builtins"
    return rules.native_base(owner if isinstance(owner, type) else type(owner)).__module__


def name_of(function: Any) -> str:
    is_method = isinstance(getattr(function, "__self__", None), torch.Tensor)
    home = "Tensor" if is_method else _home(function)
    return f"{home}.{function.__name__}".removeprefix("builtins.")


def is_harmless(function: Any) -> bool:
    home, name = _home(function), function.__name__
    package = home.partition(".")[0]
    if home.startswith(_CLOSED_PACKAGES):
        return name in ("rank", "size")
    if package in _HARMLESS_MODULES:
        return name not in _EXCEPTIONS.get(package, ())
    return f"{home}.{name}" in _HARMLESS


def has_hidden_state(cls: type) -> bool:
    """Whether its objects can move on with no call that a profiler would see."""
    base = rules.native_base(cls)
    return hasattr(base, "__next__") or base.__module__.startswith(("numpy.random", "_random"))


def hidden_state(value: Any) -> Any:
    """What shows of that. None for an iterator that shows nothing."""
    if hasattr(value, "bit_generator"):
        return repr(value.bit_generator.state)
    if hasattr(value, "get_state"):
        return [bytes(p) if hasattr(p, "dtype") else p for p in value.get_state(legacy=True)]
    if hasattr(value, "getstate"):
        return value.getstate() if type(value).__name__ != "SystemRandom" else ()
    if hasattr(value, "__length_hint__"):
        return operator.length_hint(value)
    if type(value).__module__ == "itertools" and type(value).__name__ == "count":
        return repr(value)
    # Reading and writing a file are calls that do show.
    return () if hasattr(value, "fileno") or not hasattr(value, "__next__") else None
