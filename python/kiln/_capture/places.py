"""Says where in the user's code something happens."""

import os
import sys
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import Any

import torch

KILN = os.path.dirname(os.path.dirname(__file__)) + os.sep
_TORCH = os.path.dirname(torch.__file__) + os.sep
_STANDARD = os.path.dirname(os.__file__) + os.sep
_CHECKPOINTING = os.path.join(_TORCH, "utils", "checkpoint.py")


def _frames() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        yield frame
        frame = frame.f_back


def _is_the_users(file: str) -> bool:
    is_standard = file.startswith(_STANDARD) and "site-packages" not in file
    return not (is_standard or file.startswith((KILN, _TORCH, "<frozen")))


def is_pytorchs(code: CodeType) -> bool:
    return code.co_filename.startswith(_TORCH)


def current_line() -> str:
    frame = next((f for f in _frames() if _is_the_users(f.f_code.co_filename)), None)
    return f"{frame.f_code.co_filename}:{frame.f_lineno}" if frame else "an unknown line"


def line_of(function: Any) -> str:
    """Where it is defined, or else where it is being called."""
    code = getattr(function, "__code__", None)
    if code is None or not _is_the_users(code.co_filename):
        return current_line()
    return f"{code.co_filename}:{code.co_firstlineno}"


def is_in_checkpointing() -> bool:
    return any(frame.f_code.co_filename == _CHECKPOINTING for frame in _frames())


def is_in_logging() -> bool:
    return any(frame.f_globals.get("__name__") == "logging" for frame in _frames())


def spell(path: list[tuple[Any, bool]]) -> str:
    """A path that the guards give, as an expression that the user would know."""
    text = ""
    for key, is_attribute in path:
        if key in ("_modules", "_parameters", "_buffers", "__closure__", "__globals__"):
            continue
        text += f".{key}" if is_attribute or isinstance(key, str) else f"[{key!r}]"
    return text.lstrip(".") or "its closure"
