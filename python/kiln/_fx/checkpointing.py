"""Lets a backward graph repeat the random draws of a checkpointed region, on any device.

The partitioner wraps each such draw in a higher-order op that knows only a few devices. This
unwraps it into the draw itself, between effects that read or set the generator.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch.fx import GraphModule, Node

from kiln._private import core, tracing


def _generator(device: torch.device) -> tuple[Any, tuple[torch.device, ...]]:
    return (torch, ()) if device.type == "cpu" else (torch.get_device_module(device), (device,))


def generator_state(device: torch.device) -> torch.Tensor:
    module, which = _generator(device)
    state: torch.Tensor = module.get_rng_state(*which)
    return state


def swap_generator_state(device: torch.device, state: torch.Tensor) -> torch.Tensor:
    previous = generator_state(device)
    module, which = _generator(device)
    module.set_rng_state(state, *which)
    return previous


def _before(node: Node, function: Callable[..., Any], *arguments: Any, example: Any) -> Node:
    with node.graph.inserting_before(node):
        made = node.graph.call_function(function, arguments)
    made.meta["val"] = example
    return made


def _unwrap(
    wrapper: Node, state: Node, op: Any, *arguments: Any
) -> tuple[Node, torch.device | None]:
    """The op as a node before the wrapper, and the device that it draws on, if it does."""
    example = tracing.example_result(state.meta["val"], op, arguments, wrapper.kwargs)
    node = _before(wrapper, op, *arguments, example=example)
    node.kwargs = wrapper.kwargs
    draws = core.signature(op).has_effect(arguments, wrapper.kwargs)
    return node, core.flatten(example)[0][0].device if draws else None


def _replace(old: Node, new: Node) -> None:
    old.replace_all_uses_with(new)
    old.graph.erase_node(old)


def _unwrap_forward(wrapper: Node) -> None:
    users: dict[Any, Node] = {user.args[1]: user for user in wrapper.users}
    saved, result = users[0], users[1]
    draw, device = _unwrap(wrapper, saved, *wrapper.args)
    example = saved.meta["val"]
    if device:
        state = _before(draw, generator_state, device, example=example)
    else:
        state = _before(draw, torch.ops.aten.empty.memory_format, [0], example=example.new_empty(0))
    _replace(saved, state)
    _replace(result, draw)
    wrapper.graph.erase_node(wrapper)


def _unwrap_backward(wrapper: Node) -> None:
    state: Any = wrapper.args[0]
    draw, device = _unwrap(wrapper, state, *wrapper.args[1:])
    if device:
        current = _before(draw, swap_generator_state, device, state, example=state.meta["val"])
        _before(wrapper, swap_generator_state, device, current, example=state.meta["val"])
    else:
        state.meta["val"] = state.meta["val"].new_empty(0)
    _replace(wrapper, draw)


def unwrap_draws(module: GraphModule) -> None:
    for node in list(module.graph.nodes):
        if node.target is tracing.run_and_save_rng_state:
            _unwrap_forward(node)
        elif node.target is tracing.run_with_rng_state:
            _unwrap_backward(node)
