"""Where each tensor of a result comes from: a program, an input, or a view of either."""

from collections import Counter
from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from kiln import _native
from kiln._base.errors import Refusal
from kiln._private import autograd, core, eager
from kiln._recording import wrappers
from kiln._recording.template import Template
from kiln._symbolic import numbers, stand_ins
from kiln._symbolic.shells import Shells

Edge = tuple[Any, int]
_OUTPUT, _NUMBER, _PICKED = range(3)


class _Varying(int):
    """A number's position among a program's outputs, counted from the first that is no tensor."""


class _View(NamedTuple):
    sizes: Sequence[int]
    strides: Sequence[int]
    distance: int
    has_grad_fn: bool
    # It shares only memory and versions, as after `detach`.
    is_detached: bool

    def of(self, base: torch.Tensor, values: Sequence[Any]) -> torch.Tensor:
        sizes, strides, distance = self[:3]
        if values:
            sizes, strides, (distance,) = (
                [values[n] if type(n) is _Varying else n for n in own]
                for own in (sizes, strides, [distance])
            )
        with torch.set_grad_enabled(self.has_grad_fn):
            view = base.as_strided(sizes, strides, base.storage_offset() + distance)
        return view.detach() if self.is_detached else view


class _Source(NamedTuple):
    # Among the program's tensors, its numbers, or the objects that the guards pick.
    origin: int
    position: int
    view: _View | None = None


def _way_down(view: torch.Tensor, base: torch.Tensor) -> list[Edge] | None:
    """The edges between the two, if as_strided on the base gives the gradient that eager does."""
    edges: list[Edge] = [(view.grad_fn, view.output_nr)]
    while (node := edges[-1][0]) is not base.grad_fn and getattr(
        node, "variable", None
    ) is not base:
        is_custom = autograd.is_written_in_python(node) and not stand_ins.is_entry(node)
        if node is None or is_custom or len(node.next_functions) != 1:
            return None
        edges.append(node.next_functions[0])
    is_plain = all(step or size == 1 for size, step in zip(base.shape, base.stride(), strict=True))
    return edges[:-1] if is_plain else None


