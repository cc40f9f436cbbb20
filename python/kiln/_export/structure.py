"""The nesting of arguments and results, as JSON.

A node is {"tensor": position}, {"constant": value}, or {"kind", "items"} with "keys" for a mapping
or a record, and "class" for a record.
"""

import collections
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from kiln._base.errors import KilnError

Node = dict[str, Any]
_SEQUENCES = {"tuple": tuple, "list": list}


class Record(dict[str, Any]):
    """Stands for a dataclass or a model output whose class has not been imported."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name)
        return self[name]


def encode(spec: Any, leaves: Iterator[Node]) -> Node:
    """`spec` is one of PyTorch's TreeSpecs."""
    if spec.is_leaf():
        return next(leaves)
    items = [encode(child, leaves) for child in spec.children()]
    cls, keys = spec.type, spec.context
    if cls is collections.namedtuple:
        cls, keys = keys, keys._fields
    elif issubclass(cls, tuple | list):
        return {"kind": "list" if issubclass(cls, list) else "tuple", "items": items}
    elif keys and isinstance(keys[0], list):  # a dataclass, with its fields that are None
        keys = keys[0]
    if (
        not isinstance(keys, list | tuple)
        or len(keys) != len(items)
        or not all(isinstance(k, str | int) for k in keys)
    ):
        raise KilnError(f"a package cannot hold the structure of a {cls.__name__}")
    if cls in (dict, collections.OrderedDict):
        return {"kind": "dict", "keys": list(keys), "items": items}
    name = f"{cls.__module__}:{cls.__qualname__}"
    return {"kind": "record", "class": name, "keys": list(keys), "items": items}


def names(node: Node, path: tuple[str, ...] = ()) -> Iterator[str]:
    """Of its tensors: the keys that lead to each, joined by dots."""
    if "tensor" in node:
        yield ".".join(path if path and not path[0].isdigit() else ("output", *path))
    items = node.get("items", ())
    for key, item in zip(node.get("keys", range(len(items))), items, strict=True):
        yield from names(item, (*path, str(key)))


def build(node: Node, tensors: Sequence[torch.Tensor]) -> Any:
    if "items" not in node:
        return tensors[node["tensor"]] if "tensor" in node else node["constant"]
    items = [build(item, tensors) for item in node["items"]]
    if node["kind"] in _SEQUENCES:
        return _SEQUENCES[node["kind"]](items)
    fields = dict(zip(node["keys"], items, strict=True))
    if node["kind"] == "dict":
        return fields
    module, _, name = node["class"].partition(":")
    cls: Any = sys.modules.get(module)
    for part in name.split("."):
        cls = getattr(cls, part, None)
    return cls(**fields) if isinstance(cls, type) else Record(fields)


def take_apart(node: Node, value: Any, path: str) -> Iterator[torch.Tensor]:
    """The tensors of an argument, in order."""
    if "tensor" in node:
        if not isinstance(value, torch.Tensor):
            raise KilnError(f'input "{path}" must be a tensor, but is a {type(value).__name__}')
        yield value
    elif "constant" in node:
        if isinstance(value, torch.Tensor) or value != node["constant"]:
            raise KilnError(f'input "{path}" was fixed at {node["constant"]!r}, but is {value!r}')
    else:
        keys = node.get("keys", range(len(node["items"])))
        is_indexed = isinstance(value, Mapping if "keys" in node else list | tuple)
        try:
            items = [value[key] if is_indexed else getattr(value, key) for key in keys]
        except (LookupError, AttributeError, TypeError):
            items = None
        if items is None or (is_indexed and len(value) != len(keys)):
            wanted = f"the keys {keys}" if "keys" in node else f"{len(keys)} items"
            raise KilnError(f'input "{path}" must have {wanted}')
        for key, own, item in zip(keys, node["items"], items, strict=True):
            yield from take_apart(own, item, f"{path}.{key}")
