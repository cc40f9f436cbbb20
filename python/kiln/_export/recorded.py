"""Makes a variant by recording one call, as kiln.compile does."""

import contextlib
import threading
import traceback
from collections.abc import Collection, Sequence
from typing import Any

import torch

from kiln import _native
from kiln._base import places
from kiln._base.errors import Abandoned, Complaint, KilnError, Refusal
from kiln._export import nesting
from kiln._export.builds import Builds
from kiln._export.sizes import Point, Sizes
from kiln._export.sources import Call, Source
from kiln._export.tracing_questions import Question, TracingQuestions
from kiln._export.variant import Argument, CannotServe, ModelFails, Output, Variant
from kiln._guards import rules
from kiln._guards.variation import Found, KnownVariation
from kiln._native import Provenance, SourceKind
from kiln._private import exporting, settings
from kiln._recording.recording import Recording, Subject
from kiln._symbolic import control_flow

# A call may set something up, such as an import, that the next one finds done.
_MOST_TRIES = 4


class _Declared(KnownVariation):
    """`by_id` has a name for each dimension of each input, as KnownVariation takes them."""

    def __init__(self, types: _native.Types, by_id: dict[int, list[str]]) -> None:
        super().__init__(types, ())
        self._by_id = by_id

    def symbols_of(self, found: Found, args: list[Any]) -> Sequence[str]:
        return self._by_id.get(id(found.value), ())


def _text_of(number: Any) -> str:
    return str(number.node.str() if isinstance(number, torch.SymInt) else number)


def _line_of(error: BaseException) -> str:
    """It reads no source, since a module's loader would then run as part of the recorded call."""
    steps = traceback.walk_tb(error.__traceback__)
    lines = [(frame.f_code.co_filename, number) for frame, number in steps]
    own = [f"{file}:{number}" for file, number in lines if places.is_the_users(file)]
    return own[-1] if own else "an unknown line"


class _Recording(Recording):
    """It ends its trace with the result's tensors, and describes nothing for a replay."""

    def __init__(
        self,
        subject: Subject,
        call: Call,
        source: Source,
        inputs: list[torch.Tensor],
        sizes: Sizes,
        denied: Collection[Question],
    ) -> None:
        arguments = _native.Arguments(subject.types, call.args, call.kwargs)
        super().__init__(subject, arguments, call.args, call.kwargs)
        assert self.stand_ins is not None
        self._source, self._limits = source, sizes.limits()
        self._error: Complaint | None = None
        self.tape.is_for_package, thread = True, threading.get_ident()
        self.stand_ins.following.hold_for_any_data()
        self.stand_ins.own_shadows = control_flow.shadows(lambda: threading.get_ident() == thread)
        self.questions = TracingQuestions(source.is_told, denied, source.askers)
        self.stand_ins.own_shadows |= self.questions.shadows()
        self.tape.on_custom_op = self.questions.note_custom_op
        self._shells, by_original = self.stand_ins.shells, self.stand_ins.by_original
        shapes = [self._shells.geometry_of(by_original.get(id(x), x))[0] for x in inputs]
        self._dims = [size for shape in shapes for size in shape]
        following = self.stand_ins.following
        self.input_sizes = _native.call_within(
            [(following.start, following.stop)], list, (map(_text_of, self._dims),), {}
        )

    def call_watched(self, changes: list[settings.Change]) -> Any:
        try:
            return super().call_watched(changes)
        except Refusal as refusal:
            self.tape.refusal = self.tape.refusal or Complaint(str(refusal), _line_of(refusal))
            raise
        except Exception as error:
            summary = f"{type(error).__name__}: {error}".partition("\n")[0]
            self._error = Complaint(summary, _line_of(error))
            raise

    def failure(self, abandoned: Abandoned | None = None) -> CannotServe:
        """Says why the call has made no variant."""
        assert self.stand_ins is not None
        said, graph = self.complaint or self._error, self._source.graph
        line = (graph and graph.line) or (said and said.line) or "an unknown line"
        if reason := self.stand_ins.following.refusal:
            return CannotServe(f"{reason} ({line})")
        if self.tape.error_of_op or (said and not self.complaint):
            return ModelFails(
                f"it raises {self.tape.error_of_op or (said and said.reason)} ({line})"
            )
        return CannotServe(f"{said.reason} ({line})" if said else str(abandoned))

    def analyse(self, result: Any, first_node: int) -> Any:
        assert self.stand_ins is not None
        following = self.stand_ins.following
        _native.call_within([(following.start, following.stop)], self._finish, (result,), {})

    def _finish(self, result: Any) -> None:
        named = set(map(id, self._source.weights.named.values()))
        for change in self.changed.all:
            if id(change.old) in named:
                raise Refusal(f"it assigns to {places.spell(change.path)}")
        # Each comparison becomes a bound on the program's sizes.
        for size, limit in zip(self._dims, self._limits, strict=True):
            if limit is not None:
                bool(size <= limit)
        encoder = nesting.Encoder(numbers_vary=True)
        self.result = self._source.encode(result, encoder)
        self.tape.blanks.finish()
        self.tape.recorder.finish_forward(encoder.tensors, [])
        self.tensors_read = list(self.tape.recorder.inputs)
        self.numbers: list[str | None] = list(map(_text_of, encoder.numbers))
        self.outputs = [
            Output(x, list(map(_text_of, self._shells.geometry_of(x)[0]))) for x in encoder.tensors
        ]


