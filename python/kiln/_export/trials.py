"""Runs a model for its results alone, to see whether being exported changes what it computes."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch

from kiln import _native
from kiln._base.environment import log
from kiln._export import nesting
from kiln._export.sizes import Point, Sizes
from kiln._export.sources import ModuleSource, Source
from kiln._export.variant import DiffersFromEager
from kiln._guards import rules
from kiln._loading import structure
from kiln._private import exporting, settings
from kiln._recording.recording import Recording, Subject

# Two ways to the same result differ by less, relative to its norm. The second is for 16 bits.
_ROUNDING, _COARSE_ROUNDING = 2e-3, 0.1


class _Trial(Recording):
    """A recording knows which Python state to put back. It need not note the ops."""

    def __init__(self, source: Source, inputs: Sequence[torch.Tensor]) -> None:
        function, args, kwargs = source.call_on(inputs)
        subject = Subject(function, rules.new_types(), None, source.graph is not None)
        super().__init__(subject, _native.Arguments(subject.types, args, kwargs), args, kwargs)
        self._source, self.tape.is_paused = source, True
        self.results: dict[str, torch.Tensor] = {}

    def call_watched(self, changes: list[settings.Change]) -> Any:
        result, encoder = super().call_watched(changes), nesting.Encoder(numbers_vary=True)
        names = structure.names(self._source.encode(result, encoder))
        self.results = {name: x.clone() for name, x in zip(names, encoder.tensors, strict=True)}

    def analyse(self, result: Any, first_node: int) -> None:
        pass


@contextlib.contextmanager
def _restoring_tensors(source: Source) -> Iterator[None]:
    """It restores the generators too, so each trial draws the same numbers."""
    kept = [(x, x.to("cpu", copy=True)) for x in source.weights.may_be_written()]
    all_tensors = (*source.examples, *source.weights.named.values())
    try:
        with torch.random.fork_rng({x.device.index for x in all_tensors if x.is_cuda}):
            yield
    finally:
        for tensor, old in kept:
            if not torch.equal(tensor.cpu(), old):
                tensor.data.copy_(old)


def _results(source: Source, inputs: Sequence[torch.Tensor]) -> dict[str, torch.Tensor]:
    trial = _Trial(source, [x.clone() for x in inputs])
    plainly = source.graph.run_for_results() if source.graph else contextlib.nullcontext()
    with _restoring_tensors(source), plainly:
        trial.run(is_trial=True)
    return trial.results


def _is_coarse(tensors: Iterable[torch.Tensor]) -> bool:
    """Whether most of their floats have fewer than 32 bits."""
    floats = [x for x in tensors if x.is_floating_point()]
    return 2 * sum(x.numel() for x in floats if x.element_size() < 4) > sum(
        map(torch.numel, floats)
    )


def _are_close(ours: torch.Tensor, eagers: torch.Tensor, tolerance: float) -> bool:
    if (ours.shape, ours.dtype) != (eagers.shape, eagers.dtype):
        return False
    if not (ours.is_floating_point() or ours.is_complex()):
        return bool((ours != eagers).sum() <= tolerance * ours.numel())
    ours, eagers = (
        x.to(torch.complex128 if x.is_complex() else torch.float64) for x in (ours, eagers)
    )
    is_same = (ours == eagers) | (ours.isnan() & eagers.isnan())
    size = eagers.masked_fill(~eagers.isfinite(), 0).norm()
    return bool((ours - eagers).masked_fill(is_same, 0).norm() <= tolerance * size)


def require_eagers_results(module: ModuleSource, exported: Source, sizes: Sizes, at: Point) -> None:
    """`exported` is what the package is made from: the module itself, or its trace."""
    inputs = module.inputs_at(at, sizes)
    try:
        eagers = _results(module, inputs)
    except Exception as error:
        # A check of its data may refuse inputs that were cut or repeated.
        log.info("the model is not compared with eager, since that raises %r", error)
        return
    try:
        with exporting.as_exporting():
            ours = _results(exported, inputs)
    except Exception as error:
        raise DiffersFromEager(f"exporting makes it raise {error!r}") from error
    is_coarse = any(map(_is_coarse, (inputs, eagers.values(), module.weights.named.values())))
    tolerance = _COARSE_ROUNDING if is_coarse else _ROUNDING
    for name, expected in eagers.items():
        if name not in ours:
            raise DiffersFromEager(f"exporting leaves out {name}")
        if not _are_close(ours[name], expected, tolerance):
            raise DiffersFromEager(f"exporting changes the values of {name}")
