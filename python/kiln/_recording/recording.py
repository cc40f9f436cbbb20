"""Runs one call eagerly under watch, and judges whether it can be replayed."""

import gc
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from kiln import _native
from kiln._base import places
from kiln._base.errors import Abandoned, Complaint, Refusal
from kiln._guards.settings import Settings
from kiln._guards.state import Reads, State
from kiln._guards.variation import Opened, Variation
from kiln._private import autograd, eager, flex, settings
from kiln._private.natives import without_overrides
from kiln._recording import values
from kiln._recording.analysis import Analysis
from kiln._recording.backward import BackwardRecording
from kiln._recording.locator import Locator
from kiln._recording.other_threads import OtherThreads
from kiln._recording.region import NeedsRewrite
from kiln._recording.symbolic_run import SymbolicRun
from kiln._recording.tape import Tape
from kiln._recording.tape_mode import TapeMode
from kiln._recording.watcher import Watcher
from kiln._recording.writes import Changed
from kiln._symbolic import rewrites


@dataclass(frozen=True)
class Subject:
    """A function to record."""

    function: Callable[..., Any]
    types: _native.Types
    # It is None if nothing may vary.
    variation: Variation | None
    # The caller then answers for the Python state, and no code is watched.
    is_guarded_by_caller: bool = False


def _pausing_collector() -> settings.Change:
    return gc.disable, gc.enable if gc.isenabled() else tuple


def _undisturbed() -> list[settings.Change]:
    """Keeps all of the call in sight, and nothing else.

    A finalizer's work is no part of it, nor are casts that autocast has kept.
    """
    return [
        _pausing_collector(),
        (torch.clear_autocast_cache, torch.clear_autocast_cache),
        values.visible_items().turned_on,
        *settings.changes_to(((settings.BACKWARD_THREADS, False), (settings.SCRIPT_FUSION, False))),
    ]


