"""Recurrent networks for packages, whose loop over time is one op that Kiln has a kernel for.

PyTorch's own either need a library or unroll that loop, and so need each exact length.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

# In the order of kiln_cell in src/targets/cpu/prelude/recurrence.c.
_CELLS = "rnn_tanh", "rnn_relu", "gru", "lstm"
_TYPES = torch.float32, torch.bfloat16, torch.float16
_WIDEST = 4096


def _step(kind: str, given: Tensor, fed_back: Tensor, hidden: Tensor, cell: Tensor) -> Any:
    if kind == "lstm":
        admit, keep, news, show = (given + fed_back).chunk(4, 1)
        cell = keep.sigmoid() * cell + admit.sigmoid() * news.tanh()
        return show.sigmoid() * cell.tanh(), cell
    if kind == "gru":
        reset, keep, _ = (given + fed_back).sigmoid().chunk(3, 1)
        news = (given.chunk(3, 1)[2] + reset * fed_back.chunk(3, 1)[2]).tanh()
        return news + keep * (hidden - news), cell
    return (torch.tanh if kind == "rnn_tanh" else torch.relu)(given + fed_back), cell


def _recur(
    gates: Tensor, weight: Tensor, bias: Tensor, hidden: Tensor, cell: Tensor, kind: int, way: int
) -> tuple[Tensor, Tensor]:
    """`gates` is what the input adds at each step. A `way` of -1 starts from the last."""
    states = []
    for given in gates.unbind()[::way]:
        hidden, cell = _step(_CELLS[kind], given, F.linear(hidden, weight, bias), hidden, cell)
        states.append(hidden)
    return torch.stack(states[::way]), cell.clone(memory_format=torch.contiguous_format)


@functools.cache
def _library() -> torch.library.Library:
    library = torch.library.Library("kiln", "FRAGMENT")
    operands = "Tensor gates, Tensor weight, Tensor bias, Tensor hidden, Tensor cell"
    library.define(f"recur({operands}, int kind, int way) -> (Tensor, Tensor)")
    library.impl("recur", _recur, "CPU")
    return library


def _network(kind: str, x: Tensor, state: Any, weights: Sequence[Tensor], *options: Any) -> Any:
    has_bias, layers, dropout, is_training, is_two_way, is_batch_first = options
    hidden, cell = state if kind == "lstm" else (state, state)
    if not (
        torch.compiler.is_exporting()
        and not (torch.is_grad_enabled() or torch.is_autocast_enabled("cpu"))
        and not (is_training and dropout)
        and x.is_cpu
        and x.dtype in _TYPES
        and all(each.dtype == x.dtype for each in (hidden, cell, *weights))
        and hidden.shape[2] == cell.shape[2] <= _WIDEST
        and x.shape[int(is_batch_first)] > 0
    ):
        return NotImplemented
    ways, each = (1, -1)[: 1 + is_two_way], 4 if has_bias else 2
    x, ends = (x.transpose(0, 1) if is_batch_first else x).float(), []
    for layer in range(layers):
        outputs = []
        for k, way in enumerate(ways, layer * len(ways)):
            inward, around, *biases = (own.float() for own in weights[k * each : (k + 1) * each])
            # On PyTorch 2.11, a product of three dimensions would pin their sizes.
            rows = x.reshape(x.shape[0] * x.shape[1], x.shape[2])
            gates = F.linear(rows, inward, *biases[:1]).view(*x.shape[:2], inward.shape[0])
            bias = biases[1] if biases else around.new_zeros(around.shape[0])
            start = hidden[k].float(), cell[k].float()
            states, last = torch.ops.kiln.recur(
                gates, around, bias, *start, _CELLS.index(kind), way
            )
            outputs.append(states)
            ends.append((states[-1 if way > 0 else 0], last))
        x = torch.cat(outputs, 2)
    finals = [torch.stack(all_layers).to(hidden.dtype) for all_layers in zip(*ends, strict=True)]
    x = x.to(hidden.dtype)
    return x.transpose(0, 1) if is_batch_first else x, *finals[: 2 if kind == "lstm" else 1]


def kernels() -> dict[str, Callable[..., Any]]:
    """By the name of the composite op that each stands in for."""
    _library()
    return {f"{kind}.input": functools.partial(_network, kind) for kind in _CELLS}
