"""Tensors that show symbolic sizes for a while, and the plain twins that ops really run on.

A shell is an exact torch.Tensor, so identity, views and autograd's graph are eager's own.
"""

import functools
import weakref
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch

from kiln import _native
from kiln._private import symbolic
from kiln._symbolic import numbers


class _Shell(NamedTuple):
    # The recorder reads the first two.
    twin: torch.Tensor
    geometry: _native.Geometry
    sized: torch.Tensor
    reference: "weakref.ref[torch.Tensor]"


def _value_of(value: Any, table: dict[int, _Shell], shells: dict[int, torch.Tensor]) -> Any:
    cls = type(value)
    if cls is list or cls is tuple:
        return [_value_of(item, table, shells) for item in value]
    if cls in numbers.TYPES:
        return value.node.hint
    if (shell := table.get(id(value))) is None:
        return value
    shells[id(shell.twin)] = value
    return shell.twin


def parts_of(geometry: _native.Geometry) -> tuple[list[Any], list[Any], Any]:
    """Its sizes, strides and offset, as stand-ins where they vary."""
    sizes, strides, offset = geometry.parts()
    return (
        [size if type(size) is int else numbers.Int(size) for size in sizes],
        [stride if type(stride) is int else numbers.Int(stride) for stride in strides],
        offset if type(offset) is int else numbers.Int(offset),
    )


class Shells:
    """`table` is by id, and is shared with the recorder."""

    def __init__(self, table: dict[int, _Shell]) -> None:
        self._table = table

    def __contains__(self, tensor: Any) -> bool:
        return id(tensor) in self._table

    def run(self, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        """On plain tensors and numbers. An op that returns an operand returns its shell."""
        table, shells = self._table, dict[int, torch.Tensor]()
        results = function(
            *_value_of(args, table, shells),
            **{name: _value_of(value, table, shells) for name, value in kwargs.items()},
        )
        if shells and type(results) in (tuple, list):
            return type(results)(shells.get(id(result), result) for result in results)
        return shells.get(id(results), results)

    def add(
        self, tensor: torch.Tensor, geometry: _native.Geometry, twin: torch.Tensor | None = None
    ) -> None:
        """It still shows what it did."""
        key = id(tensor)
        with symbolic.unseen_by_modes():
            if twin is None:
                twin = self._table[key].twin if key in self._table else tensor.data
            sized = symbolic.with_geometry(twin, *parts_of(geometry))
        forget = functools.partial(self._table.pop, key)
        self._table[key] = _Shell(twin, geometry, sized, weakref.ref(tensor, forget))

    def geometry_of(self, tensor: torch.Tensor) -> tuple[Any, Any, Any]:
        if (shell := self._table.get(id(tensor))) is None:
            return tensor.shape, tensor.stride(), tensor.storage_offset()
        return parts_of(shell.geometry)

    def pin(self, tensor: torch.Tensor) -> None:
        if id(tensor) in self._table:
            sizes, strides, offset = self.geometry_of(tensor)
            for number in (*sizes, *strides, offset):
                numbers.pinned(number)

    def known_geometry(self, tensor: torch.Tensor) -> _native.Geometry | None:
        shell = self._table.get(id(tensor))
        return shell and shell.geometry

    def plain_copy(self, tensor: torch.Tensor) -> torch.Tensor:
        if (shell := self._table.get(id(tensor))) is None:
            return tensor
        with symbolic.unseen_by_modes():
            return shell.twin.clone()

    def alive(self) -> list[torch.Tensor]:
        found = (shell.reference() for shell in list(self._table.values()))
        return [tensor for tensor in found if tensor is not None]

    def show_symbols(self, tensors: Iterable[torch.Tensor]) -> None:
        with symbolic.unseen_by_modes():
            for tensor in tensors:
                if shell := self._table.get(id(tensor)):
                    symbolic.set_data(tensor, shell.sized)

    def show_values(self, tensors: Iterable[torch.Tensor]) -> None:
        with symbolic.unseen_by_modes():
            for tensor in tensors:
                if shell := self._table.get(id(tensor)):
                    symbolic.set_data(tensor, shell.twin)
