"""Finds the nodes of Dynamo's graph that no recording can take."""

import types
from collections.abc import Iterator
from typing import Any

import torch
from torch.fx import Node

from kiln._backend import meanings
from kiln._guards import natives
from kiln._private import core, dynamo

_NUMBERS = (torch.SymInt, torch.SymFloat, torch.SymBool, int, float)


def _examples(node: Node) -> Iterator[Any]:
    """Those of its operands come after its own."""
    for own in (node, *node.all_input_nodes):
        yield from core.flatten(dynamo.example_of(own))[0]


def foreign_device(node: Node) -> str:
    """The kind of device that it uses and that Kiln has no kernels for, if there is one."""
    for value in _examples(node):
        if isinstance(value, torch.Tensor) and value.device.type != "cpu":
            if value.device.type != "cuda":
                return value.device.type
            if torch.version.hip:
                return "ROCm"
    return ""


def _acts_unseen(node: Node) -> bool:
    target: Any = node.target
    if node.op == "call_method":
        if str(target).endswith("_hook"):
            return True
        target = getattr(torch.Tensor, str(target), None)
    is_native = isinstance(target, types.BuiltinFunctionType | types.MethodDescriptorType)
    if is_native and natives.effect_of(target) is natives.Effect.UNKNOWN:
        return True
    return dynamo.is_dynamos_helper(target)


def obstacle_in(node: Node) -> str:
    """Why it must run outside the programs, if it must."""
    if meanings.is_in_line(node):
        inner = (own for _, module in meanings.subgraphs_of(node) for own in module.graph.nodes)
        if reason := next(filter(None, map(obstacle_in, inner)), ""):
            return reason
    elif name := meanings.higher_order_name(node):
        return f"it is the higher-order op {name}"
    if not node.op.startswith("call_"):
        return ""
    if device := foreign_device(node):
        return f"it uses a {device} device"
    for value in _examples(node):
        if isinstance(value, torch.Stream | torch.Event):
            return "it uses a stream or an event"
        if isinstance(value, torch.Tensor) and not core.is_plain_tensor(value):
            return "it uses a tensor that is not plain memory"
    return "it has an effect that Kiln cannot repeat" if _acts_unseen(node) else ""


def changes_a_setting(node: Node) -> bool:
    """As entering autocast does. A part of a graph must leave all settings as it found them."""
    return not any(isinstance(value, (torch.Tensor, *_NUMBERS)) for value in _examples(node))
