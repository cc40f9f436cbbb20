"""kiln.export."""

import contextlib
import copy
import functools
import json
import os
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from kiln import _native
from kiln._base.environment import log
from kiln._base.errors import KilnError
from kiln._export import coverage, recorded, trials
from kiln._export.builds import Builds, choose_targets, pytorch_ops
from kiln._export.results import Results
from kiln._export.sizes import Point, Sizes
from kiln._export.sources import ModuleSource, Source, source_of
from kiln._export.variant import CannotServe, DiffersFromEager, ModelFails, Variant
from kiln._loading import elements, structure
from kiln._loading.summary import Summary, summarize

# So many variants may serve the sizes from 2 on. Tracing takes far longer than a recording.
_MOST_RECORDED, _MOST_TRACED = 24, 4


Covered = tuple[list[Variant], Sizes, Builds]


def _attempt(source: Source, targets: tuple[list[int], int], make: Any, most: int) -> Covered:
    sizes, builds = copy.deepcopy(source.sizes), Builds(*targets)
    make_at = functools.partial(make, source, sizes, builds)
    return coverage.cover(sizes, make_at, builds, most), sizes, builds


class _MustBeTold(Exception):
    """The user means the model to know of the export, or a library may do better if it knows."""


def _variant_as_in_eager(source: Source, sizes: Sizes, builds: Builds, point: Point) -> Variant:
    """Gives up wherever a yes might give wider ranges or fewer variants."""
    try:
        variant = recorded.make_variant(source, sizes, builds, point)
    except CannotServe as failure:
        if source.asks_in_users_code or (source.askers and not isinstance(failure, ModelFails)):
            raise _MustBeTold from failure
        raise
    if source.asks_in_users_code or (
        source.askers
        and point == sizes.general_point
        and sizes.find_uncovered([variant.domain], promises_all=True) is not None
    ):
        raise _MustBeTold
    return variant


def _cover_as_in_eager(source: Source, targets: tuple[list[int], int]) -> Covered | None:
    """Libraries keep their shortcuts this way, and no comparison with eager is needed."""
    source.is_told = False
    try:
        covered = _attempt(source, targets, _variant_as_in_eager, _MOST_RECORDED)
    except (_MustBeTold, CannotServe, KilnError):
        return None
    finally:
        source.is_told = True
    return None if source.askers and pytorch_ops(covered[0]) else covered


def _cover(source: Source, targets: tuple[list[int], int]) -> Covered:
    if isinstance(source, ModuleSource) and (covered := _cover_as_in_eager(source, targets)):
        return covered
    attempt = functools.partial(_attempt, source, targets)
    try:
        variants, sizes, builds = attempt(recorded.make_variant, _MOST_RECORDED)
        if isinstance(source, ModuleSource) and source.askers and not source.asks_in_users_code:
            for variant in variants:
                trials.require_eagers_results(source, source, sizes, variant.point)
        return variants, sizes, builds
    except DiffersFromEager as difference:
        log.info("the model is recorded without being told of the export, since %s", difference)
        reason, source.is_told = str(difference), False
        with contextlib.suppress(CannotServe):
            return attempt(recorded.make_variant, _MOST_RECORDED)
    except CannotServe as failure:
        reason = str(failure)
    if not isinstance(source, ModuleSource):
        raise KilnError(f"this program cannot be a package, since {reason}.")
    log.info("the model is traced with torch.export, since %s", reason)
    from kiln._export import traced

    try:
        return attempt(traced.make_variant, _MOST_TRACED)
    except CannotServe as failure:
        raise KilnError(
            f"this model cannot be a package, since {reason}.\nTracing it does not help: {failure}."
        ) from failure.__cause__


@torch.no_grad()
def export(
    given: Any,
    args: Any,
    kwargs: Mapping[str, Any] | None,
    path: str | os.PathLike[str],
    dynamic_shapes: Any,
    target: str | Sequence[str] | None,
) -> Summary:
    source = source_of(given, args, kwargs, dynamic_shapes)
    names = list(structure.names(source.arguments))
    types = list(map(elements.type_and_device, names, source.examples))
    tensors = (*source.examples, *source.weights.named.values())
    targets = choose_targets(target, {x.device.index for x in tensors if x.is_cuda})
    variants, sizes, builds = _cover(source, targets)
    results, package = Results(variants, sizes), _native.Package()
    for size in sizes.all:
        package.add_size(size.least, size.most, min(max(size.example, size.least), size.most))
    for name, own, dims in zip(names, types, sizes.dims, strict=True):
        package.add_port(False, name, *own, dims)
    for port in results.ports:
        package.add_port(True, *port)
    builds.add_to(package, variants, source.weights)
    package.structure = json.dumps({"arguments": source.arguments, "result": results.node})
    package.write(os.fspath(path))
    summary = summarize(package, path)
    log.info("%s", summary)
    return summary
