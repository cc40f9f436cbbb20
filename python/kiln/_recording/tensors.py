"""The tensors among a call's arguments and state, and what the call does to them unseen."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from kiln import _native
from kiln._base.errors import Refusal
from kiln._private import autograd, core, eager
from kiln._private.natives import without_overrides
from kiln._programs import host


class _Before(NamedTuple):
    tensor: torch.Tensor
    address: int
    version: int
    grad_fn: Any
    grad: torch.Tensor | None


def _has_own_memory(value: Any) -> bool:
    cls = type(value)
    return cls in host.TENSOR_TYPES or (
        issubclass(cls, torch.Tensor) and not eager.dispatches_itself(value)
    )


def can_be_argument(tensor: torch.Tensor) -> bool:
    with without_overrides():
        return is_recordable(tensor) or eager.dispatches_itself(tensor)


def is_recordable(value: Any) -> bool:
    return (
        _has_own_memory(value)
        and eager.has_storage(value)
        and core.is_plain_tensor(value)
        and (value.is_cpu or value.is_cuda)
    )


def _address(tensor: torch.Tensor) -> int:
    is_plain = _has_own_memory(tensor) and eager.has_storage(tensor)
    return tensor.data_ptr() if is_plain else 0


class Tensors:
    """Each becomes an input of the trace when an op first uses it. So does its `.grad`.

    Some are of subclasses, whose own code must not run for Kiln's questions.
    """

    def __init__(self, recorder: _native.Recorder) -> None:
        self._recorder = recorder
        self.before: dict[int, _Before] = {}
        self.grad_owners: dict[int, torch.Tensor] = {}  # by the id of the `.grad`
        self._stable: set[int] = set()

    def add(self, tensor: torch.Tensor, is_stable: bool = True) -> None:
        if id(tensor) in self.before:
            return
        with without_overrides():
            grad = tensor.grad if tensor.is_leaf else None
            self.before[id(tensor)] = _Before(
                tensor, _address(tensor), eager.version_of(tensor), tensor.grad_fn, grad
            )
        self._recorder.unmet[id(tensor)] = is_stable
        if is_stable:
            self._stable.add(id(tensor))
        if grad is not None and id(grad) not in self.before:
            self.grad_owners[id(grad)] = tensor
            self.add(grad, is_stable=False)

    def is_stable(self, tensor: torch.Tensor) -> bool:
        return id(tensor) in self._stable

    def have_moved(self) -> bool:
        """As by an assignment to `.data`."""
        with without_overrides():
            return any(_address(old.tensor) != old.address for old in self.before.values())

    def are_written(self) -> bool:
        with without_overrides():
            return any(eager.version_of(old.tensor) != old.version for old in self.before.values())

    def with_new_grads(self) -> list[torch.Tensor]:
        olds = self.before.values()
        with without_overrides():
            return [x.tensor for x in olds if x.tensor.is_leaf and x.tensor.grad is not x.grad]

    def restore_grads(self) -> None:
        for tensor in self.with_new_grads():
            tensor.grad = self.before[id(tensor)].grad

    def with_new_versions(self, inputs: Sequence[torch.Tensor]) -> list[int]:
        changed = [
            k for k, x in enumerate(inputs) if eager.version_of(x) != self.before[id(x)].version
        ]
        if any(inputs[k].grad_fn is not self.before[id(inputs[k])].grad_fn for k in changed):
            raise Refusal("it writes to an input in a way that autograd tracks")
        return changed

    def _unused(self) -> Iterator[torch.Tensor]:
        for key in list(self._recorder.unmet):
            tensor, address = self.before[key][:2]
            if address and is_recordable(tensor) and key not in self.grad_owners:
                yield tensor

    def declare_unused(self) -> None:
        """A custom Function may save a tensor that only its backward uses."""
        taken = {core.storage_address(tensor) for tensor in self._recorder.inputs}
        for tensor in self._unused():
            if core.storage_address(tensor) not in taken:
                taken.add(core.storage_address(tensor))
                self._recorder.are_views(tensor, ())

    def declare_on_storage_of(self, view: torch.Tensor) -> None:
        """cuDNN's recurrent layers reach their weights through the storage that those share."""
        for tensor in self._unused():
            if core.storage_address(tensor) == core.storage_address(view):
                self._recorder.are_views(tensor, ())

    def forget(self) -> None:
        self.before.clear()
        self.grad_owners.clear()
        self._recorder.inputs.clear()
        self._recorder.unmet.clear()


def describe_grads(types: _native.Types, owners: Sequence[torch.Tensor], grads: list[Any]) -> bytes:
    """What a call that reads or sets these tensors' `.grad` depends on."""
    facts = [(x.is_leaf, bool(autograd.hooks_of(x))) for x in owners]
    return _native.Arguments(types, (facts, grads), {}).key


def sharing(inputs: Sequence[torch.Tensor], groups: Sequence[Sequence[int]]) -> list[Any]:
    """How the inputs of each group lie in the storage of its first."""
    return [
        (
            core.storage_address(inputs[k]) == core.storage_address(inputs[first]),
            inputs[k].data_ptr() - inputs[first].data_ptr(),
        )
        for first, *others in groups
        for k in others
    ]
