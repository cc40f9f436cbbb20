"""What each native function does to a call that uses it. One that Kiln does not know forbids a
replay."""

import enum
import functools
import types
from typing import Any

from kiln._guards import rules
from kiln._private import distributed
from kiln._private import natives as pytorch
from kiln._private.natives import words


class Effect(enum.Enum):
    # Its work shows in the trace, or in the state that the guards see.
    NONE = enum.auto()
    # It reads something native and takes no arguments, so a replay can ask it again.
    ANSWERS = enum.auto()
    # It reaches attributes or identities that no code names.
    REFLECTS = enum.auto()
    TOUCHES_SETTINGS = enum.auto()
    READS_VALUES = enum.auto()
    WARNS = enum.auto()
    UNKNOWN = enum.auto()


# All that their functions and classes do is compute, from their arguments.
_PURE_PACKAGES = words(
    """
    _abc _bisect _collections _contextvars _decimal _functools _hashlib _heapq _json _operator _sre
    _string _struct _typing _weakref array cmath collections decimal functools itertools math numpy
    operator re types typing unicodedata weakref
    """
)
_NOT_PURE_AFTER_ALL = words(
    """
    _abc_register cache_clear cache_info dump fromfile getcontext getweakrefs localcontext run
    setcontext tofile
    """
)
_PURE = words(
    """
    __build_class__ abs all any ascii bin callable chr divmod format isinstance issubclass iter len
    locals max min next oct hex ord pow repr round sorted sum _thread.allocate_lock posix.fspath
    sys.exc_info sys.exception sys.intern sys._getframemodulename _warnings._filters_mutated
    """
)
_ANSWERS = words(
    """
    _thread.get_ident _thread.get_native_id posix.cpu_count posix.getcwd posix.getpid posix.getppid
    sys.getprofile sys.getrecursionlimit sys.gettrace sys.is_finalizing
    """
)
_REFLECT = words(
    """
    delattr dir getattr hasattr hash id setattr vars sys._getframe _abc._abc_instancecheck
    _abc._abc_subclasscheck str.format str.format_map
    """
)
_METHODS_THAT_REFLECT = frozenset(("__dir__", "__getstate__", "__reduce__", "__reduce_ex__"))
_NOT_SHOWN_BY_A_CLASS = frozenset(("__subclasses__",))


def _class_of(function: Any) -> type | None:
    """The native class that defines it, if it is a method."""
    if owner := getattr(function, "__objclass__", None):
        return owner  # type: ignore[no-any-return]
    bound = getattr(function, "__self__", None)
    if bound is None and getattr(pytorch.TensorBase, function.__name__, None) is function:
        return pytorch.TensorBase  # type: ignore[no-any-return]
    if bound is None or isinstance(bound, types.ModuleType) or function.__module__:
        return None
    orders = [type(bound).__mro__]
    if isinstance(bound, type):
        orders.insert(0, bound.__mro__)
    for order in orders:
        for cls in order:
            if not rules.is_written_in_python(cls) and function.__name__ in vars(cls):
                return cls
    return type(bound)


def _home(function: Any, cls: type | None) -> str:
    if cls is not None:
        return cls.__module__
    bound = function.__self__
    return bound.__name__ if isinstance(bound, types.ModuleType) else function.__module__ or ""


def is_method(function: Any) -> bool:
    return _class_of(function) is not None


def name_of(function: Any) -> str:
    cls = _class_of(function)
    home = _home(function, cls)
    if cls is not None and (home == "builtins" or cls is pytorch.TensorBase):
        home = cls.__name__.removesuffix("Base")
    return f"{home}.{function.__name__}".removeprefix("builtins.").removeprefix(".")


def _is_pure_package(home: str) -> bool:
    return home.partition(".")[0] in _PURE_PACKAGES and not home.startswith("numpy.random")


def is_known_class(cls: type) -> bool:
    """Whether making one of its objects, and all that happens to that unseen, has no effect."""
    base = rules.native_base(cls)
    home = str(base.__module__)
    if home.partition(".")[0] == "torch":
        return not pytorch.hides_ops(base)
    # An extension's classes are in builtins too, unless they say otherwise.
    is_builtin = home == "builtins" and not base.__flags__ & rules.IS_HEAP_TYPE
    return is_builtin or _is_pure_package(home) or rules.rule_for(base) is not rules.OPAQUE


@functools.cache
def _effect_in_pytorch(home: str, cls: type | None, name: str) -> Effect:
    if name in pytorch.VALUE_READERS or name in pytorch.IGNORE_OUT or name == "tolist":
        return Effect.READS_VALUES
    if pytorch.only_calls_ops(home, cls, name) or pytorch.follows_from_guards(name):
        return Effect.NONE
    if distributed.has_no_unseen_effect(home, name):
        return Effect.NONE
    if pytorch.touches_settings(name):
        return Effect.TOUCHES_SETTINGS
    return Effect.ANSWERS if cls is None and pytorch.is_getter(name) else Effect.UNKNOWN


def effect_of(function: Any) -> Effect:
    cls, name, full_name = _class_of(function), function.__name__, name_of(function)
    home = _home(function, cls)
    if home.partition(".")[0] == "torch":
        return _effect_in_pytorch(home, cls, name)
    if full_name in _REFLECT or (cls is not None and name in _METHODS_THAT_REFLECT):
        return Effect.REFLECTS
    if full_name in _ANSWERS:
        return Effect.ANSWERS
    if full_name in ("_warnings.warn", "_warnings.warn_explicit"):
        return Effect.WARNS
    if cls is not None and home == "builtins":
        is_pure = is_known_class(cls) and name not in _NOT_SHOWN_BY_A_CLASS
    else:
        is_pure = full_name in _PURE or (_is_pure_package(home) and name not in _NOT_PURE_AFTER_ALL)
    return Effect.NONE if is_pure else Effect.UNKNOWN
