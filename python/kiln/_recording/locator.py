"""Finds the user's line and module for each op of a recording."""

import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
from torch.fx import GraphModule, Node

from kiln._base import places
from kiln._base.places import Place
from kiln._private import autograd

_MODULE_CALL = torch.nn.Module.__call__.__code__
_BACKWARD, _GRAD = torch.autograd.backward.__code__, torch.autograd.grad.__code__
_GENERATED = "<eval_with_key>"


def running_modules() -> list[torch.nn.Module]:
    """The innermost first."""
    return [frame.f_locals["self"] for frame in places.frames() if frame.f_code is _MODULE_CALL]


class Locator:
    """Places are known by their position in `places`."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.places: dict[Place, int] = {}
        owner = getattr(function, "__self__", None)
        self._graph = owner if isinstance(owner, GraphModule) else None
        self._nodes_by_line: dict[GraphModule, list[Node | None]] = {}
        self._paths: dict[int, str] = {}  # by id of a module
        self._made_at: dict[int, tuple[str, int, str]] = {}  # by an autograd node's sequence number
        self._caller = Place()
        self._outermost: FrameType | None = None  # the frame that calls the function
        self._other_files: set[str] = set()  # than the user's

    def start(self, frame: FrameType) -> None:
        if self._graph is None:
            self._caller = Place(*self._search(frame))
        self._outermost = frame

    def stop(self) -> None:
        self._outermost = None

    def here(self) -> int:
        file, line, module, is_backward = self._search(sys._getframe(1))
        node = autograd.current_node()
        if node is None:
            if not (file and module):
                caller, is_backward = self._caller, False
                file, line = (file, line) if file else (caller.file, caller.line)
                module = module or caller.module
            # Autograd has made the op's node already, if it needs one.
            self._made_at.setdefault(autograd.next_sequence_number() - 1, (file, line, module))
        elif not file:
            number, is_backward = autograd.sequence_number(node), True
            file, line, module = self._made_at.get(number, (file, line, module))
        key: Any = file, line, module, is_backward  # It equals its Place, and is cheaper to make.
        if key not in self.places:
            self.places[Place(*key)] = len(self.places)
        return self.places[key]

    def _search(self, frame: FrameType | None) -> tuple[str, int, str, bool]:
        """It avoids calls, since each one raises an event while a call is observed."""
        file, line, module = "", 0, ""
        while frame is not None and not (file and module):
            code = frame.f_code
            if code is _MODULE_CALL and not module:
                module = self._path_of(frame.f_locals["self"])
            elif frame is self._outermost or code is _BACKWARD or code is _GRAD:
                break
            elif not file and code.co_filename not in self._other_files:
                if not places.is_the_users(code.co_filename):
                    self._other_files.add(code.co_filename)
                elif self._graph is not None and code.co_filename.startswith(_GENERATED):
                    node = self._node_at(frame)
                    return places.of_node(node) if node else Place()
                else:
                    file, line = code.co_filename, frame.f_lineno or 0
            frame = frame.f_back
        return file, line, module, False

    def _path_of(self, module: torch.nn.Module) -> str:
        if id(module) not in self._paths:
            for root in reversed(running_modules()):
                if id(root) not in self._paths:
                    for path, part in torch.nn.Module.named_modules(
                        root, prefix=type(root).__name__
                    ):
                        self._paths.setdefault(id(part), path)
        return self._paths[id(module)]

    def running_node(self) -> Node | None:
        """It is None unless the function is a graph, and is running."""
        code = self._graph.forward.__code__ if self._graph else None
        frames = (frame for frame in places.frames() if frame.f_code is code)
        return next(map(self._node_at, frames), None) if code else None

    def _node_at(self, frame: FrameType) -> Node | None:
        """Each line of a graph's code starts with the name of a node."""
        graph = frame.f_locals["self"]
        if graph not in self._nodes_by_line:
            nodes = {node.name: node for node in graph.graph.nodes}
            firsts = (text.lstrip().partition(" ")[0] for text in graph.code.split("\n"))
            self._nodes_by_line[graph] = [nodes.get(name.rstrip(":")) for name in firsts]
        return self._nodes_by_line[graph][frame.f_lineno - 1]
