"""Autograd's graph, its engine and its hooks."""

import functools
import inspect
import sys
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any

import torch
from torch.autograd.graph import GradientEdge, Node

_C: Any = torch._C
_RUN_BACKWARD = torch.autograd.graph._engine_run_backward.__code__

next_sequence_number: Callable[[], int] = _C._autograd._get_sequence_nr
current_node: Callable[[], Node | None] = _C._current_autograd_node
graph_task: Callable[[], int] = _C._current_graph_task_id
keeps_graph: Callable[[], bool] = _C._autograd._get_current_graph_task_keep_graph
# True in a backward pass that was not asked for only some gradients.
wants_every_gradient: Callable[[], bool] = torch.autograd._is_checkpoint_valid
run_engine = torch.autograd.Variable._execution_engine.run_backward
saved_tensor_hooks = functools.partial(_C._autograd._top_saved_tensors_default_hooks, False)


def sequence_number(node: Node) -> int:
    return node._sequence_nr()


def schedule_before(node: Any, other: Node) -> None:
    """Of two nodes that are ready, the one with the higher number runs. Each thread counts anew."""
    node._set_sequence_nr(max(node._sequence_nr(), other._sequence_nr() + 1))


def is_written_in_python(node: Node | None) -> bool:
    return isinstance(node, _C._FunctionBase)


def function_of(node: Any) -> type | None:
    """The custom Function that made it."""
    return getattr(node, "_forward_cls", None)


@functools.cache
def _names_of_saved(kind: type) -> list[str]:
    return [name for name in dir(kind) if name.startswith("_raw_saved_")]


def saved_by(node: Node) -> list[Any]:
    """The tensors that it keeps for its backward, or what hooks have packed them into."""
    found: list[Any] = []
    for name in _names_of_saved(type(node)):
        saved = getattr(node, name)
        found += [one.data for one in (saved if type(saved) is tuple else [saved]) if one]
    # A write to a view hides the node of the op that made it, and can be run only once.
    return [node] if node.name().endswith("CopySlices") else [x for x in found if x is not None]


def will_execute(node: Node | None) -> bool:
    try:
        return node is not None and _C._will_engine_execute_node(node)
    except RuntimeError:  # a leaf whose gradient torch.autograd.grad returns
        return True


def requested_edges() -> list[tuple[Node | None, int]] | None:
    """What the backward passes now under way were given, as roots or as `inputs`, on any thread.

    The engine does not tell a node whose gradient is asked for from one that lies on the way. None
    if no such pass was started from Python.
    """
    requests = []
    for innermost in sys._current_frames().values():
        frame: FrameType | None = innermost
        while frame is not None:
            if frame.f_code is _RUN_BACKWARD:
                requests += [*frame.f_locals["args"], *frame.f_locals["kwargs"].values()]
            frame = frame.f_back
    given = [x for request in requests if isinstance(request, tuple | list) for x in request]
    return [
        (x.node if isinstance(x, GradientEdge) else x.grad_fn, x.output_nr)
        for x in given
        if isinstance(x, torch.Tensor | GradientEdge)
    ] or None


def after_backward(callback: Callable[[], Any]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def direct_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`apply` without its Python wrapper, which inspects every argument for torch.func."""
    apply: Callable[..., Any] = super(torch.autograd.Function, function).apply  # type: ignore[misc]
    return apply


def call_backward_directly(function: Any) -> None:
    """Its nodes then leave out PyTorch's Python wrapper."""
    function._backward_cls.apply = function.backward


def hooks_of(tensor: torch.Tensor) -> list[dict[Any, Any]]:
    both: Any = (tensor._backward_hooks, tensor._post_accumulate_grad_hooks)
    return [hooks for hooks in both if hooks]


def hooks_set_aside(
    tensors: Sequence[torch.Tensor],
) -> list[tuple[Callable[[], object], Callable[[], object]]]:
    """Gives changes for _native.call_within."""
    tables = [hooks for tensor in tensors for hooks in hooks_of(tensor)]
    return [(hooks.clear, functools.partial(hooks.update, dict(hooks))) for hooks in tables]


def is_watched(tensor: torch.Tensor) -> bool:
    """Says whether anything will see this pass's gradient of the tensor, which is no leaf."""
    requested = [] if wants_every_gradient() else requested_edges() or []
    is_requested = (tensor.grad_fn, tensor.output_nr) in requested
    return bool(tensor._backward_hooks) or tensor.retains_grad or is_requested


def saves_through_hooks(node: Any) -> bool:
    return any(saved and saved.unpack_hook for saved in node._raw_saved_tensors)


def saved_unchecked(node: Any) -> list[Any]:
    """Gives what a custom Function has saved without hooks, even if that has changed since."""
    return [saved.data for saved in node._raw_saved_tensors]


def _sparing_none(hook: Callable[[Any], Any]) -> Callable[[Any], Any]:
    return lambda gradient: None if gradient is None else hook(gradient)


def spare_hooks_none(tensor: torch.Tensor) -> None:
    """For the rest of this backward pass. Autograd would call them though no gradient arrives."""
    hooks: Any = tensor._backward_hooks
    if not hooks:
        return
    originals = dict(hooks)
    for key, hook in originals.items():
        hooks[key] = _sparing_none(hook)
    wrapped = dict(hooks)
    after_backward(
        lambda: hooks.update({k: v for k, v in originals.items() if hooks.get(k) is wrapped[k]})
    )


class _ResultHooks(dict[int, Any]):
    """A node may run for the sake of one result, and then has no gradient for another."""

    def __setitem__(self, key: int, hook: Callable[[Any], Any]) -> None:
        super().__setitem__(key, _sparing_none(hook))


def note_hooks(function: type[torch.autograd.Function]) -> None:
    """Lets `has_hooks` answer for the nodes of this function."""
    kind: Any = function._backward_cls

    def on_tensor(node: Any, tensor: Any) -> None:
        tensor._backward_hooks = hooks = _ResultHooks(tensor._backward_hooks)
        node.hooks = {**node.hooks, tensor.output_nr: hooks}
        _C._FunctionBase._register_hook_dict(node, tensor)

    def on_node(register: Callable[..., Any]) -> Callable[..., Any]:
        def noted(node: Any, hook: Any) -> Any:
            node.is_hooked = True
            return register(node, hook)

        return noted

    kind.hooks, kind.is_hooked, kind._register_hook_dict = {}, False, on_tensor
    kind.register_hook = on_node(kind.register_hook)
    kind.register_prehook = on_node(kind.register_prehook)


def has_hooks(node: Any, output: int) -> bool:
    return bool(node.is_hooked or node.hooks.get(output))


def checkpoint_under_way() -> tuple[Any, Any] | None:
    """If tensors are being saved for non-reentrant checkpointing: an object that stands for the
    checkpoint, and one for this recomputation of it, or None in its first run."""
    hooks: Any = saved_tensor_hooks() or (None, None)
    pack, unpack = hooks
    if getattr(pack, "__module__", None) != "torch.utils.checkpoint":
        return None
    pack = inspect.unwrap(pack)
    cells = dict(zip(pack.__code__.co_freevars, pack.__closure__ or (), strict=True))
    if "target_frame_ref" in cells:
        return cells["target_frame_ref"].cell_contents(), unpack
    return (cells["frame"].cell_contents, None) if "frame" in cells else None
