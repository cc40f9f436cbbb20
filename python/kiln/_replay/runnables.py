"""Programs, together with where their arguments lie in a list that their caller makes."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from kiln._private import eager
from kiln._programs.compiler import Program
from kiln._recording import wrappers
from kiln._recording.backward import Pattern


class Runnable:
    def __init__(self, program: Program, order: list[int], literals: list[torch.Tensor]) -> None:
        self.program, self.order, self._literals = program, order, literals
        self._calls_pytorch = not all(is_kernel for _, is_kernel in program.steps())

    def arguments(self, given: list[Any]) -> list[Any]:
        table = given + self._literals if self._literals else given
        return [table[k] for k in self.order]

    def run(self, arguments: list[Any]) -> Any:
        if not self._calls_pytorch:
            return self.program.run(arguments)
        with eager.as_recorded():
            return self.program.run(arguments)


class Stage(NamedTuple):
    """Its first results are the gradients at these `positions`, and later stages take the rest."""

    runnable: Runnable
    positions: list[int]


class Backward:
    """It takes a gradient or None for each differentiable result, and then the saved values.

    The `saved_count` tensors among those begin at `first_saved`.
    """

    def __init__(
        self,
        pattern: Pattern,
        stages: list[Stage],
        gradients: wrappers.Gradients,
        first_saved: int,
        saved_count: int,
    ) -> None:
        self.pattern, self._stages, self._gradients = pattern, stages, gradients
        last_uses = {k: number for number, own in enumerate(stages) for k in own.runnable.order}
        # The positions among the saved tensors of those that it reads.
        self.saved_tensors = {k for k in range(saved_count) if first_saved + k in last_uses}
        self._kept_after = [
            {k for k, last in last_uses.items() if last > number} for number in range(len(stages))
        ]
        # A subclass's gradient is put together from several results, so it waits for all stages.
        plain = [own for own in gradients if isinstance(own, int)]
        self._is_plain = len(plain) == len(gradients)
        # By stage, the targets whose gradients it gives.
        self.targets = [[plain[k] for k in own.positions] for own in stages if self._is_plain]

    def run(self, given: list[Any]) -> Iterator[dict[int, torch.Tensor] | None]:
        """Gives gradients by target, some at a time, or None once a check has failed.

        It empties `given` as it goes, so that each value is freed after its last use.
        """
        ready: dict[int, torch.Tensor] = {}
        for number, (runnable, positions) in enumerate(self._stages):
            arguments = runnable.arguments(given)
            kept = self._kept_after[number]
            given[:] = [x if k in kept else None for k, x in enumerate(given)] if kept else ()
            outputs = runnable.run(arguments)
            if type(outputs) is not list:
                yield None
                return
            given += outputs[len(positions) :]
            keys = self.targets[number] if self._is_plain else positions
            ready.update(zip(keys, outputs, strict=False))
            del outputs
            if self._is_plain:
                yield ready
                ready = {}
        if not self._is_plain:
            yield wrappers.by_target(self._gradients, [ready.pop(k) for k in sorted(ready)])
