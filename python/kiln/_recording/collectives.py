"""Runs a collective as two steps of a program, so that other steps can come between them."""

from dataclasses import dataclass
from typing import Any

import torch

from kiln import _native
from kiln._private import distributed
from kiln._recording import effects
from kiln._recording.ops import Op

_FLIGHT = "kiln_flight"


class _Flight(effects.Pending):
    """A collective that has been started, on copies of what it writes to."""

    def __init__(self, op: Op, given: tuple[Any, ...]) -> None:
        arguments = op.with_copies(given)
        self._results = op.start(arguments)
        written = [*op.own_results(self._results), *op.targets(arguments)]
        super().__init__(written if op.written else self._results)

    def wait(self) -> None:
        distributed.wait_for(self._results)
        self._results = None


def new_ticket() -> torch.Tensor:
    """Only a tensor can pass from one step to another. Its value means nothing."""
    return torch.empty((), dtype=torch.uint8, device="cpu")


@dataclass(frozen=True)
class Start:
    op: Op

    def __call__(self, *arguments: Any) -> torch.Tensor:
        ticket, flight = new_ticket(), _Flight(self.op, arguments)
        effects.log_in_use().add(flight)
        vars(ticket)[_FLIGHT] = flight
        return ticket


def finish(ticket: torch.Tensor, *_operands: Any) -> Any:
    """It is given the operands too, so that the program leaves them alone until now."""
    return vars(ticket).pop(_FLIGHT).finish()


FINISH = _native.OpTraits(
    "python.wait_for_collective",
    has_effect=True,
    shares_memory=True,
    may_lower=False,
    checks_sizes=True,
    waits=True,
)
