"""The dispatch mode that runs each op of a call, and puts it on a tape as its kind requires."""

from collections.abc import Callable
from typing import Any

import torch

from kiln import _native
from kiln._base import places
from kiln._base.errors import Abandoned, Refusal
from kiln._private import core, distributed, eager, settings, symbolic
from kiln._programs import host
from kiln._recording import complex_numbers, draws, masks, ops
from kiln._recording.mutations import record_mutation
from kiln._recording.ops import Kind, Op
from kiln._recording.tape import Tape

_aten = torch.ops.aten
_GET_STATE = _native.OpTraits("python.generator_state", has_effect=True, is_optional=True)
_SWAP_STATE = _native.OpTraits("python.swap_generator_state", has_effect=True)


class TapeMode(eager.Mode):
    """After a refusal it only runs ops, since the user's function must run to its end."""

    def __init__(self, tape: Tape) -> None:
        self._tape = tape

    def ignore_compile_internals(self) -> bool:
        return self._tape.refusal is not None

    def __torch_dispatch__(
        self,
        overload: Any,
        types: Any,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        tape = self._tape
        if eager.fake_mode() is not None:
            return overload(*args, **kwargs or {})
        if types and any(map(eager.has_own_dispatch, types)):
            # The subclass turns it into ops on plain tensors, which come back here.
            tape.has_subclass_ops = True
            if tape.shells and torch.is_grad_enabled():
                self._note_subclass_gradients(args)
            return NotImplemented
        if tape.shells is None:
            return self._dispatch(overload, args, kwargs or {})
        if overload in symbolic.SIZE_QUERIES:
            tape.shells.pin(args[0])
            return tape.shells.run(overload, args, kwargs or {})
        results = self._dispatch(overload, args, kwargs or {})
        tape.shells.show_symbols(tape.new_shells)
        tape.new_shells.clear()
        tape.note_pins()
        return results

    def _note_subclass_gradients(self, args: Any) -> None:
        """A replay would make such a gradient with the sizes that it was recorded with."""
        for tensor in ops.tensors_in(args):
            if eager.dispatches_itself(tensor) and eager.requires_grad(tensor):
                self._tape.unruled_gradient = f"a {type(tensor).__name__}"

    def _dispatch(self, overload: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        tape = self._tape
        if not isinstance(overload, core.OpOverload):
            tape.refuse(Refusal(f"it uses the higher-order op {overload.name()}"))
        try:
            # A subclass may be asked for its layout or its device by an op that only Python has.
            is_real = isinstance(overload, core.OpOverload) and overload.namespace != "prim"
            op = ops.describe(overload) if is_real else None
            if op and op.is_opaque:
                tape.callers_modes = settings.callers_modes(overload.name())
            if op and not (tape.refusal or tape.is_paused):
                tape.recorder.set_place(tape.locator.here())
                results = self._record(op, args, kwargs)
                if tape.on_sum and overload is _aten.add.Tensor:
                    tape.on_sum(args[0], args[1], results)
                return results
            if op and op.written and tape.undo:
                tape.back_up(op.targets(op.arguments(args, kwargs)))
            if op and op.is_opaque:
                return tape.run(op, op.arguments(args, kwargs))
            with eager.with_conjugation():
                return tape.call(overload, args, kwargs)
        except BaseException as error:
            if isinstance(error, Exception) and not tape.refusal:
                tape.error_of_op = f"{type(error).__name__}: {error}"
            reason = f"it catches an error from {overload}"
            tape.refuse(Refusal(reason), may_pass=not isinstance(error, Exception))
            raise

    def _record(self, op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        tape = self._tape
        kind = op.kind
        tape.depends_on_offsets |= op.takes_offset
        if kind is Kind.VIEW:
            return self._view(op, args, kwargs)
        if kind is Kind.IGNORED:
            self._pin(() if op.name == "_has_compatible_shallow_copy_type" else args)
            return tape.call(op.call, args, kwargs)
        if kind is Kind.LITERAL:
            return self._literal(args[0])
        if kind is Kind.WAIT:
            return self._wait(op, args[0])
        if op.is_distributed and op.is_opaque and not op.is_collective:
            tape.refuse(Refusal(f"it calls {op.signature.name}"))
        if op.decomposition and op.is_custom:
            return self._within(_native.call_observed, (op.decomposition, *args), kwargs)
        if op.decomposition:
            return self._within(op.decomposition, args, kwargs)
        if op.marks_block:
            tape.masks = masks.Masks()  # What one block has found, no other has.
        tape.is_all_pointwise &= op.signature.is_pointwise
        arguments = op.arguments(args, kwargs)
        if op.overload in masks.OVERLOADS and masks.are_worth_replacing(arguments):
            return self._by_positions(op, arguments)
        if op.overload in complex_numbers.OVERLOADS and (
            formula := complex_numbers.formula_for(op.overload, arguments)
        ):
            return self._by_parts(op, arguments, formula)
        if op.returns_list:
            self._pin(arguments)
        tape.tell(tape.blanks.use, arguments)
        if op.allocates and kind is Kind.FUNCTIONAL:
            made = tape.add(op, arguments, tape.call(op.call, args, kwargs))
            tape.blanks.add(made)
            return made
        if kind is Kind.BATCH_NORM:
            return self._batch_norm(op, arguments)
        if op.may_draw and op.signature.has_effect(args, kwargs):
            return self._draw(op, arguments)
        if op.is_lowered:
            return tape.add(op, arguments, tape.call(op.call, args, kwargs))
        with eager.with_conjugation():
            return self._compute(op, arguments)

    def _within(self, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        """Records the ops that the function calls, in place of the one that has come."""
        return _native.call_within([eager.entering(self)], function, args, kwargs)

    def _by_positions(self, op: Op, arguments: tuple[Any, ...]) -> Any:
        source, indices, *rest = arguments
        places = self._tape.call(masks.places_of, (indices,), {})
        positions = self._within(self._tape.masks.replaced, (indices, places), {})
        return self._within(op.spread, (source, positions, *rest), {})

    def _by_parts(self, op: Op, arguments: tuple[Any, ...], formula: Callable[..., Any]) -> Any:
        """The call still goes on with eager's own values and strides."""
        with eager.with_conjugation():
            pairs = torch.view_as_real(self._tape.run(op, arguments))
        self._tape.add_as(_aten.clone.default, (self._within(formula, arguments, {}),), pairs)
        if self._tape.shells:
            self._tape.shells.show_symbols([pairs])
        return self._within(torch.view_as_complex, (pairs,), {})

    def _wait(self, op: Op, operand: Any) -> Any:
        """The call's own collectives have been waited for already."""
        tape, tensors = self._tape, ops.tensors_in(operand)
        tape.tell(tape.recorder.are_views, tensors, ())
        if any(tape.tell(tape.recorder.input_under, x) is not None for x in tensors):
            tape.refuse(Refusal("it waits for a collective that began before the call"))
            return tape.call(op.call, (operand,), {})
        alias = ops.describe(_aten.alias.default)
        views = [self._view(alias, (tensor,), {}) for tensor in tensors]
        return views[0] if isinstance(operand, torch.Tensor) else views

    def _pin(self, arguments: Any) -> None:
        if self._tape.shells:
            for tensor in ops.tensors_in(arguments):
                self._tape.shells.pin(tensor)

    def _compute(self, op: Op, arguments: tuple[Any, ...], is_draw: bool = False) -> Any:
        tape = self._tape
        if op.written:
            return record_mutation(tape, op, arguments, is_draw)
        return tape.add(op, arguments, tape.run(op, arguments), is_draw)

    def _view(self, op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        tape = self._tape
        source = args[0]
        if source.is_meta:
            return op.call(*args, **kwargs)
        was_empty = op.written and not tape.plain_shape(source).numel()
        if op.written:
            tape.tell(tape.recorder.are_views, args, ())
            self._check_can_reshape(op, args)
        results = tape.call(op.call, args, kwargs)
        if tape.shells:
            arguments = op.arguments(args, kwargs)
            tape.tell(tape.recorder.add_view, op.traits(), arguments, results)
            tape.take_shapes(op, arguments, results)
        if op.name == "set_":
            tape.tell(tape.tensors.declare_on_storage_of, source)
        if tape.tell(tape.recorder.are_views, () if op.written else args, results) is not False:
            return results
        if not op.written:
            tape.add(op, op.arguments(args, kwargs), results)
        elif was_empty and op.name.startswith("resize"):
            tape.add_empty(source)
        else:
            tape.refuse(Refusal(f"it changes a tensor's storage with {op.signature.name}"))
        return results

    def _check_can_reshape(self, op: Op, args: tuple[Any, ...]) -> None:
        tape = self._tape
        if not tape.undo or op.name == "detach_":
            return
        changes_storage = op.name.startswith(("set_", "resize")) and any(
            x in (tape.shells or ()) for x in ops.tensors_in(args)
        )
        if changes_storage or tape.recorder.input_under(args[0]) is not None:
            raise Abandoned(f"it changes a tensor with {op.signature.name}")

    def _literal(self, tensor: torch.Tensor) -> torch.Tensor:
        tape = self._tape
        if tensor.is_meta:
            return tensor
        if not tensor.numel():
            tape.add_empty(tensor)
        elif tensor.numel() == 1 and tensor.dtype in host.DTYPES:
            tape.add_made(_aten.full.default, (tensor.shape, tensor.item()), tensor)
        else:
            kept = tensor.clone()
            tape.tell(
                tape.recorder.add_outsider, kept, _native.Provenance.LITERAL, len(tape.literals)
            )
            tape.literals.append(kept)
            tape.add_as(_aten.clone.default, (kept,), tensor)
        return tensor

    def _batch_norm(self, op: Op, arguments: tuple[Any, ...]) -> Any:
        tape = self._tape
        running = ops.tensors_in(arguments[3:5]) if arguments[5] else []
        tape.back_up(running)
        results = tape.run(op, arguments)
        if len(running) == 1:
            tape.refuse(Refusal("its batch norm has only one running statistic"))
        functional = (
            _aten._native_batch_norm_legit_functional if running else _aten.native_batch_norm
        )
        tape.add_as(functional.default, arguments, results[:3], running)
        for reserve in results[3:]:
            tape.add_empty(reserve)
        return results

    def _draw(self, op: Op, arguments: tuple[Any, ...]) -> Any:
        tape = self._tape
        if tape.has_subclass_ops and distributed.has_own_generator():
            tape.refuse(Refusal("it draws random numbers while DTensor steers the generator"))
        generator = draws.generator_of(op, arguments)
        tape.generators.add(generator)
        before = generator.get_state()
        if tape.undo:
            tape.undo.before_draw(generator, before)
        earlier = tape.states_before_draws if places.is_in_checkpointing() else []
        repeated = next((state for state in reversed(earlier) if state.equal(before)), None)
        add = tape.recorder.add
        if repeated is None:
            tape.tell(add, _GET_STATE, torch.Generator.get_state, (generator,), before, ())
        else:
            tape.tell(add, _SWAP_STATE, draws.swap_state, (generator, repeated), before, ())
        results = self._compute(op, arguments, is_draw=True)
        if repeated is not None:
            tape.tell(add, _SWAP_STATE, draws.swap_state, (generator, before), None, ())
        elif not before.equal(generator.get_state()):
            tape.states_before_draws.append(before)
        return results


# A backward pass may be recorded while Dynamo is watching for frames.
eager.hide_from_dynamo(TapeMode.__torch_dispatch__.__code__)
