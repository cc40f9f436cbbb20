"""Keeps usable the autograd nodes that were made with stand-ins.

They hold SymInts for good, which PyTorch's kernels do not take. So each runs under a mode that
gives the kernels plain numbers, and so do the nodes that it makes under create_graph.
"""

from collections.abc import Callable, Iterable
from typing import Any

import torch

from kiln._private import autograd, eager
from kiln._symbolic.shells import Shells


class _Plainly(eager.Mode):
    def __init__(self, shells: Shells, is_recorded: Callable[[], bool]) -> None:
        self._shells, self._is_recorded = shells, is_recorded
        self._first_node = 0

    def __torch_dispatch__(self, overload: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        with eager.with_conjugation():
            return self._shells.run(overload, args, kwargs or {})

    def _enter(self, _gradients: Any) -> None:
        # Autograd restores the thread's modes after each node.
        if not self._is_recorded():
            eager.push_mode(self)
        self._first_node = autograd.next_sequence_number()

    def _leave(self, gradients: Any, _given: Any) -> None:
        if torch.is_grad_enabled():
            self.serve(gradients, self._first_node)

    def serve(self, tensors: Iterable[torch.Tensor | None], first_node: int) -> None:
        last_node = autograd.next_sequence_number()
        pending: list[Any] = [tensor.grad_fn for tensor in tensors if tensor is not None]
        seen = set()
        while pending:
            node = pending.pop()
            if node is None or node in seen:
                continue
            seen.add(node)
            if first_node <= autograd.sequence_number(node) < last_node:
                node.register_prehook(self._enter)
                node.register_hook(self._leave)
                pending += [other for other, _ in node.next_functions]


def keep_usable(
    shells: Shells,
    tensors: Iterable[torch.Tensor],
    first_node: int,
    is_recorded: Callable[[], bool],
) -> None:
    """For the nodes from `first_node` on that lead to these. A recorded pass has its own mode."""
    _Plainly(shells, is_recorded).serve(tensors, first_node)


for _method in (_Plainly.__torch_dispatch__, _Plainly._enter, _Plainly._leave):
    eager.hide_from_dynamo(_method.__code__)
