"""Reads `dynamic_shapes`, in the forms that torch.export takes."""

import inspect
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from kiln._base.errors import KilnError
from kiln._export import nesting
from kiln._export.sizes import UNBOUNDED, Size, Sizes
from kiln._private import exporting


def _wrong(path: str, problem: str) -> KilnError:
    return KilnError(f"dynamic_shapes does not fit the argument {path}: {problem}")


def _shapes_within(value: Any, shape: Any, path: str) -> Iterator[tuple[torch.Tensor, Any]]:
    """Gives the tensors that `shape` speaks of, each with its own part of that."""
    if shape is None:
        return
    if isinstance(value, torch.Tensor):
        yield value, shape
        return
    if (level := nesting.opened(value)) is None:
        raise _wrong(path, "only a tensor's sizes can vary, so pass a number as a tensor")
    keys = level.node.get("keys", range(len(level.items)))
    items, is_object = dict(zip(keys, level.items, strict=True)), level.node["kind"] == "object"
    is_by_key = isinstance(shape, Mapping)
    if is_by_key and is_object and all(isinstance(key, int) for key in shape):
        yield from ((tensor, shape) for tensor in nesting.tensors_in(value))
    elif is_by_key and items.keys() >= shape.keys():
        for key, own in shape.items():
            yield from _shapes_within(items[key], own, f"{path}.{key}")
    elif isinstance(shape, list | tuple) and len(shape) == len(items) and not is_object:
        for (key, item), own in zip(items.items(), shape, strict=True):
            yield from _shapes_within(item, own, f"{path}.{key}")
    else:
        raise _wrong(path, f"it has the parts {list(keys)}, and the declaration is {shape}")


def shapes_by_tensor(
    module: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], shapes: Any
) -> dict[int, Any]:
    """By the id of each tensor that has a declaration."""
    bound = dict(inspect.signature(module.forward).bind(*args, **kwargs).arguments)
    if isinstance(shapes, list | tuple):
        if len(shapes) != len(bound):
            raise KilnError(f"dynamic_shapes has {len(shapes)} entries, for {list(bound)}")
        shapes = dict(zip(bound, shapes, strict=True))
    if not isinstance(shapes, Mapping):
        raise TypeError(f"dynamic_shapes must be a dict or a sequence, not {type(shapes).__name__}")
    found: dict[int, Any] = {}
    for name, shape in shapes.items():
        if name not in kwargs | bound:
            raise _wrong(name, f"the example has only {list(bound)}")
        found |= {id(x): own for x, own in _shapes_within((kwargs | bound)[name], shape, name)}
    return found


class _Reader:
    def __init__(self) -> None:
        self.sizes = Sizes()
        self._symbols: dict[str, str] = {}

    def add_input(self, name: str, tensor: torch.Tensor, shape: Any) -> None:
        rank = tensor.dim()
        by_dim = dict(enumerate(shape)) if isinstance(shape, list | tuple) else shape or {}
        is_whole = not isinstance(shape, list | tuple) or len(shape) == rank
        if not (
            isinstance(by_dim, Mapping) and is_whole and set(by_dim) <= set(range(-rank, rank))
        ):
            raise _wrong(name, f"it has {rank} dimensions, and the declaration is {shape}")
        dims = [by_dim.get(k, by_dim.get(k - rank)) for k in range(rank)]
        self.sizes.dims.append(
            [self._dim(f"{name}.size({k})", dims[k], tensor.size(k)) for k in range(rank)]
        )

    def _dim(self, name: str, dim: Any, extent: int) -> str:
        own = exporting.describe_dim(dim, extent)
        if own is None:
            raise _wrong(name, f"{dim!r} is no Dim")
        example, rest = divmod(extent - own.constant, own.factor)
        most = UNBOUNDED if own.most is None else own.most
        # An example of size 1 may stand for a range that starts higher.
        if rest or example > most or (example < own.least and (extent != 1 or most == own.least)):
            raise _wrong(name, f"it is {extent}, which {dim} does not allow")
        if own.least == most:
            return str(extent)
        if own.name not in self._symbols:
            size = Size(own.name or name, own.least, most, example, is_promised=bool(own.name))
            symbol = self._symbols[own.name or name] = self.sizes.add(size)
        else:
            symbol = self._symbols[own.name]
        if self.sizes.all[int(symbol[1:])].example != example:
            raise _wrong(name, f"it makes {own.name} {example}, and an earlier size does not")
        is_plain = (own.factor, own.constant) == (1, 0)
        return symbol if is_plain else f"{own.factor}*{symbol} + {own.constant}"


def read(names: Sequence[str], tensors: Sequence[torch.Tensor], shapes: Sequence[Any]) -> Sizes:
    reader = _Reader()
    for own in zip(names, tensors, shapes, strict=True):
        reader.add_input(*own)
    return reader.sizes
