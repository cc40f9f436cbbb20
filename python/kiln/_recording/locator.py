"""Finds the user's line and module for each op of a recording."""

import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
from torch.fx import GraphModule

from kiln._base import places
from kiln._base.places import Place
from kiln._private import autograd

_MODULE_CALL = torch.nn.Module.__call__.__code__
_BACKWARD_CALLS = (id(torch.autograd.backward.__code__), id(torch.autograd.grad.__code__))


def running_modules() -> list[torch.nn.Module]:
    """The innermost first."""
    return [frame.f_locals["self"] for frame in places.frames() if frame.f_code is _MODULE_CALL]


class Locator:
    """Places are known by their position in `places`."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.places: dict[Place, int] = {}
        owner = getattr(function, "__self__", None)
        self._graph = owner if isinstance(owner, GraphModule) else None
        self._graph_lines: list[torch.fx.Node | None] = []
        self._paths: dict[int, str] = {}  # by id of a module
        self._made_at: dict[int, Place] = {}  # by an autograd node's sequence number
        self._caller = Place()
        self._outermost = 0  # the id of the frame that calls the function

    def start(self, frame: FrameType) -> None:
        if self._graph is None:
            self._caller = self._search(frame)
        self._outermost = id(frame)

    def stop(self) -> None:
        self._outermost = 0

    def here(self) -> int:
        place = self._search(sys._getframe(1))
        node = autograd.current_node()
        if node is not None and not place.file:
            place = self._made_at.get(autograd.sequence_number(node), place)
            place = place._replace(is_backward=True)
        elif node is None:
            if not (place.file and place.module):
                file, line = (place if place.file else self._caller)[:2]
                place = Place(file, line, place.module or self._caller.module)
            # Autograd has made the op's node already, if it needs one.
            self._made_at.setdefault(autograd.next_sequence_number() - 1, place)
        return self.places.setdefault(place, len(self.places))

    def _search(self, frame: FrameType | None) -> Place:
        file, line, module = "", 0, ""
        while frame is not None and not (file and module):
            code = frame.f_code
            if code is _MODULE_CALL and not module:
                module = self._path_of(frame.f_locals["self"])
            elif id(frame) == self._outermost or id(code) in _BACKWARD_CALLS:
                break
            elif not file and places.is_the_users(code.co_filename):
                if self._graph is not None and code is self._graph.forward.__code__:
                    return self._in_graph(self._graph, frame.f_lineno)
                file, line = code.co_filename, frame.f_lineno or 0
            frame = frame.f_back
        return Place(file, line, module)

    def _path_of(self, module: torch.nn.Module) -> str:
        if id(module) not in self._paths:
            for root in reversed(running_modules()):
                if id(root) not in self._paths:
                    for path, part in torch.nn.Module.named_modules(
                        root, prefix=type(root).__name__
                    ):
                        self._paths.setdefault(id(part), path)
        return self._paths[id(module)]

    def _in_graph(self, graph: GraphModule, line: int) -> Place:
        """Each line of its code starts with the name of a node."""
        if not self._graph_lines:
            nodes = {node.name: node for node in graph.graph.nodes}
            firsts = (text.lstrip().partition(" ")[0] for text in graph.code.split("\n"))
            self._graph_lines = [nodes.get(name.rstrip(":")) for name in firsts]
        node = self._graph_lines[line - 1]
        return places.of_node(node) if node else Place()
