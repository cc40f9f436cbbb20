"""Runs one call again and again, from the same tensors and the same random numbers."""

import contextlib
import dataclasses
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from kiln._base import stats
from kiln._private import core, eager
from kiln._programs import host
from kiln._recording import draws, ops

_MOST_CALLS_TO_SETTLE = 8

Tensors = dict[str, torch.Tensor]


def is_plain(value: Any) -> bool:
    return (
        type(value) in host.TENSOR_TYPES
        and not value.is_meta
        and eager.has_storage(value)
        and core.is_plain_tensor(value)
    )


def whole_storage(tensor: torch.Tensor) -> torch.Tensor:
    count = tensor.untyped_storage().nbytes() // tensor.element_size()
    return tensor.detach().as_strided((count,), (1,), 0)


def written_by(op: ops.Op, arguments: tuple[Any, ...]) -> list[torch.Tensor]:
    """The schemas of batch norms do not say that they write their running statistics."""
    pairs = zip(arguments, op.parameters, strict=True)
    given = [value for value, own in pairs if own.is_written or own.name.startswith("running_")]
    return list(filter(is_plain, ops.tensors_in(given)))


@contextlib.contextmanager
def under(mode: eager.Mode) -> Iterator[None]:
    eager.push_mode(mode)
    try:
        yield
    finally:
        eager.pop_mode()


def _tensors_in(value: Any, name: str) -> Iterator[tuple[str, torch.Tensor]]:
    if isinstance(value, torch.Tensor):
        yield name, value
    elif isinstance(value, Mapping | list | tuple):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _tensors_in(item, f"{name}[{key!r}]")
    elif dataclasses.is_dataclass(value):
        for field in dataclasses.fields(value):
            yield from _tensors_in(getattr(value, field.name), f"{name}.{field.name}")


def _leaves_under(results: list[torch.Tensor]) -> list[torch.Tensor]:
    pending: list[Any] = [result.grad_fn for result in results]
    seen: dict[Any, None] = {}
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen[node] = None
            pending += [other for other, _ in node.next_functions]
    return [node.variable for node in seen if hasattr(node, "variable")]


class _Keeper(eager.Mode):
    """Copies each storage from before the call, before that is first written."""

    def __init__(self, kept: dict[int, tuple[torch.Tensor, torch.Tensor]]) -> None:
        self._kept = kept
        self._new: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()

    def __torch_dispatch__(self, overload: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not isinstance(overload, core.OpOverload):
            return overload(*args, **kwargs)
        op = ops.describe(overload)
        for target in written_by(op, op.arguments(args, kwargs)):
            key = core.storage_address(target)
            if key not in self._kept and target.untyped_storage() not in self._new:
                self._kept[key] = whole_storage(target), whole_storage(target).clone()
        with eager.with_conjugation():
            results = overload(*args, **kwargs)
        operands = filter(is_plain, ops.tensors_in([args, list(kwargs.values())]))
        old = set() if op.kind is ops.Kind.LITERAL else set(map(core.storage_address, operands))
        for result in filter(is_plain, ops.tensors_in(results)):
            if core.storage_address(result) not in old:
                self._new.add(result.untyped_storage())
        return results


class Rehearsal:
    """It starts with two eager calls, since the first may set up state that later ones write."""

    def __init__(
        self, original: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        self._args, self._kwargs = args, kwargs
        self._kept: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        self._leaves: Tensors | None = None
        module = getattr(original, "__self__", original)
        known = [*_tensors_in(args, "arguments"), *_tensors_in(kwargs, "arguments")]
        if isinstance(module, torch.nn.Module):
            known += [*module.named_parameters(), *module.named_buffers()]
        self._names = {core.storage_address(x): name for name, x in known if is_plain(x)}
        for _ in range(2):
            self._leaves = None
            with self._undone(), under(_Keeper(self._kept)):
                self._call(original)

    def run(
        self,
        function: Callable[..., Any],
        read: Callable[[torch.Tensor], torch.Tensor] = torch.clone,
    ) -> Tensors:
        """What `read` makes of the results, the written tensors and the gradients, by name."""
        with self._undone():
            results, gradients = self._call(function)
            written = {
                f"what it writes to {self._name(x, k)}": x
                for k, (x, _) in enumerate(self._kept.values())
            }
            return {
                name: read(x.detach().to_dense())
                for name, x in (results | written | gradients).items()
            }

    def settle(self, compiled: Callable[..., Any]) -> Tensors:
        """Runs until a call needs no recording and no compiling."""

        def work() -> list[int]:
            return [stats.stats()[name] for name in ("eager_runs", "programs")]

        for _ in range(_MOST_CALLS_TO_SETTLE):
            before, values = work(), self.run(compiled)
            if work() == before:
                break
        return values

    def _name(self, tensor: torch.Tensor, position: int) -> str:
        known = is_plain(tensor) and self._names.get(core.storage_address(tensor))
        return known or f"tensor {position}, of shape {list(tensor.shape)}"

    @contextlib.contextmanager
    def _undone(self) -> Iterator[None]:
        gpus = torch.cuda.default_generators if torch.cuda.is_initialized() else ()
        generators = draws.Snapshot([torch.default_generator, *gpus])
        try:
            yield
        finally:
            generators.restore()
            with core.without_modes():
                for tensor, content in self._kept.values():
                    tensor.untyped_storage().copy_(content.untyped_storage())

    def _call(self, function: Callable[..., Any]) -> tuple[Tensors, Tensors]:
        results = dict(_tensors_in(function(*self._args, **self._kwargs), "the result"))
        roots = [x for x in results.values() if x.grad_fn]
        # A loss among them is what the user would differentiate.
        roots = [x for x in roots if x.ndim == 0] or roots
        if self._leaves is None:
            leaves = enumerate(_leaves_under(roots))
            self._leaves = {f"the gradient of {self._name(x, k)}": x for k, x in leaves}
        if not (roots and self._leaves):
            return results, {}
        generator = torch.Generator().manual_seed(0)
        seeds = [torch.randn(x.shape, generator=generator, device="cpu").to(x) for x in roots]
        gradients = torch.autograd.grad(
            roots, list(self._leaves.values()), seeds, retain_graph=True, materialize_grads=True
        )
        return results, dict(zip(self._leaves, gradients, strict=True))
