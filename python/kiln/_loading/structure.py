"""The nesting of arguments and results, as JSON.

A leaf is {"tensor": position}, {"number": expression over the package's sizes}, {"constant":
value}, {"device": name} or {"global": "module:name"}. Any other node has a "kind" and "items", with
"keys" unless it is a sequence, and a "class" if it is a record or an object. A
defaultdict has a "factory".
"""

import collections
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from kiln import _native
from kiln._base.errors import KilnError

Node = dict[str, Any]
_SEQUENCES = {"tuple": tuple, "list": list}


class Record(dict[str, Any]):
    """Stands for a dataclass, a model output or another object whose class is not imported."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name)
        return self[name]


def names(node: Node, path: tuple[str, ...] = ()) -> Iterator[str]:
    """Of its tensors: the keys that lead to each, joined by dots."""
    if "tensor" in node:
        yield ".".join(path if path and not path[0].isdigit() else ("output", *path))
    items = node.get("items", ())
    for key, item in zip(node.get("keys", range(len(items))), items, strict=True):
        yield from names(item, (*path, str(key)))


def _find(name: str) -> Any:
    """Gives the name itself unless its module is imported."""
    module, _, own = name.partition(":")
    found: Any = sys.modules.get(module)
    for part in own.split("."):
        found = getattr(found, part, None)
    return name if found is None else found


def _constant(node: Node) -> Any:
    if "device" in node:
        return (
            sys.modules["torch"].device(node["device"])
            if "torch" in sys.modules
            else node["device"]
        )
    return _find(node["global"]) if "global" in node else node["constant"]


def build(node: Node, tensors: Sequence[Any], sizes: list[int]) -> Any:
    if "tensor" in node:
        return tensors[node["tensor"]]
    if "items" not in node:
        is_number = "number" in node
        return _native.evaluate_sizes([node["number"]], sizes)[0] if is_number else _constant(node)
    items = [build(item, tensors, sizes) for item in node["items"]]
    if node["kind"] in _SEQUENCES:
        return _SEQUENCES[node["kind"]](items)
    fields = dict(zip(node["keys"], items, strict=True))
    if node["kind"] == "dict":
        factory = _constant(node["factory"]) if "factory" in node else None
        return collections.defaultdict(factory, fields) if callable(factory) else fields
    if not isinstance(cls := _find(node["class"]), type):
        return Record(fields)
    if node["kind"] == "record":
        return cls(**fields)
    made: Any = cls.__new__(cls)  # type: ignore[call-overload]
    vars(made).update(fields)
    return made


def take_apart(node: Node, value: Any, path: str) -> Iterator[Any]:
    """The tensors of an argument, in order."""
    is_tensor = hasattr(type(value), "__dlpack__") and not isinstance(value, type)
    if "tensor" in node:
        if not is_tensor:
            raise KilnError(f'input "{path}" must be a tensor, but is a {type(value).__name__}')
        yield value
    elif "items" not in node:
        if is_tensor or value != _constant(node):
            raise KilnError(f'input "{path}" was fixed at {_constant(node)!r}, but is {value!r}')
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
