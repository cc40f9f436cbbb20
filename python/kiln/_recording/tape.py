"""What a recording has learnt from the ops of a call, and its way to the native recorder."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from kiln import _native
from kiln._base import places
from kiln._base.errors import Abandoned, Complaint, Refusal
from kiln._private import core, settings, symbolic
from kiln._programs import host
from kiln._recording import any_data, collectives, effects, ops
from kiln._recording.blanks import Blanks
from kiln._recording.carried import CarriedSettings, UnderSettings
from kiln._recording.locator import Locator, running_modules
from kiln._recording.masks import Masks
from kiln._recording.ops import Op
from kiln._recording.tensors import Tensors
from kiln._recording.undo import Undo
from kiln._symbolic import numbers
from kiln._symbolic.shells import Shells

_aten = torch.ops.aten
_MASKS = (torch.bool, torch.uint8)


class Tape:
    def __init__(self, locator: Locator) -> None:
        self.locator = locator
        self.recorder = _native.Recorder(host)
        self.tensors = Tensors(self.recorder)
        self.blanks, self.masks = Blanks(), Masks()
        self.literals: list[torch.Tensor] = []
        self.refusal: Complaint | None = None
        # Set if that is because an op has raised this.
        self.error_of_op = ""
        # The ids of the modules that were running at that moment.
        self.refusing_modules: set[int] = set()
        # If the function is a graph: the node that was refused, or else the first that may be.
        self.refused_node: torch.fx.Node | None = None
        self.generators: set[torch.Generator] = set()
        self.depends_on_offsets = False
        self.is_all_pointwise = True
        self.has_subclass_ops = False
        # Whether a replay must check values or sizes that come from data.
        self.has_checks = self.checks_after_effect = False
        # The first custom op, whose effects cannot be taken back.
        self.effect = ""
        self.settings = CarriedSettings()
        # It is told of the operands and the result of each addition.
        self.on_sum: Callable[[Any, Any, torch.Tensor], None] | None = None
        self.on_custom_op: Callable[[], object] = tuple
        # Whether it has read a number or a size from data; and one of the kinds that seldom recur.
        self.reads_data = self.reads_changing_data = False
        # These two are set while there are stand-ins, the second only during the call itself.
        self.shells: Shells | None = None
        self.undo: Undo | None = None
        # Where a symbol was first held to one value.
        self.line_of_pin = ""
        # An op on symbolic sizes whose gradient may need plain ones.
        self.unruled_gradient = ""
        self.new_shells: list[torch.Tensor] = []
        self.callers_modes: settings.Values = ()
        self.is_paused = False
        # The second has ops that count give more than they find: see any_data.py.
        self.is_for_package = self.gives_ample_sizes = False
        self._untraced_lines: list[str] = []
        self.states_before_draws: list[torch.Tensor] = []

    def refuse(self, refusal: Refusal, may_pass: bool = False) -> None:
        if self.refusal is None:
            lines = self._untraced_lines
            is_known = 0 <= refusal.untraced < len(lines)
            line = refusal.line or (lines[refusal.untraced] if is_known else places.current_line())
            self.refusal = Complaint(str(refusal), line, may_pass)
            self.refusing_modules = set(map(id, running_modules()))
            self.refused_node = self.locator.running_node() or self.refused_node
        # What Kiln does not know must not be given a stand-in.
        if self.undo and not may_pass:
            raise Abandoned(str(refusal))
        if self.shells and not self.undo:
            self.shells.show_values(self.shells.alive())

    def begin_backward(self, on_sum: Callable[[Any, Any, torch.Tensor], None]) -> None:
        self.has_checks, self.effect, self.on_sum = False, "", on_sum
        self.settings.begin_backward()

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        was_paused, self.is_paused = self.is_paused, True
        try:
            yield
        finally:
            self.is_paused = was_paused

    def tell(self, method: Callable[..., Any], *arguments: Any) -> Any:
        """Calls a method of the recorder, unless something has been refused."""
        if self.refusal:
            return None
        try:
            return method(*arguments)
        except Refusal as refusal:
            self.refuse(refusal)
            return None
        finally:
            while len(self._untraced_lines) < self.recorder.untraced_count:
                self._untraced_lines.append(places.current_line())

    def note_pins(self) -> None:
        if not self.line_of_pin and self.recorder.following.pinned_count:
            self.line_of_pin = places.current_line()

    def call(self, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        return self.shells.run(function, args, kwargs) if self.shells else function(*args, **kwargs)

    def plain_shape(self, tensor: torch.Tensor) -> torch.Size:
        """As it is in this call. Looking at it adds no condition."""
        shape: torch.Size = self.call(torch.Tensor.size, (tensor,), {})
        return shape

    def run(self, op: Op, arguments: tuple[Any, ...]) -> Any:
        if self.gives_ample_sizes and op.has_sizes_from_data:
            return self.call(any_data.run_with_ample_sizes, (op, *arguments), {})
        if not op.is_opaque:
            return self.call(op.spread, arguments, {})
        results = self.call(
            lambda *plain: op.run_as_in_eager(plain, self.callers_modes), arguments, {}
        )
        if self.undo:
            outcome = [*op.own_results(results), *op.targets(arguments)] if op.written else results
            self.call(self.undo.log.add, (outcome,), {})
        return results

    def back_up(self, targets: list[torch.Tensor]) -> None:
        for target in targets if self.undo else ():
            if self.undo and self.recorder.input_under(target) is not None:
                self.call(self.undo.before_write, (target,), {})

    def take_shapes(self, op: Op, arguments: tuple[Any, ...], results: Any) -> Any:
        """The results, with stand-ins for the numbers among them."""
        assert self.shells is not None
        shaped = self.recorder.shaped
        while shaped:
            tensor, geometry = shaped.pop()
            if tensor is None:
                return numbers.number_for(geometry)
            self.shells.add(tensor, geometry)
            self.new_shells.append(tensor)
        if op.returns_lengths:
            return (*results[:4], arguments[0].size(2), arguments[1].size(2), *results[6:])
        return results

    def add(
        self,
        op: Op,
        arguments: tuple[Any, ...],
        results: Any,
        is_draw: bool = False,
        targets: list[torch.Tensor] | tuple[()] = (),
    ) -> Any:
        if type(results) is torch.Tensor and results.is_meta:
            return results
        sized_by_data = op.has_sizes_from_data and (
            op.name != "index" or any(x.dtype in _MASKS for x in ops.tensors_in(arguments[1]))
        )
        pins = "pin_memory" in op.signature.keywords and any(
            own.name == "pin_memory" and value
            for own, value in zip(op.parameters, arguments, strict=True)
        )
        carried = self.settings.of(op, arguments) + (self.callers_modes if op.is_opaque else ())
        function: Any = op.spread if carried else op.overload
        if op.written:
            function = op.on_copies
        if carried:
            function = UnderSettings(function, carried)
        if op.is_opaque:
            function = effects.Logged(function)
        oracle = None
        if self.is_for_package and self.shells:
            function = function if op.written else op.overload
            oracle = functools.partial(any_data.sizes_by_meta_kernel, op, arguments, self.shells)
        traits = op.traits(is_draw, sized_by_data, pins or bool(carried))
        operands = arguments
        if op.is_collective:
            ticket = collectives.new_ticket()
            self.tell(self.recorder.add, traits, collectives.Start(op), arguments, ticket, ())
            traits, function, operands = (
                collectives.FINISH,
                collectives.finish,
                (ticket, *arguments),
            )
        checks = self.tell(self.recorder.add, traits, function, operands, results, targets, oracle)
        if checks and (sized_by_data or not ops.tensors_in([results, targets])):
            self.has_checks = True
            self.reads_data |= type(results) is not bool
            self.reads_changing_data |= sized_by_data or type(results) is float
            self.checks_after_effect |= bool(self.effect)
        if (
            checks
            and self.shells
            and (sized_by_data or ops.tensors_in([results, targets]))
            and not (op.is_custom or symbolic.has_symbolic_gradient(op.name))
            and torch.is_grad_enabled()
            and any(x.requires_grad for x in ops.tensors_in(arguments))
        ):
            self.unruled_gradient = op.signature.name
        if op.is_custom:
            self.effect = self.effect or op.signature.name
            self.on_custom_op()
        return self.take_shapes(op, arguments, results) if self.shells else results

    def add_as(
        self, overload: core.OpOverload, arguments: tuple[Any, ...], results: Any, targets: Any = ()
    ) -> None:
        op = ops.describe(overload)
        self.add(op, op.arguments(arguments, {}), results, targets=targets)

    def add_made(
        self, overload: core.OpOverload, arguments: tuple[Any, ...], tensor: torch.Tensor
    ) -> None:
        """As the result of a factory."""
        op = ops.describe(overload)
        self.add(
            op, op.arguments(arguments, {"dtype": tensor.dtype, "device": tensor.device}), tensor
        )

    def add_empty(self, tensor: torch.Tensor) -> None:
        self.add_made(_aten.empty_strided.default, (tensor.shape, tensor.stride()), tensor)
