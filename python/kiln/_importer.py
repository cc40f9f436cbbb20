"""Describes an FX graph of ATen calls to the C++ importer."""

import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node

from kiln import _native, _private
from kiln._host import DTYPES
from kiln._symbols import SYMBOLIC, Symbols

_DTYPE_CODES = {dtype: code for code, dtype in enumerate(DTYPES)}
_OPAQUE = len(DTYPES)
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


def _has_kernels(device: torch.device) -> bool:
    return device.type == "cpu" or (device.type == "cuda" and torch.version.cuda is not None)


class GraphImporter:
    """Imports one graph.

    `orders` gives the memory order that an input will really have, by name, and `any_layout` the
    positions of the results whose layout Kiln may choose.
    """

    def __init__(
        self,
        module: GraphModule,
        orders: Mapping[str, list[int]],
        any_layout: Sequence[int],
        emulates_gpu: bool,
    ) -> None:
        self.native = _native.Importer(
            default_float=_DTYPE_CODES[torch.get_default_dtype()],
            deterministic=torch.are_deterministic_algorithms_enabled(),
            allows_tf32=_private.allows_tf32(),
            emulates_gpu=emulates_gpu,
        )
        # What calls name by number, and the tensors that the program takes after the graph's own.
        self.constants: list[Any] = []
        self.attributes: list[torch.Tensor] = []
        self._module = module
        self._symbols = Symbols(self.native, self._evaluate)
        self._values: dict[Node, Any] = {}
        self._functions: dict[Any, int] = {}
        for node in module.graph.find_nodes(op="placeholder"):
            self._input(node, orders.get(node.name, []))
        for node in module.graph.nodes:
            if node.op == "call_function":
                self._call(node)
            elif node.op == "get_attr":
                self._attribute(node)
            elif node.op == "output":
                self.native.finish(self._argument(node.args[0]), any_layout)
            elif node.op != "placeholder":
                raise ValueError(f"Kiln takes graphs of functions, but {node.name} is a {node.op}")

    def _type(self, value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return self._symbols.bound_by(value) or _OBJECT
        device = value.device
        if not _has_kernels(device) or not _private.is_plain_tensor(value):
            return _OBJECT
        size = self._symbols.size
        return (
            _DTYPE_CODES.get(value.dtype, _OPAQUE),
            (device.index or 0) if device.type == "cuda" else -1,
            [size(extent) for extent in value.shape],
            [size(stride) for stride in value.stride()],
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
            return self._symbols.argument(value)
        if value is None or isinstance(value, _native.Argument | str | float):
            return value
        if isinstance(value, int) and -(2**63) <= value < 2**63:
            return value
        return _native.Argument.constant(self._constant(value))

    def _input(self, node: Node, order: list[int]) -> None:
        example = node.meta.get("val", _UNKNOWN)
        handle = self.native.add_input(self._type(example), order)
        self._values[node] = example if isinstance(example, _NUMBERS) else handle

    def _attribute(self, node: Node) -> None:
        value = operator.attrgetter(str(node.target))(self._module)
        if isinstance(value, torch.Tensor):
            self.attributes.append(value)
            value = self.native.add_input(self._type(value), [])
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
        is_op = isinstance(target, _private.OpOverload)
        # A number is worked out from its expression when something needs it.
        if isinstance(example, SYMBOLIC if is_op else _NUMBERS) and self._symbols.are_known(
            example
        ):
            if not (is_op and _private.signature(target).has_effect):
                self._values[node] = example
                return
        name, function, arguments, traits = self._op(node) if is_op else self._other(node)
        examples = list(_leaves(example))
        if example is _UNKNOWN and not node.users:
            examples = [None]
        # A number that binds nothing new is known already.
        types = [
            None
            if item is None or (isinstance(item, _NUMBERS) and self._symbols.are_known(item))
            else self._type(item)
            for item in examples
        ]
        handles = self.native.add_call(name, function, arguments, types, **traits)
        values = (
            item if isinstance(item, _NUMBERS) else handle
            for item, handle in zip(examples, handles, strict=True)
        )
        self._values[node] = _shaped_like(example, values)

    def _op(self, node: Node) -> tuple[str, int, list[Any], dict[str, bool]]:
        op = _private.signature(node.target)
        given, named = node.args, node.kwargs
        arguments = [
            *given,
            *(named.get(name, default) for name, default in op.parameters[len(given) :]),
        ]
        if node.target not in self._functions:
            self._functions[node.target] = self._constant(node.target)
        example = node.meta.get("val")
        traits = {
            "has_effect": op.has_effect
            or isinstance(example, SYMBOLIC)
            or "unbacked_bindings" in node.meta,
            "mutates": op.mutates,
            "shares_memory": op.shares_memory,
            "may_lower": not named.get("pin_memory"),
        }
        return op.name, self._functions[node.target], self._argument(arguments), traits

    def _other(self, node: Node) -> tuple[str, int, list[Any], dict[str, bool]]:
        """A higher-order op or a Python function, whose arguments may be any tree."""
        target: Any = node.target
        leaves, structure = _private.flatten((node.args, node.kwargs))

        def call(*values: Any) -> Any:
            given, named = _private.unflatten(values, structure)
            return target(*given, **named)

        name = f"{getattr(target, 'namespace', 'python')}.{getattr(target, '__name__', target)}"
        return (
            name,
            self._constant(call),
            self._argument(leaves),
            {"has_effect": True, "shares_memory": True},
        )
