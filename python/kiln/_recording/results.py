"""Where each tensor of a result comes from: a program, an input, or a view of either."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from kiln import _native
from kiln._base.errors import Refusal
from kiln._private import eager
from kiln._recording.template import Template


class _View(NamedTuple):
    sizes: Sequence[int]
    strides: Sequence[int]
    distance: int
    detaches: bool


class _Source(NamedTuple):
    is_output: bool  # or else one of the objects that the guards pick
    position: int
    view: _View | None = None


def _is_plain_view_of(view: torch.Tensor, base: torch.Tensor) -> bool:
    """Whether as_strided on the base would give it the gradient that eager does."""
    node: Any = view.grad_fn
    while node is not base.grad_fn and getattr(node, "variable", None) is not base:
        if node is None or eager.is_written_in_python(node) or len(node.next_functions) != 1:
            return False
        node = node.next_functions[0][0]
    return all(stride or size == 1 for size, stride in zip(base.shape, base.stride(), strict=True))


def _view(tensor: torch.Tensor, base: torch.Tensor) -> _View:
    distance = int(tensor.storage_offset() - base.storage_offset())
    detaches = base.requires_grad and not tensor.requires_grad
    return _View(tensor.shape, tensor.stride(), distance, detaches)


class Results:
    """It adds to `needed` those of the `known` objects that building a result takes."""

    def __init__(
        self,
        result: Any,
        known: Mapping[int, Any],
        needed: list[Any],
        recorder: _native.Recorder,
    ) -> None:
        def pick(value: Any) -> int:
            needed.append(value)
            return len(needed) - 1

        template = Template(result, known)
        self._build = template.build
        # What the program must return. The recording takes these away.
        self.outputs: list[torch.Tensor] = []
        fresh = [x for x in template.leaves if id(x) not in known]
        bases = Counter(
            id(x if eager.base_of(x) is None else eager.base_of(x)) for x in fresh if x.grad_fn
        )
        self._sources = [
            _Source(False, pick(leaf))
            if id(leaf) in known
            else self._source(leaf, pick, recorder, bases)
            for leaf in template.leaves
        ]
        template.leaves.clear()
        self.output_count = len(self.outputs)
        self.is_one_output = isinstance(result, torch.Tensor) and self._sources == [
            _Source(True, 0)
        ]

    def locate(self, positions: Sequence[int]) -> None:
        """Where the guards will put each of the objects that are needed."""
        self._sources = [
            source if source.is_output else source._replace(position=positions[source.position])
            for source in self._sources
        ]

    def _output(self, tensor: torch.Tensor) -> int:
        if not any(tensor is other for other in self.outputs):
            self.outputs.append(tensor)
        return next(k for k, other in enumerate(self.outputs) if other is tensor)

    def _source(
        self,
        tensor: torch.Tensor,
        pick: Callable[[Any], int],
        recorder: _native.Recorder,
        bases: Counter[int],
    ) -> _Source:
        under = recorder.input_under(tensor)
        is_new_leaf = (
            tensor.requires_grad
            and tensor.grad_fn is None
            and (under is None or torch.is_grad_enabled())
        )
        if is_new_leaf or vars(tensor) or type(tensor) is not torch.Tensor:
            raise Refusal("it returns a new leaf that requires grad, or a tensor with attributes")
        if under is not None:
            base = recorder.inputs[under]
            if tensor.grad_fn and not _is_plain_view_of(tensor, base):
                raise Refusal("it returns a view of an input with a gradient of its own")
            return _Source(False, pick(base), _view(tensor, base))
        # Writing to one of several views must show in the gradients of the others.
        shared = eager.base_of(tensor)
        is_shared = shared is not None and bases[id(shared)] > 1 and shared.dtype == tensor.dtype
        if (
            shared is not None
            and is_shared
            and tensor.grad_fn
            and _is_plain_view_of(tensor, shared)
        ):
            return _Source(True, self._output(shared), _view(tensor, shared))
        return _Source(True, self._output(tensor))

    def build(self, outputs: Sequence[torch.Tensor], picked: Sequence[Any]) -> Any:
        leaves = []
        for is_output, position, view in self._sources:
            leaf = (outputs if is_output else picked)[position]
            if view:
                base = leaf.detach() if view.detaches else leaf
                leaf = base.as_strided(
                    view.sizes, view.strides, leaf.storage_offset() + view.distance
                )
            leaves.append(leaf)
        return self._build(leaves, {})
