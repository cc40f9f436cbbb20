"""Describes an exported graph of ATen calls to the C++ importer."""

import operator
from collections.abc import Callable, Collection, Iterator
from typing import Any

import torch
from torch.fx import GraphModule, Node

from kiln import _native
from kiln._base import places
from kiln._export.fx_symbols import SYMBOLIC, Symbols
from kiln._private import core
from kiln._programs.compiler import Importer
from kiln._programs.host import DTYPES

_OPAQUE = _native.DType.opaque
_OBJECT = (_OPAQUE, -1, (), (), 0)
_NUMBERS = (*SYMBOLIC, int, float)
# Stands for what a node gives when the graph does not say.
_UNKNOWN = object()


def _leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, list | tuple):
        for item in value:
            yield from _leaves(item)
    else:
        yield value


def _shaped_like(example: Any, leaves: Iterator[Any]) -> Any:
    if isinstance(example, list | tuple):
        return [_shaped_like(item, leaves) for item in example]
    return next(leaves)


def _gathered_from_users(node: Node) -> list[Any]:
    """A stand-in for the example of a node that gives several results."""
    items: dict[Any, Any] = {user.args[1]: user.meta.get("val", _UNKNOWN) for user in node.users}
    return [items.get(k) for k in range(max(items) + 1)]


def _has_kernels(device: torch.device) -> bool:
    return device.type == "cpu" or (device.type == "cuda" and torch.version.cuda is not None)