class Recording:
    """One eager call. After `run`, `complaint` says why it is not replayed, or `seal` follows.

    What has varied is looked for in the arguments, and in the state that `earlier` guards.
    """

    analysis: Analysis

    def __init__(
        self,
        subject: Subject,
        arguments: _native.Arguments,
        args: Any,
        kwargs: dict[str, Any],
        earlier: _native.Guards | None = None,
    ) -> None:
        self.tape = Tape(Locator(subject.function))
        self.subject, self.arguments, self.given = subject, arguments, (args, kwargs)
        self.backward: BackwardRecording | None = None
        self.symbolic: SymbolicRun | None = None
        self.opened: Opened | None = None
        # Set if it has shown that the next one needs more stand-ins.
        self.is_superseded = False
        self._settings, self.changed = Settings(), Changed([], [])
        self._tensors = self.tape.tensors
        self.tape.settings.may_change_unseen = subject.is_guarded_by_caller
        for value in arguments.objects:
            if issubclass(type(value), torch.Tensor):
                self._tensors.add(value, isinstance(value, torch.nn.Parameter))
        if variation := subject.variation:
            self.opened = Opened(variation.history, list(args), dict(kwargs))
            found = variation.find(self.opened, arguments, earlier)
            if found or variation.follows_data or variation.rewrites:
                self.symbolic = SymbolicRun(self.tape, variation, found)
                self.opened.loose = self.symbolic.stand_ins.loose
        self.stand_ins = self.symbolic.stand_ins if self.symbolic else None
        state: State = _native.call_within(self._in_place(), self._survey, (), {})
        self.state, self.watcher = state, Watcher(self.tape, lambda: state, lambda: False)

    @property
    def complaint(self) -> Complaint | None:
        return self.tape.refusal

    def _in_place(self) -> list[settings.Change]:
        return self.stand_ins.in_place() if self.stand_ins else []

    def _survey(self) -> State:
        opened, subject = self.opened, self.subject
        # With the stand-ins in them.
        given = self.given_now = (tuple(opened.args), dict(opened.kwargs)) if opened else self.given
        state = State(
            subject.types, self.arguments, given, Reads(), self._tensors.add, self.stand_ins
        )
        if not subject.is_guarded_by_caller:
            state.watch(subject.function)
        state.meet_new_objects()
        return state

    def run(self, beneath: eager.Mode | None = None, is_trial: bool = False) -> Any:
        """`beneath` is given the ops that the tape runs. A trial leaves Python state as it was.

        It raises Abandoned, with all that it did undone, if the call must start again.
        """
        first_node, observer = autograd.next_sequence_number(), self.watcher.observer
        modes = [eager.entering(mode) for mode in (beneath, TapeMode(self.tape)) if mode]
        watching = [] if self.subject.is_guarded_by_caller else [(observer.start, observer.stop)]
        try:
            return _native.call_within(
                _undisturbed(), self._run_and_analyse, ([*modes, *watching], first_node), {}
            )
        finally:
            self.changed.undo() if is_trial else self.changed.commit_logs()
            self._tensors.forget()

    def call_watched(self, changes: list[settings.Change]) -> Any:
        function = self.subject.function
        watched: tuple[Any, ...] = changes, self.watcher.call, (function, *self.given_now), {}
        if self.subject.is_guarded_by_caller:
            watched = changes, function, *self.given_now
        if self.symbolic is None:
            return _native.call_within(*watched)
        run = self.symbolic.call
        return _native.call_within(self._in_place(), run, (_native.call_within, *watched), {})

    def _run_and_analyse(self, changes: list[settings.Change], first_node: int) -> Any:
        self.tape.locator.start(sys._getframe())
        others, failure, symbolic = OtherThreads(), "", self.symbolic
        try:
            result = self.call_watched(changes)
        except (Exception, Abandoned) as error:
            if symbolic is None:
                raise
            result, failure = None, str(error).partition("\n")[0] or type(error).__name__
        finally:
            self.tape.locator.stop()
            self.watcher.finish()
            if symbolic:
                symbolic.end()
                self.changed = Changed([], symbolic.stand_ins.logs)
        self._judge_changes(others)
        if symbolic:
            failure = failure or self.watcher.suspect_error
            if failure := failure or symbolic.telling_difference(
                self.state, self.watcher.runs_backward
            ):
                self._take_back(symbolic)
                raise Abandoned(failure)
        self._check_logs()
        needs_rewrite = False
        try:
            if not self.complaint:
                with without_overrides():
                    return self.analyse(result, first_node)
        except Refusal as refusal:
            self.tape.refuse(refusal, may_pass=bool(self.changed))
            needs_rewrite = isinstance(refusal, NeedsRewrite)
        self._ask_for_rewrites(needs_rewrite)
        if symbolic is None:
            return result
        known = set(map(id, (*self.arguments.objects, *self.state.survey.objects)))
        return symbolic.without_stand_ins(result, self.changed, known, first_node)

    def _ask_for_rewrites(self, is_needed: bool) -> None:
        """After a refusal. TorchScript may have run kernels that it fused earlier, out of sight."""
        variation, reports = self.subject.variation, self.state.survey.reports
        may_help = is_needed or any(rewrites.source_of(value) for value, *_ in reports)
        may_help = may_help or any(map(flex.is_flex_attention, self.state.survey.objects))
        if self.complaint and variation and may_help and variation.allow_rewrites():
            self.tape.refusal = self.complaint._replace(may_pass=True)

    def _take_back(self, symbolic: SymbolicRun) -> None:
        self.changed.undo()
        self.changed = Changed([], [])
        symbolic.undo.run()
        self._tensors.restore_grads()
        for change, _ in self._settings.changes_back():
            change()

    def _judge_changes(self, others: OtherThreads) -> None:
        if self._settings.have_changed(self.tape.settings.is_touched):
            # The next call may find it as it leaves it.
            refusal = Refusal("it leaves a setting of PyTorch changed", line=self._line())
            self.tape.refuse(refusal, may_pass=True)
        reader, symbolic = self.watcher.reader, self.symbolic
        has_cached, has_cached_objects = reader.outsiders.take_new_entries() if reader else (0, 0)
        # The ops that filled a cache must not be replayed, unless they have no effect.
        has_effects = self.tape.generators or self.tape.effect or self._tensors.are_written()
        changed = symbolic.changes(self.state) if symbolic else Changed(self.state.changes(), [])
        self.changed, obstacle, has_moved = changed, changed.obstacle(), self._tensors.have_moved()
        reason = ""
        if self.complaint:
            # A call that sets something up may well do more that it will not do again.
            variation = self.subject.variation
            is_new = variation is None or variation.is_new_complaint(*self.complaint[:2])
            sets_up = is_new and bool(changed or has_moved or has_cached)
            may_pass = self.complaint.may_pass or sets_up
            self.tape.refusal = self.complaint._replace(may_pass=may_pass)
        elif has_cached_objects or (has_cached and has_effects):
            reason = "it keeps adding to an lru_cache"
        elif obstacle or has_moved:
            what = places.spell(obstacle.path) if obstacle else "a tensor's .data"
            reason = f"it keeps changing {what}"
        elif self._may_be_anothers(changed, others):
            reason = "another thread may be changing its state"
        if reason:
            line = self._line(obstacle.path if obstacle else None)
            self.tape.refusal = Complaint(reason, line, may_pass=True)

    def _may_be_anothers(self, changed: Changed, others: OtherThreads) -> bool:
        """Another thread's writes must not be repeated as if they were the call's."""
        if self.stand_ins and self.stand_ins.following.has_strayed:
            return True
        paths, variation = [places.spell(x.path) for x in changed.all], self.subject.variation
        return bool(
            paths and variation and not variation.has_seen_writes(paths) and others.have_run()
        )

    def _check_logs(self) -> None:
        """No guard sees their items, so each must have had a stand-in."""
        replaced = self.stand_ins.by_original if self.stand_ins else {}
        for log in self.state.survey.logs_met(self.subject.types):
            if id(log) not in replaced and self.subject.variation:
                self.subject.variation.drop_log(log)
                self.tape.refuse(Refusal("it reaches a log in a new way"), may_pass=True)

    def _line(self, path: places.Path | None = None) -> str:
        if path:
            return places.line_that_reads(path, self.state.reads.users_code)
        return places.line_of(self.subject.function)

    def analyse(self, result: Any, first_node: int) -> Any:
        """Gives what the caller is to get."""
        stand_ins, runs_backward = self.stand_ins, self.watcher.runs_backward
        self.analysis = Analysis(self.tape, self.state, self._settings, stand_ins, runs_backward)
        following = [(stand_ins.following.start, stand_ins.following.stop)] if stand_ins else []
        given = _native.call_within(
            following, self.analysis.run, (result, self.changed, first_node), {}
        )
        self.backward = self.analysis.backward
        return given

    def seal(self) -> _native.Guards:
        tape, interface, wanted = self.tape, self.analysis.interface, self.analysis.wanted
        can_be_captured = not (tape.generators or tape.has_checks)
        needed = self._settings.needed(
            tape.is_all_pointwise, can_be_captured, tape.settings.is_touched
        )
        if self.opened:
            self.changed.describe_old(self.opened)
        # All that the walk makes stays alive, so a collection would only visit it in vain.
        guards: _native.Guards = _native.call_within(
            [_pausing_collector()], self.state.guards, (needed, self.opened), {}
        )
        objects = [*self.arguments.objects, *guards.snapshot.objects]
        positions = {id(value): k for k, value in reversed(list(enumerate(objects)))}
        if not all(key in positions for key in wanted):
            raise Refusal("it uses an object that is no longer where it found it")
        interface.picks = [positions[key] for key in wanted]
        guards.pick(interface.picks)
        guards.let_go()
        if variation := self.subject.variation:
            reader = self.watcher.reader
            variation.caches_in_vain |= reader.outsiders.caches_in_vain() if reader else set()
            self.is_superseded = variation.learn(
                self.changed.grown(),
                tape.reads_data,
                tape.reads_changing_data and not self.symbolic,
            )
        return guards