class Results:
    """It adds to `needed` those of the `known` objects that building a result takes."""

    def __init__(
        self,
        result: Any,
        known: Mapping[int, Any],
        needed: list[Any],
        recorder: _native.Recorder,
        originals: Mapping[int, Any],
    ) -> None:
        def pick(value: Any) -> int:
            needed.append(value)
            return len(needed) - 1

        template = Template(result, known, originals)
        self._build = template.build
        # What the program must return. The recording takes these away.
        self.outputs: list[torch.Tensor] = []
        self.numbers: list[_native.Number] = []
        # By the position of its first plain tensor: each subclass with a gradient, which the
        # recording takes away too; and how to make that from so many outputs.
        self.wrappers: dict[int, torch.Tensor] = {}
        self.wrappings: dict[int, tuple[wrappers.Wrapping, int]] = {}
        # For each view that is made again with a gradient, the way from it to its base.
        self._ways: list[list[Edge]] = []
        fresh = [x for x in template.leaves if id(x) not in known and type(x) is not _native.Number]
        bases = Counter(id(x if eager.base_of(x) is None else eager.base_of(x)) for x in fresh)
        self._sources = [
            _Source(_NUMBER, self._number(leaf))
            if type(leaf) is _native.Number
            else _Source(_PICKED, pick(leaf))
            if id(leaf) in known
            else self._source(leaf, pick, recorder, bases)
            for leaf in template.leaves
        ]
        template.leaves.clear()
        self.output_count = len(self.outputs)
        # The program's saved values follow these.
        self.count = self.output_count + len(self.numbers)
        self.is_one_output = (
            type(result) is torch.Tensor
            and not vars(result)
            and self._sources == [_Source(_OUTPUT, 0)]
        )
        storages = list(map(core.storage_address, self.outputs))
        # Outputs that a program may give as one object.
        self.twins = [k for k, address in enumerate(storages) if address in storages[:k]]
        is_ambient = torch.is_inference_mode_enabled()
        self.of_other_mode = [
            k for k, x in enumerate(self.outputs) if x.is_inference() != is_ambient
        ]

    def check_views(self, used_edges: Container[Edge]) -> None:
        """One that is made again hangs on its base, so no other result's gradient may cross it."""
        ways, self._ways = self._ways, []
        crossed = {edge for way in ways for edge in way[1:]}
        if any(way and (way[0] in used_edges or way[0] in crossed) for way in ways):
            raise Refusal("it returns a view that shares its base, and that another result uses")

    def locate(self, positions: Sequence[int]) -> None:
        """Where the guards will put each of the objects that are needed."""
        self._sources = [
            source
            if source.origin != _PICKED
            else source._replace(position=positions[source.position])
            for source in self._sources
        ]

    def _output(self, tensor: torch.Tensor) -> int:
        if not any(tensor is other for other in self.outputs):
            self.outputs.append(tensor)
        return next(k for k, other in enumerate(self.outputs) if other is tensor)

    def _number(self, node: _native.Number) -> int:
        self.numbers.append(node)
        return _Varying(len(self.numbers) - 1)

    def _view(self, tensor: torch.Tensor, base: torch.Tensor, shells: Shells) -> _View:
        def kept(number: Any) -> int:
            return self._number(number.node) if type(number) in numbers.TYPES else int(number)

        sizes, strides, offset = shells.geometry_of(tensor)
        distance = kept(offset - shells.geometry_of(base)[2])
        is_detached = eager.base_of(tensor) is None or (
            base.requires_grad and not tensor.requires_grad
        )
        has_grad_fn = tensor.grad_fn is not None
        return _View(
            [*map(kept, sizes)],
            [*map(kept, strides)],
            distance,
            has_grad_fn,
            is_detached and not has_grad_fn,
        )

    def _can_be_made_from(self, view: torch.Tensor, base: torch.Tensor) -> bool:
        if view.grad_fn is None:
            return True
        if (way := _way_down(view, base)) is not None:
            self._ways.append(way)
        return way is not None

    def _wrapper(
        self, tensor: torch.Tensor, recorder: _native.Recorder, bases: Counter[int]
    ) -> _Source:
        wrapping, plain = wrappers.take_apart_for_replay(tensor)
        is_of_input = any(recorder.input_under(part) is not None for part in plain)
        if is_of_input or bases[id(eager.base_of(tensor))] > 1:
            raise Refusal(f"it returns a {type(tensor).__name__} that is a view, with a gradient")
        first = len(self.outputs)
        self.outputs += [part.detach() for part in plain]
        self.wrappers[first], self.wrappings[first] = tensor, (wrapping, len(plain))
        return _Source(_OUTPUT, first)

    def _source(
        self,
        tensor: torch.Tensor,
        pick: Callable[[Any], int],
        recorder: _native.Recorder,
        bases: Counter[int],
    ) -> _Source:
        if eager.dispatches_itself(tensor):
            return self._wrapper(tensor, recorder, bases)
        under, shared = recorder.input_under(tensor), eager.base_of(tensor)
        shells = Shells(recorder.shells)
        # A view that is made under no_grad has its base's flag.
        is_made_again = under is not None or bases[id(shared)] > 1
        inherits = is_made_again and shared is not None and shared.requires_grad
        is_new_leaf = tensor.requires_grad and tensor.grad_fn is None and not inherits
        if is_new_leaf:
            raise Refusal("it returns a new leaf that requires grad")
        if under is not None:
            base = recorder.inputs[under]
            if not self._can_be_made_from(tensor, base):
                raise Refusal("it returns a view of an input with a gradient of its own")
            return _Source(_PICKED, pick(base), self._view(tensor, base, shells))
        if not tensor.untyped_storage().resizable():
            raise Refusal("it returns a tensor over memory that is not PyTorch's")
        # Writing to one of several views must show in the gradients of the others.
        is_shared = shared is not None and is_made_again and shared.dtype == tensor.dtype
        if shared is not None and is_shared and self._can_be_made_from(tensor, shared):
            return _Source(_OUTPUT, self._output(shared), self._view(tensor, shared, shells))
        return _Source(_OUTPUT, self._output(tensor))

    def build(self, outputs: Sequence[Any], picked: Sequence[Any]) -> Any:
        """`outputs` are the program's."""
        values = outputs[self.output_count : self.count]
        tables = outputs, values, picked
        leaves = []
        for origin, position, view in self._sources:
            leaf = tables[origin][position]
            leaves.append(view.of(leaf, values) if view else leaf)
        return self._build(leaves, {})
