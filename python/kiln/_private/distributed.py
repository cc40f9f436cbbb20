"""Collectives, as the dispatcher sees them, and what DistributedDataParallel needs of a model."""

import sys
from typing import Any

import torch

from kiln._private import core

_C10D: Any = getattr(torch._C, "_distributed_c10d", None)
NAMESPACES = ("c10d", "_c10d_functional", "_c10d_functional_autograd", "_dtensor")
PLACEMENT = "torch.distributed.tensor.placement_types.Placement"
# Point-to-point ops are left out, since a recording waits for each op at once, and two ranks that
# both begin by receiving would then wait forever.
_COLLECTIVES = ("all", "barrier", "broadcast", "gather", "reduce", "scatter", "shard_dim_alltoall")
# Each gives its operand, once that has arrived or when it is first used.
WAITS = frozenset(("wait_tensor", "wait_tensors", "_wrap_tensor_autograd"))


def is_collective(name: str) -> bool:
    return name.lstrip("_").startswith(_COLLECTIVES)


def has_no_unseen_effect(home: str, name: str) -> bool:
    """Says so of a native function that only calls collectives, or only works out placements."""
    if home == "torch._C._distributed_c10d":
        return is_collective(name) or name == "wait"
    return home == "torch._C._distributed" or (home == "torch._C" and name.startswith("_DTensor_"))


def fields_of_placement(placement: Any) -> tuple[Any, ...]:
    native = [getattr(placement, name, None) for name in ("dim", "split_factor", "reduce_op")]
    return *native, *getattr(placement, "__dict__", {}).items()


def has_own_generator() -> bool:
    """Says whether DTensor moves a generator's offset around its draws, which no mode sees."""
    module = sys.modules.get("torch.distributed.tensor._random")
    return getattr(module, "_rng_tracker", None) is not None


def _unboxed(value: Any, cls_name: str) -> Any:
    own_type: Any = value._type() if type(value) is torch.ScriptObject else None
    is_one = own_type is not None and own_type.name() == cls_name
    return getattr(_C10D, cls_name).unbox(value) if is_one else None


def wait_for(results: Any) -> None:
    """A plain collective gives its work, and a functional one ties that to its tensors."""
    for result in core.flatten(results)[0]:
        if isinstance(result, torch.Tensor):
            torch.ops._c10d_functional.wait_tensor(result)
        elif work := _unboxed(result, "Work"):
            work.wait()


def finished_work() -> Any:
    future = torch.futures.Future[list[torch.Tensor]]()
    future.set_result([])
    return _C10D._create_work_from_future(future).boxed()


def are_alike(a: Any, b: Any) -> bool:
    """The dispatcher wraps a process group or a kind of reduction anew for each call."""
    if group := _unboxed(a, "ProcessGroup"):
        return group is _unboxed(b, "ProcessGroup")
    kinds = [getattr(_unboxed(own, "ReduceOp"), "op", None) for own in (a, b)]
    return None not in kinds and kinds[0] == kinds[1] != _C10D.ReduceOp.RedOpType.PREMUL_SUM


def bucket_bytes() -> int:
    """Gives the size of a bucket of gradients, or 0 outside DistributedDataParallel's forward."""
    wrapper: Any = torch.nn.parallel.DistributedDataParallel._active_ddp_module
    return 0 if wrapper is None else max(1, wrapper.bucket_bytes_cap)
