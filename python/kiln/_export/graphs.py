"""Runs the graph of an exported program, so that it can be recorded like any other function."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import GraphModule, Node

from kiln._base import places
from kiln._base.errors import KilnError
from kiln._private import dynamo, flex
from kiln._symbolic import control_flow, flex_attention, numbers

_aten = torch.ops.aten
_ONLY_INFORM = (_aten.sym_constrain_range.default, _aten.sym_constrain_range_for_size.default)
# By the name of the higher-order op.
_MEANINGS: dict[str, Callable[..., Any]] = {
    "cond": control_flow.branch,
    "while_loop": control_flow.loop,
    "flex_attention": flex_attention.attend,
}
# A recording goes through each block once, which does not give the results.
_PLAIN_MEANINGS: dict[str, Callable[..., Any]] = _MEANINGS | {
    "cond": control_flow.plain_branch,
    "while_loop": control_flow.plain_loop,
}


def is_tensor(node: Any) -> bool:
    return isinstance(node, Node) and isinstance(node.meta.get("val"), torch.Tensor)


def _stored_tensor(program: ExportedProgram, spec: Any, node: Node) -> torch.Tensor:
    if not (spec.target and is_tensor(node)):
        raise KilnError(f"a package cannot hold {node.name}, which is no tensor")
    tensor: Any = program.state_dict.get(spec.target, program.constants.get(spec.target))
    # A parameter keeps its address from call to call, as all that a package stores does.
    return torch.nn.Parameter(tensor.detach(), requires_grad=False)


class _Interpreter(torch.fx.Interpreter):
    def __init__(self, module: GraphModule, owner: "Graph") -> None:
        super().__init__(module)
        self._owner, self.extra_traceback = owner, False

    def run_node(self, node: Node) -> Any:
        self._owner.node = node if "stack_trace" in node.meta else self._owner.node
        return super().run_node(node)

    def get_attr(self, target: Any, args: Any, kwargs: Any) -> Any:
        value = super().get_attr(target, args, kwargs)
        is_run = isinstance(value, GraphModule) and not flex.is_identity(value)
        return _Interpreter(value, self._owner).run if is_run else value

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        if target is _aten._assert_scalar.default:
            return None if numbers.is_required(args[0]) else target(False, *args[1:])
        if target in _ONLY_INFORM:
            return None
        meanings = _MEANINGS if self._owner.is_recorded else _PLAIN_MEANINGS
        meaning = meanings.get(dynamo.higher_order_name(target), target)
        return meaning(*args, **kwargs)


class Graph:
    def __init__(self, program: ExportedProgram) -> None:
        self._program, placeholders = program, program.graph.find_nodes(op="placeholder")
        self._inputs = list(zip(program.graph_signature.input_specs, placeholders, strict=True))
        self.given = [pair for pair in self._inputs if pair[0].kind == InputKind.USER_INPUT]
        self.fake_inputs = [node.meta["val"] for _, node in self.given if is_tensor(node)]
        # By name, the parameters, buffers and constants.
        self.stored: dict[str, torch.Tensor] = {
            str(spec.target): _stored_tensor(program, spec, node)
            for spec, node in self._inputs
            if spec.kind != InputKind.USER_INPUT
        }
        # The latest to run of those that know their line.
        self.node: Node | None = None
        self.is_recorded = True

    @property
    def line(self) -> str:
        place = places.of_node(self.node) if self.node else places.Place()
        return f"{place.file}:{place.line}" if place.file else ""

    @contextlib.contextmanager
    def run_for_results(self) -> Iterator[None]:
        self.is_recorded = False
        try:
            yield
        finally:
            self.is_recorded = True

    def run(self, stored: Sequence[torch.Tensor], *inputs: torch.Tensor) -> list[Any]:
        """It writes to the stored tensors and the inputs where the program says so."""
        rest, by_name = iter(inputs), dict[str, Any](zip(self.stored, stored, strict=True))
        for spec, node in self.given:
            by_name[node.name] = next(rest) if is_tensor(node) else getattr(spec.arg, "value", None)
        arguments = [by_name[spec.target or node.name] for spec, node in self._inputs]
        results = _Interpreter(self._program.graph_module, self).run(*arguments)
        pairs = list(zip(self._program.graph_signature.output_specs, results, strict=True))
        if any(spec.kind != OutputKind.USER_OUTPUT for spec, _ in pairs):
            # These stand for the old values, whatever is written now.
            pairs = [(spec, x.clone() if torch.is_tensor(x) else x) for spec, x in pairs]
        for spec, value in pairs:
            if spec.kind != OutputKind.USER_OUTPUT:
                by_name[str(spec.target)].copy_(value)
        return [x for spec, x in pairs if spec.kind == OutputKind.USER_OUTPUT]