def _record(
    source: Source, inputs: list[torch.Tensor], sizes: Sizes, denied: Collection[Question] = ()
) -> _Recording:
    types = rules.new_types()
    symbols = [["" if text.isdecimal() else text for text in own] for own in sizes.dims]
    variation = _Declared(types, dict(zip(map(id, inputs), symbols, strict=True)))
    needs_ample_sizes = False
    for _ in range(_MOST_TRIES):
        call = source.call_on(inputs)
        subject = Subject(call.function, types, variation, source.graph is not None)
        recording = _Recording(subject, call, source, inputs, sizes, denied)
        recording.tape.gives_ample_sizes = needs_ample_sizes
        assert recording.symbolic is not None
        try:
            with exporting.as_exporting() if source.is_told else contextlib.nullcontext():
                recording.run(is_trial=True)
        except Abandoned as abandoned:
            if needs_ample_sizes or not recording.tape.recorder.following.needs_larger_example:
                raise recording.failure(abandoned) from None
            needs_ample_sizes = True
            continue
        recording.symbolic.undo.run()
        if recording.tape.recorder.following.refusal:
            # It has caught the error, and would hide that of torch.export as well.
            raise KilnError(f"this model cannot be a package, since {recording.failure()}.")
        if recording.complaint is None:
            return recording
        if not recording.complaint.may_pass:
            break
    raise recording.failure()


def _record_without_custom_ops(
    source: Source, inputs: list[torch.Tensor], sizes: Sizes
) -> _Recording:
    """Gives one that has them only if the model calls them in eager too."""
    first = _record(source, inputs, sizes)
    if first.questions.before_custom_ops:
        with contextlib.suppress(CannotServe):
            second = _record(source, inputs, sizes, first.questions.before_custom_ops)
            return first if second.tape.effect else second
    return first


def _argument(
    feed: _native.Feed, recording: _Recording, source: Source, inputs: list[torch.Tensor]
) -> Argument:
    if feed.provenance == Provenance.NUMBER:
        return SourceKind.NUMBER, feed.number
    if feed.provenance == Provenance.LITERAL:
        literal = recording.tape.literals[feed.number]
        return SourceKind.WEIGHT, source.weights.number_of_literal(literal)
    if feed.span:
        raise CannotServe("it uses tensors that overlap in memory")
    tensor = recording.tensors_read[feed.number]
    if (position := next((k for k, x in enumerate(inputs) if x is tensor), None)) is not None:
        return SourceKind.INPUT, position
    return SourceKind.WEIGHT, source.weights.number_of(tensor, feed.is_written)


def make_variant(source: Source, sizes: Sizes, builds: Builds, point: Point) -> Variant:
    inputs, importer = source.inputs_at(point, sizes), builds.compiler.importer()
    try:
        recording = _record_without_custom_ops(source, inputs, sizes)
        tape = recording.tape
        importer.site_table.places += tape.locator.places
        with importer.locating_errors():
            traces = [(tape.recorder.trace, 0, 0, True)]
            feeds, domain = _native.import_traces(importer, traces, is_for_package=True)
    except Refusal as refusal:
        raise CannotServe(str(refusal)) from None
    variant = Variant(
        point,
        importer,
        list(tape.recorder.constants),
        [_argument(feed, recording, source, inputs) for feed in feeds],
        recording.input_sizes,
        recording.result,
        recording.outputs,
        recording.numbers,
        "" if source.graph else tape.line_of_pin,
    )
    variant.domain = domain.with_given(recording.input_sizes)
    return variant
