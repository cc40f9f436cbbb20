"""What the tape needs to know of each op, whatever its arguments."""

import enum
import functools
from collections.abc import Callable
from typing import Any

import torch

from kiln import _native
from kiln._private import core, distributed, eager, settings
from kiln._symbolic import control_flow

_LOWERED = frozenset(_native.lowered_ops())
# These answer from sizes and types alone, which the guards hold fixed.
_READ_NO_DATA = frozenset(
    [
        "_fused_sdp_choice",
        "_has_compatible_shallow_copy_type",
        "_has_same_storage_numel",
        "is_same_size",
        "_use_cudnn_rnn_flatten_weight",
    ]
)
_BATCH_NORMS = frozenset(("native_batch_norm", "cudnn_batch_norm", "_native_batch_norm_legit"))
# Their schemas do not say that they update the running statistics.
_WRITE_UNDECLARED = frozenset(
    ("batch_norm_update_stats", "batch_norm_gather_stats", "batch_norm_gather_stats_with_counts")
)

# The attribute in which an error from `Op.on_copies` holds those copies.
WRITTEN_SO_FAR = "kiln_written"


class Kind(enum.Enum):
    IGNORED = enum.auto()
    COMPOSITE = enum.auto()
    LITERAL = enum.auto()
    WAIT = enum.auto()
    VIEW = enum.auto()
    BATCH_NORM = enum.auto()
    FUNCTIONAL = enum.auto()
    MUTATING = enum.auto()


