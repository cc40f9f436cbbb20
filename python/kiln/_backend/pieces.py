"""Makes a graph of its own from a run of nodes, and cuts a graph into such pieces."""

import itertools
import math
import operator
from collections.abc import Callable, Container, Sequence
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from kiln._private import core, dynamo
from kiln._symbolic.shadows import SHADOWS

_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)


def _symbol(number: Any) -> str:
    """The expression of a number that varies, and else nothing."""
    text = str(number) if isinstance(number, _SYMBOLIC) else ""
    return "" if text.isdecimal() else text


def _geometry(value: Any) -> dict[str, Sequence[Any]]:
    """By the method that gives each part."""
    is_plain = isinstance(value, torch.Tensor) and core.is_plain_tensor(value)
    return {"size": value.shape, "stride": value.stride()} if is_plain else {}


def _assert(holds: bool, message: str) -> None:
    """A recording has checked the comparison already, and the op would be one more step."""
    if not holds:
        raise RuntimeError(message)


def _follower_of(target: Any) -> Any:
    """What does the same as the target, and leaves a stand-in symbolic."""
    if target is torch.ops.aten._assert_scalar.default:
        return _assert
    name = getattr(target, "__name__", "")
    if name.startswith("_sym_"):
        target = getattr(math, name.removeprefix("_sym_"), target)
    return SHADOWS.get(id(target), target)


class Piece:
    """A run of nodes as a function of `operands`, which gives `results`.

    Dynamo passes each varying size as a number too. The piece reads those from their tensors, so
    that a recording has one symbol for both, and takes only the operands that are `kept`.
    """

    def __init__(
        self, owner: GraphModule, nodes: Sequence[Node], operands: Sequence[Node], results: Any
    ) -> None:
        examples = list(map(dynamo.example_of, operands))
        sources: dict[str, tuple[str, Node, int]] = {}
        for operand, example in zip(operands, examples, strict=True):
            for method, numbers in _geometry(example).items():
                for dim, number in enumerate(numbers):
                    sources.setdefault(_symbol(number), (method, operand, dim))
        sources.pop("", None)
        self.kept = [k for k, example in enumerate(examples) if _symbol(example) not in sources]
        # For each kept operand: the symbol of a number, or of each size of a tensor.
        self.symbols = [
            list(map(_symbol, _geometry(examples[k]).get("size", [examples[k]]))) for k in self.kept
        ]
        self.has_symbols = (
            bool(sources) or any(map(any, self.symbols)) or any(map(dynamo.reads_data, nodes))
        )
        graph, copies = Graph(), dict[Node, Node]()
        for k in self.kept:
            copies[operands[k]] = graph.placeholder(operands[k].name)
            copies[operands[k]].meta = operands[k].meta
        # The tensors that the graph holds come as one more argument, so that they are inputs.
        graph.placeholder("held_tensors", default_value=())

        def copy_of(node: Node) -> Node:
            if node not in copies and node.op == "get_attr":
                copies[node] = graph.node_copy(node)
            elif node not in copies:
                method, tensor, dim = sources[_symbol(dynamo.example_of(node))]
                copies[node] = graph.call_method(method, (copies[tensor], dim))
                copies[node].meta = node.meta
            return copies[node]

        for node in nodes:
            copies[node] = graph.node_copy(node, copy_of)
            if self.has_symbols and node.op == "call_function":
                copies[node].target = _follower_of(node.target)
        graph.output(torch.fx.map_arg(results, copy_of))
        self.module = GraphModule(owner, graph)

    def held_tensors(self) -> list[torch.Tensor]:
        return [*self.module.parameters(), *self.module.buffers()]


def calls_of(module: GraphModule) -> list[Node]:
    return [node for node in module.graph.nodes if node.op.startswith("call_")]


def whole(module: GraphModule) -> Piece:
    operands = module.graph.find_nodes(op="placeholder")
    return Piece(module, calls_of(module), operands, module.graph.output_node().args[0])


def cut(
    module: GraphModule,
    left_out: Container[Node],
    compile_piece: Callable[[Piece], Callable[..., Any]],
) -> Callable[..., Any]:
    """What runs the nodes that are left out in Python, and calls a piece for each run between."""
    graph, copies = Graph(), dict[Node, Node]()
    for node in module.graph.nodes:
        if node.op in ("placeholder", "get_attr"):
            copies[node] = graph.node_copy(node)
    for is_left_out, run in itertools.groupby(calls_of(module), left_out.__contains__):
        nodes = dict.fromkeys(run)
        if is_left_out:
            for node in nodes:
                copies[node] = graph.node_copy(node, copies.__getitem__)
            continue
        used = (operand for node in nodes for operand in node.all_input_nodes)
        operands = list(dict.fromkeys(x for x in used if x not in nodes and x.op != "get_attr"))
        results = [node for node in nodes if not node.users.keys() <= nodes.keys()]
        piece = compile_piece(Piece(module, list(nodes), operands, tuple(results)))
        call = graph.call_function(piece, tuple(copies[operand] for operand in operands))
        for k, node in enumerate(results):
            copies[node] = graph.call_function(operator.getitem, (call, k))
    graph.output(torch.fx.map_arg(module.graph.output_node().args[0], copies.__getitem__))
    return GraphModule(module, graph).forward