class GraphImporter:
    """`stable` names the inputs that are weights."""

    def __init__(self, module: GraphModule, stable: Collection[str], native: Importer) -> None:
        self.native = native
        # What calls name by number, and the tensors that the program takes after the graph's own.
        self.constants: list[Any] = []
        self.attributes: list[torch.Tensor] = []
        self._module = module
        self.symbols = Symbols(self.native, self._evaluate)
        self._values: dict[Node, Any] = {}
        self._functions: dict[Any, int] = {}
        for node in module.graph.find_nodes(op="placeholder"):
            self._input(node, node.name in stable)
        for node in module.graph.nodes:
            if node.op == "call_function":
                native.set_place(len(native.site_table.places))
                native.site_table.places.append(places.of_node(node))
                with native.locating_errors():
                    self._call(node)
            elif node.op == "get_attr":
                self._attribute(node)
            elif node.op == "output":
                self.native.finish(self._argument(list(_leaves(node.args[0]))))
            elif node.op != "placeholder":
                raise ValueError(f"Kiln takes graphs of functions, but {node.name} is a {node.op}")

    def _type(self, value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return self.symbols.bound_by(value) or _OBJECT
        device = value.device
        if not (_has_kernels(device) and core.is_plain_tensor(value)):
            return _OBJECT
        size = self.symbols.size
        return (
            DTYPES.get(value.dtype, _OPAQUE),
            (device.index or 0) if device.type == "cuda" else -1,
            [size(extent) for extent in value.shape],
            [self.symbols.stride(stride) for stride in value.stride()],
            size(value.storage_offset()),
        )

    def _constant(self, value: Any) -> int:
        self.constants.append(value)
        return len(self.constants) - 1

    def _argument(self, value: Any) -> Any:
        if isinstance(value, Node):
            return self._argument(self._values[value])
        if isinstance(value, list | tuple):
            return [self._argument(item) for item in value]
        if isinstance(value, SYMBOLIC):
            return self.symbols.argument(value)
        if value is None or isinstance(value, _native.Argument | str | float):
            return value
        if isinstance(value, int) and -(2**63) <= value < 2**63:
            return value
        return _native.Argument.constant(self._constant(value))

    def _input(self, node: Node, is_stable: bool) -> None:
        example = node.meta.get("val", _UNKNOWN)
        handle = self.native.add_input(self._type(example), is_stable)
        self._values[node] = example if isinstance(example, _NUMBERS) else handle

    def _attribute(self, node: Node) -> None:
        value = operator.attrgetter(str(node.target))(self._module)
        if isinstance(value, torch.Tensor):
            self.attributes.append(value)
            value = self.native.add_input(self._type(value), True)
        self._values[node] = value

    def _evaluate(
        self, function: Callable[..., Any], arguments: list[Any], size: _native.Size
    ) -> None:
        self.native.add_call(
            "python.expression", self._constant(function), arguments, [size], has_effect=True
        )

    def _call(self, node: Node) -> None:
        target, example = node.target, node.meta.get("val", _UNKNOWN)
        if target is operator.getitem:
            source = self._values[node.args[0]]  # type: ignore[index]
            if isinstance(source, list):
                self._values[node] = source[node.args[1]]  # type: ignore[index]
                return
        is_op = isinstance(target, core.OpOverload)
        # A number is worked out from its expression when something needs it.
        is_number = isinstance(example, SYMBOLIC if is_op else _NUMBERS)
        matters = is_op and core.signature(target).may_have_effect
        if is_number and not matters and self.symbols.are_known(example):
            self._values[node] = example
            return
        if (
            example is _UNKNOWN
            and node.users
            and all(u.target is operator.getitem for u in node.users)
        ):
            example = _gathered_from_users(node)
        name, function, arguments, traits = self._op(node) if is_op else self._other(node)
        examples = list(_leaves(example))
        if example is _UNKNOWN and not node.users:
            examples = [None]
        # A number that binds nothing new is known already.
        types = [
            None
            if item is None or (isinstance(item, _NUMBERS) and self.symbols.are_known(item))
            else self._type(item)
            for item in examples
        ]
        handles = self.native.add_call(name, function, arguments, types, **traits)
        values = (
            item if isinstance(item, _NUMBERS) else handle
            for item, handle in zip(examples, handles, strict=True)
        )
        self._values[node] = _shaped_like(example, values)
        if isinstance(example, torch.Tensor) and (offset := self._new_offset(node, example)):
            self.native.add_call("aten.sym_storage_offset.default", -1, handles, [offset], True)

    def _new_offset(self, node: Node, example: torch.Tensor) -> _native.Size | None:
        """A view at a position from data has a size of its own for where it starts."""
        offset: Any = example.storage_offset()
        bound = node.meta.get("unbacked_bindings") or {}
        if isinstance(offset, torch.SymInt) and any(
            "storage_offset" in str(path) for path in bound.values()
        ):
            return self.symbols.bound_by(offset)
        return None

    def _op(self, node: Node) -> tuple[str, int, list[Any], dict[str, bool]]:
        op = core.signature(node.target)
        given, named = node.args, node.kwargs
        arguments = [
            *given,
            *(named.get(name, default) for name, default in op.parameters[len(given) :]),
        ]
        if node.target not in self._functions:
            self._functions[node.target] = self._constant(node.target)
        example = node.meta.get("val")
        traits = {
            "has_effect": op.has_effect(given, named)
            or isinstance(example, SYMBOLIC)
            or "unbacked_bindings" in node.meta,
            "mutates": op.mutates,
            "shares_memory": op.shares_memory,
            "may_lower": not named.get("pin_memory") and not node.meta.get("unbacked_bindings"),
        }
        return op.name, self._functions[node.target], self._argument(arguments), traits

    def _other(self, node: Node) -> tuple[str, int, list[Any], dict[str, bool]]:
        """A higher-order op or a Python function, whose arguments may be any tree."""
        target: Any = node.target
        name = f"{getattr(target, 'namespace', 'python')}.{getattr(target, '__name__', target)}"
        leaves, structure = core.flatten((node.args, node.kwargs))
        arguments = self._argument(leaves)

        def call(*values: Any) -> Any:
            given, named = core.unflatten(values, structure)
            return target(*given, **named)

        return name, self._constant(call), arguments, {"has_effect": True, "shares_memory": True}