class Op:
    def __init__(self, overload: core.OpOverload) -> None:
        self.overload = overload
        self.signature = core.signature(overload)
        self.call = core.fastest_entry(overload)
        self.name = name = overload.overloadpacket.__name__
        self.parameters = eager.parameters_of(overload)
        self.defaults = tuple(default for _, default in self.signature.parameters)
        self.is_custom = overload.namespace not in core.BUILTIN_NAMESPACES
        self.is_distributed = overload.namespace in distributed.NAMESPACES
        self.is_collective = self.is_distributed and distributed.is_collective(name)
        # Such a one writes to its first operand without saying so, and returns its work.
        self._gives_work = self.is_collective and overload.namespace == "c10d"
        self._start = self.call
        if self.is_collective:
            self.call = functools.partial(_call_and_wait, self.call)
        self.is_lowered = self.signature.name in _LOWERED
        self.may_draw = torch.Tag.nondeterministic_seeded in overload.tags
        self.allocates = name.startswith(("empty", "new_empty"))
        self.takes_offset = name.startswith("as_strided") or name == "set_"
        self.has_sizes_from_data = (
            torch.Tag.dynamic_output_shape in overload.tags or name == "_pack_padded_sequence"
        )
        self.marks_block = self.signature.name in control_flow.MARKS
        # How many results it has may depend on any size.
        self.returns_list = eager.returns_list(overload) and not (
            name.startswith("_foreach") or self.marks_block
        )
        # Of its queries and keys, which its backward is given.
        self.returns_lengths = name.startswith("_scaled_dot_product") and (
            len(eager.aliasing_results(overload)) == 9
        )
        self._has_out = any(own.is_out for own in self.parameters)
        updates_statistics = name in _WRITE_UNDECLARED or (name in _BATCH_NORMS and self._has_out)
        self.written = [
            k
            for k, own in enumerate(self.parameters)
            if own.is_written
            or (updates_statistics and own.name.startswith("running_"))
            or (self._gives_work and k == 0)
        ]
        self.decomposition = eager.decomposition(overload)
        self.kind = self._kind()
        # Its code is someone else's, and may do anything.
        self.is_opaque = self.is_custom and self.kind in (Kind.FUNCTIONAL, Kind.MUTATING)

    def _kind(self) -> Kind:
        if self.overload.namespace == "profiler" or self.name in _READ_NO_DATA:
            return Kind.IGNORED
        if self.decomposition:
            return Kind.COMPOSITE
        if self.is_distributed and self.name in distributed.WAITS:
            return Kind.WAIT
        if self.name == "lift_fresh":
            return Kind.LITERAL
        if self.name in _BATCH_NORMS and len(self.parameters) == 8:
            return Kind.BATCH_NORM
        is_view = self.overload.is_view or self.name.startswith(("_unsafe_view", "unsafe_split"))
        if (is_view and not self.is_custom) or torch.Tag.inplace_view in self.overload.tags:
            return Kind.VIEW
        return Kind.MUTATING if self.written else Kind.FUNCTIONAL

    def arguments(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
        """All of them, in the schema's order."""
        if not kwargs:
            return args + self.defaults[len(args) :]
        rest = self.signature.parameters[len(args) :]
        return args + tuple([kwargs.get(name, default) for name, default in rest])

    def run(self, arguments: tuple[Any, ...] | list[Any]) -> Any:
        return self._apply(self.call, arguments)

    def run_overload(self, arguments: list[Any]) -> Any:
        """Unlike `run`, it takes symbolic numbers."""
        return self._apply(self.overload, arguments)

    def start(self, arguments: list[Any]) -> Any:
        """Unlike `run`, it does not wait for a collective."""
        return self._apply(self._start, arguments)

    def _apply(self, function: Callable[..., Any], arguments: tuple[Any, ...] | list[Any]) -> Any:
        keywords = self.signature.keywords
        first = len(arguments) - len(keywords)
        return function(*arguments[:first], **dict(zip(keywords, arguments[first:], strict=True)))

    def spread(self, *arguments: Any) -> Any:
        return self.run(arguments)

    def run_as_in_eager(self, arguments: tuple[Any, ...], modes: settings.Values) -> Any:
        """From within a dispatch mode, which turns off autocast."""
        with eager.with_conjugation():
            return _native.call_within(settings.changes_to(modes), self.run, (arguments,), {})

    @functools.cache  # noqa: B019 (ops are never freed)
    def traits(
        self, draws: bool = False, checks_sizes: bool = False, must_stay: bool = False
    ) -> _native.OpTraits:
        has_no_results = not (self.written or eager.aliasing_results(self.overload))
        return _native.OpTraits(
            # Only the dispatcher knows that such zeros have no memory.
            "aten.zeros.default" if self.name == "_efficientzerotensor" else self.signature.name,
            has_effect=draws or self.is_custom or has_no_results or self.marks_block,
            shares_memory=self.signature.shares_memory and (self.is_custom or not self.written),
            # A draw that overwrites its operand has no functional twin with the same numbers.
            may_lower=not must_stay and (draws or not self.written),
            checks_sizes=checks_sizes or (self.is_custom and not has_no_results),
            has_sizes_from_data=checks_sizes,
            is_pointwise=self.signature.is_pointwise,
        )

    @functools.cached_property
    def any_twin(self) -> "Op | None":
        """The op that returns what this one writes, in place or to `out`."""
        if self.is_custom or not (self._has_out or self.written == [0]):
            return None
        name = self.name
        if not self._has_out:
            name = "__" + name[3:] if name.startswith("__i") else name.removesuffix("_")
        wanted = [own.type for own in self.parameters if not own.is_out]
        names = f"{name}_functional", name
        for packet in filter(None, (getattr(torch.ops.aten, own, None) for own in names)):
            for other in (describe(getattr(packet, own)) for own in packet.overloads()):
                if other.kind is Kind.FUNCTIONAL and [x.type for x in other.parameters] == wanted:
                    return other
        return None

    @functools.cached_property
    def twin(self) -> "Op | None":
        """The same, where that is worth replaying in its place. A draw's may use another order."""
        other = None if self.may_draw else self.any_twin
        return other if other and (other.is_lowered or self._has_out) else None

    def own_results(self, results: Any) -> list[Any]:
        """Those that are not just operands which it wrote to."""
        if self._gives_work:
            return []
        aliasing = eager.aliasing_results(self.overload)
        every = (results,) if len(aliasing) == 1 else results or ()
        return [one for one, aliases in zip(every, aliasing, strict=True) if not aliases]

    def targets(self, arguments: tuple[Any, ...] | list[Any]) -> list[torch.Tensor]:
        return tensors_in([arguments[k] for k in self.written])

    def with_copies(self, arguments: tuple[Any, ...]) -> list[Any]:
        """Replaces the operands that it writes to."""

        def copy(value: Any) -> Any:
            if isinstance(value, list):
                return [copy(item) for item in value]
            return value if value is None else copy_with_strides(value)

        return [copy(one) if k in self.written else one for k, one in enumerate(arguments)]

    @functools.cached_property
    def on_copies(self) -> Callable[..., Any]:
        """Writes to copies of its operands, and returns them after its own results."""

        def call(*given: Any) -> list[Any]:
            arguments = self.with_copies(given)
            try:
                return [*self.own_results(self.run(arguments)), *self.targets(arguments)]
            except Exception as error:
                vars(error)[WRITTEN_SO_FAR] = self.targets(arguments)
                raise

        return call

    def finish_from_copies(self, arguments: tuple[Any, ...], outcome: list[Any]) -> Any:
        """Writes and returns what the op would, given what `on_copies` returned."""
        targets = self.targets(arguments)
        own = outcome[: len(outcome) - len(targets)]
        for target, value in zip(targets, outcome[len(own) :], strict=True):
            target.copy_(value)
        pending, written = iter(own), iter(targets)
        aliasing = eager.aliasing_results(self.overload)
        if self._gives_work:
            work = distributed.finished_work()
            return work if len(aliasing) == 1 else (arguments[0], work)
        results = tuple(next(written if aliases else pending) for aliases in aliasing)
        return results[0] if len(results) == 1 else results or None


def _call_and_wait(collective: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """A recording may copy or read a result at once."""
    results = collective(*args, **kwargs)
    distributed.wait_for(results)
    return results


def copy_with_strides(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.new_empty_strided(tensor.shape, tensor.stride()).copy_(tensor)


def tensors_in(values: Any) -> list[torch.Tensor]:
    if isinstance(values, list | tuple):
        return [tensor for value in values for tensor in tensors_in(value)]
    return [values] if isinstance(values, torch.Tensor) else []


describe: Callable[[core.OpOverload], Op] = functools.cache(Op)
