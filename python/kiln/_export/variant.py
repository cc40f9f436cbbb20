"""A program for a part of the inputs' ranges, on its way into a package."""

import dataclasses
from typing import Any, NamedTuple

import torch

from kiln import _native
from kiln._export.sizes import Point
from kiln._loading.structure import Node
from kiln._programs.compiler import Importer

# What is passed as one of a program's arguments.
Argument = tuple[_native.SourceKind, int]


class CannotServe(Exception):
    """Says why one way of making programs has none for some sizes."""


class ModelFails(CannotServe):
    """The model itself raises an error at those."""


class DiffersFromEager(CannotServe):
    """The model computes something else for being exported, which the user did not ask for."""


class Output(NamedTuple):
    example: torch.Tensor
    sizes: list[str | None]


class Routine(NamedTuple):
    program: _native.Program
    arguments: list[Argument]


@dataclasses.dataclass
class Variant:
    """Its expressions are over symbols of its own. None stands for one that cannot be written."""

    point: Point
    importer: Importer
    constants: list[Any]
    # For each input of the importer's graph.
    arguments: list[Argument]
    # For each dimension of each input.
    input_sizes: list[str]
    result: Node
    outputs: list[Output]
    numbers: list[str | None]
    # It is given the inputs' sizes.
    domain: _native.Domain = dataclasses.field(init=False)
    # Where it first needed the exact value of a size.
    line_of_pin: str = ""
    # Once it is compiled, there is one for each CPU level.
    routines: list[Routine] = dataclasses.field(default_factory=list)
