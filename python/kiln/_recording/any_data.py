"""What a package's recording does besides, since it must hold whatever the data are."""

from collections.abc import Sequence
from typing import Any

import torch

from kiln._private import core, symbolic
from kiln._recording import ops
from kiln._symbolic import numbers
from kiln._symbolic.shells import Shells

# A few rows may be cut off such a size, and it still shows the general case.
_AMPLE_SIZE = 7
# By op, the results whose first size is the count that comes from data.
_COUNTED = {
    **dict.fromkeys(("nonzero", "masked_select", "bincount", "repeat_interleave"), (0,)),
    **dict.fromkeys(("_unique2", "unique_consecutive"), (0, 2)),
}


def run_with_ample_sizes(op: ops.Op, *arguments: Any) -> Any:
    """Adds rows of zeros where the op has found few. Only the sizes matter to a package."""
    source, results = arguments[0], op.run(arguments)
    every = list(results) if isinstance(results, tuple) else [results]
    count = len(every[0]) if op.name in _COUNTED and source.numel() else _AMPLE_SIZE
    for k in _COUNTED[op.name] if count < _AMPLE_SIZE else ():
        if len(found := every[k]) == count:
            every[k] = torch.cat([found, found.new_zeros(_AMPLE_SIZE - count, *found.shape[1:])])
    return tuple(every) if isinstance(results, tuple) else every[0]


def sizes_by_meta_kernel(op: ops.Op, arguments: Sequence[Any], shells: Shells) -> list[Any]:
    """For an op that Kiln has no rule for. Gives no sizes if PyTorch cannot tell them either."""

    def without_data(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return list(map(without_data, value))
        if not isinstance(value, torch.Tensor):
            return torch.device("meta") if isinstance(value, torch.device) else value
        sizes, strides, _ = shells.geometry_of(value)
        return torch.empty_strided(sizes, strides, dtype=value.dtype, device="meta")

    sizes = [size for x in ops.tensors_in(arguments) for size in shells.geometry_of(x)[0]]
    if op.written or op.has_sizes_from_data or any(map(numbers.is_from_data, sizes)):
        return []
    try:
        with core.without_modes(), symbolic.with_python_kernels():
            results = op.run_overload(without_data(arguments))
    except (RuntimeError, TypeError, AttributeError):
        return []
    return [list(x.shape) for x in ops.tensors_in(results)]
