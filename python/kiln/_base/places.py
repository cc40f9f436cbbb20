"""Says where in the user's code something happens."""

import dis
import functools
import os
import re
import sys
from collections.abc import Iterable, Iterator
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any, NamedTuple

import torch

KILN = os.path.dirname(os.path.dirname(__file__)) + os.sep
_TORCH = os.path.dirname(torch.__file__) + os.sep
_STANDARD = os.path.dirname(os.__file__) + os.sep
_CHECKPOINTING = os.path.join(_TORCH, "utils", "checkpoint.py")

# The keys that lead to some state, each with whether it names an attribute or a variable.
Path = list[tuple[Any, bool]]


class Place(NamedTuple):
    file: str = ""
    line: int = 0
    module: str = ""
    is_backward: bool = False

    def __str__(self) -> str:
        line = f"{self.file}:{self.line}" if self.file else "an unknown line"
        return (
            "the gradient of " * self.is_backward + line + f" in {self.module}" * bool(self.module)
        )


def frames() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        yield frame
        frame = frame.f_back


@functools.lru_cache(maxsize=4096)
def is_the_users(file: str) -> bool:
    is_standard = file.startswith(_STANDARD) and "site-packages" not in file
    return not (is_standard or file.startswith((KILN, _TORCH, "<frozen")))


def is_installed(file: str) -> bool:
    return "site-packages" in file or "dist-packages" in file


def is_pytorchs(file: str) -> bool:
    return file.startswith(_TORCH)


def is_in_numpy(file: str) -> bool:
    return f"{os.sep}numpy{os.sep}" in file


def is_checkpointing(file: str) -> bool:
    return file == _CHECKPOINTING


def is_of_a_library(value: Any) -> bool:
    """Whether it is a module, a class or a function that has been installed."""
    if issubclass(type(value), type | FunctionType):
        value = sys.modules.get(value.__module__)
    if not issubclass(type(value), ModuleType):
        return False
    file = vars(value).get("__file__")
    if file is None:
        return value.__name__ in sys.builtin_module_names or value.__name__.startswith("torch.")
    return is_installed(file) or not is_the_users(file)


def current_line() -> str:
    frame = next((f for f in frames() if is_the_users(f.f_code.co_filename)), None)
    return f"{frame.f_code.co_filename}:{frame.f_lineno}" if frame else "an unknown line"


def line_of(function: Any) -> str:
    return line_of_code(getattr(function, "__code__", None))


def line_of_code(code: CodeType | None) -> str:
    """Where it is defined, or else where it is being called."""
    if code is None or not is_the_users(code.co_filename):
        return current_line()
    return f"{code.co_filename}:{code.co_firstlineno}"


def line_that_reads(path: Path, codes: Iterable[CodeType]) -> str:
    """The first that names the end of a path that the guards give, or else the present line."""
    for name in (key for key, _ in reversed(path) if isinstance(key, str)):
        for code in codes:
            if name in (*code.co_names, *code.co_freevars, *code.co_consts):
                for step in dis.get_instructions(code):
                    if step.argval == name and step.positions and step.positions.lineno:
                        return f"{code.co_filename}:{step.positions.lineno}"
    return current_line()


def of_node(node: torch.fx.Node) -> Place:
    lines = re.findall(r'File "(.*)", line (\d+)', node.meta.get("stack_trace") or "")
    file, line = next((pair for pair in reversed(lines) if is_the_users(pair[0])), ("", 0))
    modules = node.meta.get("nn_module_stack")
    path = [*modules.values()][-1][0] if modules else ""
    # Dynamo writes L['self']._modules['layers'].
    path = re.sub(r"(?:^[LG]|\._modules)\['([^']*)'\]", r".\1", path).lstrip(".")
    return Place(file, int(line), path)


def is_in_checkpointing() -> bool:
    return any(is_checkpointing(frame.f_code.co_filename) for frame in frames())


def spell(path: Path) -> str:
    """A path that the guards give, as an expression that the user would know."""
    text = ""
    for key, is_attribute in path:
        if key in ("_modules", "_parameters", "_buffers"):
            continue
        shown = repr(key) if isinstance(key, int | float | tuple) else f"a {type(key).__name__}"
        text += f".{key}" if is_attribute or isinstance(key, str) else f"[{shown}]"
    return text.lstrip(".") or "some state that it reads"
