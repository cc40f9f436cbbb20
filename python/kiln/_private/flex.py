"""PyTorch's flex_attention, which starts Dynamo even in eager and hides its ops."""

import contextlib
import functools
import sys
import types
from collections.abc import Callable
from typing import Any

import torch

_MODULE = "torch.nn.attention.flex_attention"


def is_flex_attention(value: Any) -> bool:
    """It may have been given to torch.compile, as its manual advises."""
    if type(value) is not types.FunctionType or value.__name__ != "flex_attention":
        return False
    module = sys.modules.get(_MODULE)
    original = vars(value).get("_torchdynamo_orig_callable", value)
    return module is not None and original is module.flex_attention


@functools.cache
def with_op(op: Callable[..., Any]) -> Callable[..., Any]:
    """Gives the same function, with its checks, which calls `op` for its higher-order op."""
    module = sys.modules[_MODULE]
    replaced = {
        "flex_attention_hop": op,
        "setup_compilation_env": contextlib.nullcontext,
        "_FLEX_ATTENTION_DISABLE_COMPILE_DEBUG": True,
    }
    original = module.flex_attention
    made = types.FunctionType(
        original.__code__, vars(module) | replaced, None, original.__defaults__
    )
    made.__kwdefaults__ = original.__kwdefaults__
    return made


def is_identity(score_mod: Any) -> bool:
    if isinstance(score_mod, torch.fx.GraphModule):
        *inputs, output = score_mod.graph.nodes
        return all(x.op == "placeholder" for x in inputs) and output.all_input_nodes == inputs[:1]
    return score_mod is sys.modules[_MODULE]._identity


def on_every_position(mod: Callable[..., Any], leading: int, *args: Any) -> torch.Tensor:
    """`args` are so many leading tensors, the four ranges of positions, and what `mod` captures."""
    from torch._dynamo._trace_wrapped_higher_order_op import TransformGetItemToIndex
    from torch.nn.attention.flex_attention import _vmap_for_bhqkv

    captured = (None,) * (len(args) - leading - 4)
    with TransformGetItemToIndex():
        result: torch.Tensor = _vmap_for_bhqkv(mod, (0,) * leading, captured)(*args)
    return result
