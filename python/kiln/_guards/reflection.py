"""Reads by names that are computed, and reads of identities."""

import abc
import importlib
import re
import sys
import types
from collections.abc import Sequence
from typing import Any

from kiln._base import places
from kiln._base.errors import Refusal
from kiln._guards import natives
from kiln._guards.bytecode import Kind
from kiln._guards.changes import ABSENT
from kiln._guards.expressions import UNKNOWN, calls_of, evaluate
from kiln._guards.state import State
from kiln._guards.uses import Import
from kiln._private.natives import NATIVE_MODULE, TRANSFORMS_MODULE

_IMPORT_MODULE = importlib.import_module.__code__
# These open only an object that they have just made.
_EDIT_WHAT_THEY_MAKE = ("copy", TRANSFORMS_MODULE)
_FIELD = re.compile(r"\{[^{}:!]*")


def _refuse_in_users_code(frame: types.FrameType, reason: str) -> None:
    """The standard library and PyTorch do this to objects that they have just made, or to read
    annotations and signatures."""
    if places.is_the_users(frame.f_code.co_filename):
        raise Refusal(reason)


def _open_object(state: State, owner: Any, frame: types.FrameType) -> None:
    if owner is NATIVE_MODULE and places.is_pytorchs(frame.f_code.co_filename):
        return  # It picks a function and calls it, and that call is seen.
    if owner is type:
        state.read_everything(type)
    elif owner is not UNKNOWN:
        state.read_whole(owner)
    elif frame.f_globals.get("__name__") not in _EDIT_WHAT_THEY_MAKE:
        state.read_everything()


def open_functions(state: State, frame: types.FrameType) -> None:
    """For code that reads closures or defaults. A library's is given the function itself."""
    is_users = places.is_the_users(frame.f_code.co_filename)
    within_reach = list(state.survey.objects if is_users else frame.f_locals.values())
    state.read_names([x.__code__ for x in within_reach if type(x) is types.FunctionType])


def _read_name(state: State, name: str, is_passed: bool) -> None:
    state.read_names([name])
    if is_passed:
        state.reads.passed.add(name)


def read_dotted(state: State, paths: Sequence[Any]) -> None:
    for path in paths:
        if not isinstance(path, str):
            state.read_everything()
            return
        for name in path.split("."):
            _read_name(state, name, True)


def look_up_module(state: State, name: Any, frame: types.FrameType) -> None:
    if isinstance(name, str):
        state.watch_entry(sys.modules, name, places.is_the_users(frame.f_code.co_filename))
    else:
        _refuse_in_users_code(frame, "it reads sys.modules by a name that Kiln cannot foresee")


def note_import(state: State, frame: types.FrameType) -> bool:
    """Says whether the frame is one of importlib.import_module."""
    if frame.f_code is not _IMPORT_MODULE:
        return False
    given = frame.f_locals["name"]
    name = given.lstrip(".")
    module = state.watch_import(
        Import(name, len(given) - len(name), True), frame.f_locals["package"]
    )
    if module is not ABSENT:
        state.watch(module)
    return True


def read_attribute(
    state: State, owner: Any, name: Any, frame: types.FrameType, is_read: bool = True
) -> None:
    """Either may be UNKNOWN. Without `is_read`, the code only asks whether it is there."""
    if not isinstance(name, str) or name == "__dict__":
        _open_object(state, owner, frame)
        return
    _read_name(state, name, is_read)
    if type(owner) is types.ModuleType:
        state.watch_entry(vars(owner), name, is_read)
        state.watch_entry(vars(owner), "__getattr__", True)


def note_call(state: State, function: Any, frame: types.FrameType) -> bool:
    """Of a function that reflects. Says whether each later call from there does just the same."""
    name, code = natives.name_of(function), frame.f_code
    if name.startswith("str."):
        fields = _FIELD.findall(function.__self__)
        read_dotted(state, re.findall(r"\.(\w+)", "".join(fields)))
        return False
    if name.startswith("_abc."):
        # The standard library's classes get new members whenever something is imported.
        home = sys.modules.get(getattr(frame.f_locals.get("cls"), "__module__", ""))
        if places.is_the_users(getattr(home, "__file__", None) or "<user>"):
            state.ask_again(abc.get_cache_token)
        return False
    if natives.is_method(function):
        state.read_whole(function.__self__)
        return False
    if name == "sys._getframe":
        _refuse_in_users_code(frame, "it calls sys._getframe")
        return True
    operands = calls_of(code, name).get(frame.f_lasti, (None,))
    if name in ("id", "hash"):
        # Libraries use these as keys of the objects that they have at hand.
        if not places.is_the_users(code.co_filename) or code.co_name == "__hash__":
            return True
        if (value := evaluate(operands[0], frame)) is not UNKNOWN:
            state.hold_fact(id, value)
        else:
            state.hold_for_tensors(id)
        return False
    if not operands:  # It reads the frame's own variables.
        return True
    key = operands[1] if len(operands) > 1 else None
    owner, attribute = evaluate(operands[0], frame), evaluate(key, frame)
    read_attribute(state, owner, attribute, frame, function is not hasattr)
    is_constant = key is not None and key.kind is Kind.CONSTANT and key.root != "__dict__"
    return is_constant
