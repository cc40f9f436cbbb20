"""flex_attention in ops that Kiln can record and fuse.

It calls the user's code, so a recording follows the calls that are made from here.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from kiln._private import flex
from kiln._symbolic.saved_copy import saved_copy


def _for_each_query_head(x: Tensor, query: Tensor) -> Tensor:
    batch, heads, *_ = query.shape
    groups = x.unsqueeze(2).expand(batch, -1, heads // x.size(1), -1, -1)
    return groups.flatten(1, 2)


def _unrepeated(mask: Tensor) -> Tensor:
    """Most masks are the same for all heads, and many for the whole batch."""
    for dim in (0, 1):
        mask = mask.narrow(dim, 0, 1) if mask.stride(dim) == 0 else mask
    return mask


def _laid_out_like(result: Tensor, query: Tensor) -> Tensor:
    """Eager keeps the query's order in memory, but for a last dimension that is always dense."""
    order = [*sorted(range(3), key=lambda dim: -query.stride()[dim]), 3]
    return result.permute(order).contiguous().permute([order.index(dim) for dim in range(4)])


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Callable[..., Any],
    block_mask: Sequence[Any],
    scale: float,
    _kernel_options: Any,
    score_captures: Sequence[Any] = (),
    mask_captures: Sequence[Any] = (),
) -> tuple[Tensor, Tensor, Tensor]:
    """As the higher-order op, it also gives each row's log-sum-exp and peak, in base two."""
    # The higher-order op saves these three, and its result.
    query, key, value = map(saved_copy, (query, key, value))
    key, value = _for_each_query_head(key, query), _for_each_query_head(value, query)
    wide = torch.promote_types(query.dtype, torch.float32)
    scores = query.to(wide) @ key.to(wide).mT * scale
    positions = [torch.arange(size, device=query.device) for size in scores.shape]
    mask = _unrepeated(flex.on_every_position(block_mask[-1], 0, *positions, *mask_captures))
    is_plain = flex.is_identity(score_mod)
    if not is_plain:
        scores = flex.on_every_position(score_mod, 1, scores, *positions, *score_captures)
    scores = torch.where(mask, scores.to(wide), -math.inf)
    peak = scores.detach().amax(-1, keepdim=True)
    is_blind = peak == -math.inf
    powers = (scores - peak.masked_fill(is_blind, 0)).exp()
    total = powers.sum(-1, keepdim=True).masked_fill(is_blind, 1)
    # A GPU's kernel takes the spelled form whole, and then skips what the mask hides.
    is_fused = query.is_cuda and query.element_size() == 2 and query.size(-1) in range(16, 129, 16)
    if is_plain and not is_fused:
        # The scores above are then left out of the program, unless their statistics are used.
        result = F.scaled_dot_product_attention(query, key, value, mask, scale=scale)
    else:
        result = torch.ops.aten._safe_softmax(scores, -1).to(query.dtype) @ value
    log_sum, peak = ((x / math.log(2)).squeeze(-1) for x in (peak + total.log(), peak))
    return saved_copy(_laid_out_like(result, query), saves_result=True), log_sum, peak


def source_of(value: Any) -> Callable[..., Any] | None:
    return flex.with_op(attend) if flex.is_flex_attention(value) else None
