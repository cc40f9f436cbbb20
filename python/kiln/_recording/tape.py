"""The dispatch mode that runs each op of a call, and tells the recorder of it."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch

from kiln import _native
from kiln._base import places
from kiln._base.errors import Abandoned, Complaint, Refusal
from kiln._private import core, eager, settings, symbolic
from kiln._programs import host
from kiln._recording import draws, effects, ops
from kiln._recording.blanks import Blanks
from kiln._recording.carried import CarriedSettings, UnderSettings
from kiln._recording.locator import Locator, running_modules
from kiln._recording.ops import Kind, Op
from kiln._recording.tensors import Tensors
from kiln._recording.undo import Undo
from kiln._symbolic import numbers
from kiln._symbolic.shells import Shells

_aten = torch.ops.aten
_GET_STATE = _native.OpTraits("python.generator_state", has_effect=True, is_optional=True)
_SWAP_STATE = _native.OpTraits("python.swap_generator_state", has_effect=True)
_MASKS = (torch.bool, torch.uint8)


class Tape(eager.Mode):
    """After a refusal it only runs ops, since the user's function must run to its end."""

    def __init__(self, locator: Locator) -> None:
        self.locator = locator
        self.recorder = _native.Recorder(host)
        self.tensors = Tensors(self.recorder)
        self.blanks = Blanks()
        self.literals: list[torch.Tensor] = []
        self.refusal: Complaint | None = None
        # The ids of the modules that were running at that moment.
        self.refusing_modules: set[int] = set()
        self.generators: set[torch.Generator] = set()
        self.depends_on_offsets = False
        self.is_all_pointwise = True
        self.has_subclass_ops = False
        # Of values and of sizes from data.
        self.has_checks = self.checks_after_effect = False
        # The first custom op, whose effects cannot be taken back.
        self.effect = ""
        self.settings = CarriedSettings()
        # Told of the operands and the result of each addition.
        self.on_sum: Callable[[Any, Any, torch.Tensor], None] | None = None
        # Whether it has read a number or a size from data; and one of the kinds that seldom recur.
        self.reads_data = self.reads_changing_data = False
        # These two are set while there are stand-ins, the second only during the call itself.
        self.shells: Shells | None = None
        self.undo: Undo | None = None
        # Where a symbol was first held to one value.
        self.line_of_pin = ""
        # An op on symbolic sizes whose gradient may need plain ones.
        self.unruled_gradient = ""
        self._new_shells: list[torch.Tensor] = []
        self._callers_modes: settings.Values = ()
        self._is_paused = False
        self._untraced_lines: list[str] = []
        self._states_before_draws: list[torch.Tensor] = []

    def refuse(self, refusal: Refusal, may_pass: bool = False) -> None:
        if self.refusal is None:
            lines = self._untraced_lines
            is_known = 0 <= refusal.untraced < len(lines)
            line = refusal.line or (lines[refusal.untraced] if is_known else places.current_line())
            self.refusal = Complaint(str(refusal), line, may_pass)
            self.refusing_modules = set(map(id, running_modules()))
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
        was_paused, self._is_paused = self._is_paused, True
        try:
            yield
        finally:
            self._is_paused = was_paused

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

    def __torch_dispatch__(
        self,
        overload: Any,
        types: Any,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        if types and any(map(eager.has_own_dispatch, types)):
            # The subclass turns it into ops on plain tensors, which come back here.
            self.has_subclass_ops = True
            return NotImplemented
        if self.shells is None:
            return self._dispatch(overload, args, kwargs or {})
        if overload in symbolic.SIZE_QUERIES:
            self.shells.pin(args[0])
            return self.shells.run(overload, args, kwargs or {})
        results = self._dispatch(overload, args, kwargs or {})
        self.shells.show_symbols(self._new_shells)
        self._new_shells.clear()
        self.note_pins()
        return results

    def note_pins(self) -> None:
        if not self.line_of_pin and self.recorder.following.pinned_count:
            self.line_of_pin = places.current_line()

    def _dispatch(self, overload: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if not isinstance(overload, core.OpOverload):
            self.refuse(Refusal(f"it uses the higher-order op {overload.name()}"))
        try:
            # A subclass may be asked for its layout or its device by an op that only Python has.
            is_real = isinstance(overload, core.OpOverload) and overload.namespace != "prim"
            op = ops.describe(overload) if is_real else None
            if op and op.is_opaque:
                self._callers_modes = settings.callers_modes(overload.name())
            if op and not (self.refusal or self._is_paused):
                self.recorder.set_place(self.locator.here())
                results = self._record(op, args, kwargs)
                if self.on_sum and overload is _aten.add.Tensor:
                    self.on_sum(args[0], args[1], results)
                return results
            if op and op.written and self.undo:
                self._back_up(op.targets(op.arguments(args, kwargs)))
            if op and op.is_opaque:
                return self._run(op, op.arguments(args, kwargs))
            with eager.with_conjugation():
                return self._call(overload, args, kwargs)
        except BaseException as error:
            reason = f"it catches an error from {overload}"
            self.refuse(Refusal(reason), may_pass=not isinstance(error, Exception))
            raise

    def _call(self, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        return self.shells.run(function, args, kwargs) if self.shells else function(*args, **kwargs)

    def _run(self, op: Op, arguments: tuple[Any, ...]) -> Any:
        if not op.is_opaque:
            return self._call(op.spread, arguments, {})
        results = self._call(
            lambda *plain: op.run_as_in_eager(plain, self._callers_modes), arguments, {}
        )
        if self.undo:
            outcome = [*op.own_results(results), *op.targets(arguments)] if op.written else results
            self._call(self.undo.log.add, (outcome,), {})
        return results

    def _back_up(self, targets: list[torch.Tensor]) -> None:
        for target in targets if self.undo else ():
            if self.undo and self.recorder.input_under(target) is not None:
                self._call(self.undo.before_write, (target,), {})

    def _take_shapes(self, op: Op, arguments: tuple[Any, ...], results: Any) -> Any:
        """The results, with stand-ins for the numbers among them."""
        assert self.shells is not None
        shaped = self.recorder.shaped
        while shaped:
            tensor, geometry = shaped.pop()
            if tensor is None:
                return numbers.number_for(geometry)
            self.shells.add(tensor, geometry)
            self._new_shells.append(tensor)
        if op.returns_lengths:
            return (*results[:4], arguments[0].size(2), arguments[1].size(2), *results[6:])
        return results

    def _record(self, op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        kind = op.kind
        self.depends_on_offsets |= op.takes_offset
        if kind is Kind.VIEW:
            return self._view(op, args, kwargs)
        if kind is Kind.IGNORED:
            self._pin(() if op.name == "_has_compatible_shallow_copy_type" else args)
            return self._call(op.call, args, kwargs)
        if kind is Kind.LITERAL:
            return self._literal(args[0])
        if op.decomposition:
            return _native.call_within([eager.entering(self)], op.decomposition, args, kwargs)
        self.is_all_pointwise &= op.signature.is_pointwise
        arguments = op.arguments(args, kwargs)
        if op.returns_list:
            self._pin(arguments)
        self.tell(self.blanks.use, arguments)
        if op.allocates and kind is Kind.FUNCTIONAL:
            made = self._add(op, arguments, self._call(op.call, args, kwargs))
            self.blanks.add(made)
            return made
        if kind is Kind.BATCH_NORM:
            return self._batch_norm(op, arguments)
        if op.may_draw and op.signature.has_effect(args, kwargs):
            return self._draw(op, arguments)
        if op.is_lowered:
            return self._add(op, arguments, self._call(op.call, args, kwargs))
        with eager.with_conjugation():
            return self._compute(op, arguments)

    def _pin(self, arguments: Any) -> None:
        if self.shells:
            for tensor in ops.tensors_in(arguments):
                self.shells.pin(tensor)

    def _compute(self, op: Op, arguments: tuple[Any, ...], is_draw: bool = False) -> Any:
        if op.written:
            return self._mutation(op, arguments, is_draw)
        return self._add(op, arguments, self._run(op, arguments), is_draw)

    def _add(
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
        carried = self.settings.of(op, arguments) + (self._callers_modes if op.is_opaque else ())
        function: Any = op.on_copies if op.written else op.spread if carried else op.overload
        if carried:
            function = UnderSettings(function, carried)
        if op.is_opaque:
            function = effects.Logged(function)
        traits = op.traits(is_draw, sized_by_data, pins or bool(carried))
        checks = self.tell(self.recorder.add, traits, function, arguments, results, targets)
        if checks and (sized_by_data or not ops.tensors_in([results, targets])):
            self.has_checks = True
            self.reads_data |= type(results) is not bool
            self.reads_changing_data |= sized_by_data or type(results) is float
            self.checks_after_effect |= bool(self.effect)
        elif (
            checks
            and self.shells
            and not (op.is_custom or symbolic.has_symbolic_gradient(op.name))
            and torch.is_grad_enabled()
            and any(x.requires_grad for x in ops.tensors_in(arguments))
        ):
            self.unruled_gradient = op.signature.name
        if op.is_custom:
            self.effect = self.effect or op.signature.name
        return self._take_shapes(op, arguments, results) if self.shells else results

    def _add_as(
        self, overload: core.OpOverload, arguments: tuple[Any, ...], results: Any, targets: Any = ()
    ) -> None:
        op = ops.describe(overload)
        self._add(op, op.arguments(arguments, {}), results, targets=targets)

    def _add_made(
        self, overload: core.OpOverload, arguments: tuple[Any, ...], tensor: torch.Tensor
    ) -> None:
        """As the result of a factory."""
        op = ops.describe(overload)
        self._add(
            op, op.arguments(arguments, {"dtype": tensor.dtype, "device": tensor.device}), tensor
        )

    def _add_empty(self, tensor: torch.Tensor) -> None:
        self._add_made(_aten.empty_strided.default, (tensor.shape, tensor.stride()), tensor)

    def _view(self, op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        source = args[0]
        if source.is_meta:
            return op.call(*args, **kwargs)
        was_empty = op.written and not source.numel()
        if op.written:
            self.tell(self.recorder.are_views, args, ())
            self._check_can_reshape(op, args)
        results = self._call(op.call, args, kwargs)
        if self.shells:
            arguments = op.arguments(args, kwargs)
            self.tell(self.recorder.add_view, op.traits(), arguments, results)
            self._take_shapes(op, arguments, results)
        if op.name == "set_":
            self.tell(self.tensors.declare_on_storage_of, source)
        if self.tell(self.recorder.are_views, () if op.written else args, results) is not False:
            return results
        if not op.written:
            self._add(op, op.arguments(args, kwargs), results)
        elif was_empty and op.name.startswith("resize"):
            self._add_empty(source)
        else:
            self.refuse(Refusal(f"it changes a tensor's storage with {op.signature.name}"))
        return results

    def _check_can_reshape(self, op: Op, args: tuple[Any, ...]) -> None:
        if not self.undo or op.name == "detach_":
            return
        changes_storage = op.name.startswith(("set_", "resize")) and any(
            x in (self.shells or ()) for x in ops.tensors_in(args)
        )
        if changes_storage or self.recorder.input_under(args[0]) is not None:
            raise Abandoned(f"it changes a tensor with {op.signature.name}")

    def _literal(self, tensor: torch.Tensor) -> torch.Tensor:
        if tensor.is_meta:
            return tensor
        if not tensor.numel():
            self._add_empty(tensor)
        elif tensor.numel() == 1 and tensor.dtype in host.DTYPES:
            self._add_made(_aten.full.default, (tensor.shape, tensor.item()), tensor)
        else:
            kept = tensor.clone()
            self.tell(
                self.recorder.add_outsider, kept, _native.Provenance.LITERAL, len(self.literals)
            )
            self.literals.append(kept)
            self._add_as(_aten.clone.default, (kept,), tensor)
        return tensor

    def _batch_norm(self, op: Op, arguments: tuple[Any, ...]) -> Any:
        running = ops.tensors_in(arguments[3:5]) if arguments[5] else []
        self._back_up(running)
        results = self._run(op, arguments)
        if len(running) == 1:
            self.refuse(Refusal("its batch norm has only one running statistic"))
        functional = (
            _aten._native_batch_norm_legit_functional if running else _aten.native_batch_norm
        )
        self._add_as(functional.default, arguments, results[:3], running)
        for reserve in results[3:]:
            self._add_empty(reserve)
        return results

    def _draw(self, op: Op, arguments: tuple[Any, ...]) -> Any:
        generator = draws.generator_of(op, arguments)
        self.generators.add(generator)
        before = generator.get_state()
        if self.undo:
            self.undo.before_draw(generator, before)
        earlier = self._states_before_draws if places.is_in_checkpointing() else []
        repeated = next((state for state in reversed(earlier) if state.equal(before)), None)
        add = self.recorder.add
        if repeated is None:
            self.tell(add, _GET_STATE, torch.Generator.get_state, (generator,), before, ())
        else:
            self.tell(add, _SWAP_STATE, draws.swap_state, (generator, repeated), before, ())
        results = self._compute(op, arguments, is_draw=True)
        if repeated is not None:
            self.tell(add, _SWAP_STATE, draws.swap_state, (generator, before), None, ())
        elif not before.equal(generator.get_state()):
            self._states_before_draws.append(before)
        return results

    def _mutation(self, op: Op, arguments: tuple[Any, ...], is_draw: bool) -> Any:
        targets = op.targets(arguments)
        if any(target.is_meta for target in targets):
            return op.run(arguments)
        self._back_up(targets)
        sized = [(target, target.shape) for target in targets if target.numel()]
        results = self._write(op, arguments, targets, is_draw)
        if any(target.shape != shape for target, shape in sized):
            self.refuse(Refusal(f"{op.signature.name} resizes a tensor"))
        return results

    def _write(
        self, op: Op, arguments: tuple[Any, ...], targets: list[torch.Tensor], is_draw: bool
    ) -> Any:
        self.tell(self.recorder.are_views, arguments, ())
        twin, operands = op.twin, ops.tensors_in(arguments)
        if twin and op.written == [0] and self._is_computed_in_its_own_type(op, targets, operands):
            results = self._run(op, arguments)
            self._add(twin, arguments, None, targets=targets)
            return results
        values = self._run_twin(op, arguments, targets)
        empties = [target for target in targets if not target.numel()]
        results = self._run(op, arguments)
        for target in empties:
            if target.numel():
                self._add_empty(target)
        if values is not None:
            for target, value in zip(targets, values, strict=True):
                self._add_as(_aten.copy.default, (target, value), None, [target])
            return results
        storages = (
            [core.storage_address(x) for x in operands] if op.is_custom and not self.refusal else []
        )
        if storages and any(storages.count(core.storage_address(x)) > 1 for x in targets):
            self.refuse(Refusal(f"{op.signature.name} writes to memory that it is given twice"))
        self._add(op, arguments, op.own_results(results), is_draw, targets)
        return results

    @staticmethod
    def _is_computed_in_its_own_type(
        op: Op, targets: list[torch.Tensor], operands: list[torch.Tensor]
    ) -> bool:
        dtypes = {tensor.dtype for tensor in (targets if op.name == "copy_" else operands)}
        return len(dtypes) == 1 and dtypes.pop() in host.DTYPES

    def _run_twin(
        self, op: Op, arguments: tuple[Any, ...], targets: list[torch.Tensor]
    ) -> list[torch.Tensor] | None:
        """Runs and records the functional op, which shows the type that its results have."""
        twin = op.twin
        if twin is None:
            return None
        own = tuple(
            value for value, p in zip(arguments, op.parameters, strict=True) if not p.is_out
        )
        try:
            results = self._run(twin, own)
        except (RuntimeError, IndexError):  # the op itself will say what is wrong
            return None
        values = ops.tensors_in(results)
        # To a reduction, the type of `out` is also the type to compute in.
        may_cast = twin.signature.is_pointwise or op.written == [0]
        if len(values) != len(targets) or not (
            may_cast or all(a.dtype == b.dtype for a, b in zip(values, targets, strict=True))
        ):
            return None
        self._add(twin, own, results)
        return values


# A backward pass may be recorded while Dynamo is watching for frames.
eager.hide_from_dynamo(Tape.__torch_dispatch__.__code__)
