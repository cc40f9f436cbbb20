"""What a recording does besides, when it has stand-ins: they must leave no trace on the call."""

from collections.abc import Sequence
from typing import Any

import torch

from kiln._base import places
from kiln._guards.changes import StateChange
from kiln._guards.state import State
from kiln._guards.variation import Found, Variation
from kiln._recording.tape import Tape
from kiln._recording.undo import Undo
from kiln._recording.writes import Changed
from kiln._symbolic import graphs
from kiln._symbolic.scrub import Scrubber
from kiln._symbolic.stand_ins import StandIns, is_entry

# Reentrant checkpointing runs its function without gradients first, and its rewrite does not.
_SHOW_GRAD_MODE = frozenset(("is_grad_enabled", "requires_grad", "grad_fn"))


def _place_of(change: StateChange) -> tuple[int, Any]:
    return id(change.container), None if isinstance(change.container, list) else change.key


class SymbolicRun:
    def __init__(self, tape: Tape, variation: Variation, found: Sequence[Found]) -> None:
        self.stand_ins, self.undo = StandIns(tape.recorder, found), Undo()
        self._tape, self._variation, self._found = tape, variation, found
        self._overwritten: list[tuple[Any, Any, Any]] = []
        tape.recorder.follow_symbols(*variation.follows)
        tape.shells = self.stand_ins.shells

    def call(self, function: Any, /, *args: Any) -> Any:
        """Once the stand-ins are in place."""
        self._tape.undo = self.undo
        try:
            return function(*args)
        finally:
            self._tape.undo = None
            self._tape.note_pins()
            self._overwritten = self.stand_ins.overwritten()

    def end(self) -> None:
        shells = self.stand_ins.shells
        shells.show_values(shells.alive())
        for log in self.stand_ins.logs:
            log.close()

    def changes(self, state: State) -> Changed:
        """A place may have lost its stand-in to a plain value that happens to be the old one."""
        found = state.changes()
        listed = set(map(_place_of, found))
        same = [x for x in state.as_changes(self._overwritten) if _place_of(x) not in listed]
        return Changed([*found, *same], self.stand_ins.logs)

    def telling_difference(self, state: State, runs_backward: bool) -> str:
        """Between a stand-in and its original, if the call or its backward may see one."""
        if self._tape.unruled_gradient and not runs_backward:
            return f"the gradient of {self._tape.unruled_gradient} may need plain sizes"
        stand_ins, bypassed = self.stand_ins, set(map(id, state.bypassed()))
        for log in stand_ins.logs:
            log.is_misused |= id(log) in bypassed
            if log.is_misused:
                return "it does more to a log than add to it"
        own_code = [x for x in state.reads.users_code if not places.is_installed(x.co_filename)]
        if stand_ins.checkpointing.is_used and any(
            not _SHOW_GRAD_MODE.isdisjoint(code.co_names) for code in own_code
        ):
            return "it may ask for the grad mode inside reentrant checkpointing"
        shells = [x for x in stand_ins.by_original.values() if type(x) is torch.Tensor]
        if any(self._differs(shell, state) for shell in shells):
            return "it reads or changes the history of a tensor whose size varies"
        return ""

    def _differs(self, shell: torch.Tensor, state: State) -> bool:
        tensor = self.stand_ins.originals[id(shell)]
        has_grad = tensor.is_leaf and (tensor.requires_grad or tensor.grad is not None)
        return (
            shell.requires_grad != tensor.requires_grad
            or not (shell.is_leaf or is_entry(shell.grad_fn))
            or (shell.is_leaf and shell.grad is not None)
            or (has_grad and any("grad" in code.co_names for code in state.reads.users_code))
            or any(
                key == id(tensor) and ask(shell) != was for (ask, key), was in state.facts.items()
            )
        )

    def retreat(self, reason: str) -> None:
        """After it has been abandoned, for the sake of the next recording."""
        misused = [log for log in self.stand_ins.logs if log.is_misused]
        if not (misused or self._variation.retreat(self._found, reason)):
            misused = self.stand_ins.logs
        for log in misused:
            self._variation.drop_log(log.original)

    def without_stand_ins(
        self, result: Any, changed: Changed, known: set[int], first_node: int
    ) -> Any:
        """For a call that has run to its end, and will not be replayed."""
        scrubber = Scrubber(self.stand_ins.originals, known)
        for holder in (*(x.container for x in changed.all), *(log.added for log in changed.logs)):
            scrubber.enter(holder)
        result = scrubber.plain(result)
        graphs.keep_usable(self.stand_ins.shells, scrubber.tensors, first_node, lambda: False)
        return result
