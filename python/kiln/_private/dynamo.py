"""Dynamo's graphs, and what it knows about the frame that it is tracing."""

import re
from collections.abc import Callable
from types import CodeType
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node, _lazy_graph_module


def example_of(node: Node) -> Any:
    return node.meta.get("example_value")


def reads_data(node: Node) -> bool:
    """Whether it gives a number or a size that depends on a tensor's values."""
    example = example_of(node)
    return "unbacked_bindings" in node.meta or isinstance(example, torch.SymInt | torch.SymFloat)


def new_module(owner: GraphModule, graph: Graph) -> GraphModule:
    """It takes its attributes from `owner`, and generates its code only when it first runs."""
    return _lazy_graph_module._LazyGraphModule(owner, graph)


def higher_order_name(target: Any) -> str:
    return target.name() if isinstance(target, torch._ops.HigherOrderOperator) else ""


def checkpoint_contexts(subgraph: GraphModule) -> Callable[..., Any] | None:
    """The `context_fn` of selective checkpointing."""
    contexts: Callable[..., Any] | None = subgraph.meta.get("_checkpoint_context_fn")
    return contexts


def is_dynamos_helper(target: Any) -> bool:
    """These call hooks or switch streams. The others only adapt NumPy's functions, or bind the
    arguments of DTensor's."""
    home = getattr(target, "__module__", None) or ""
    homes = ("torch._ops.streams", "torch._ops.inductor", "torch._dynamo")
    only_binds = getattr(target, "__qualname__", "").endswith("fn_with_prim_types")
    return home.startswith(homes) and home != "torch._dynamo.utils" and not only_binds


def graph_break(module: GraphModule) -> tuple[str, str] | None:
    """Why Dynamo ended this graph early, and at which line."""
    cause = getattr(module, "compile_subgraph_reason", None)
    if cause is None or not cause.graph_break or not cause.user_stack:
        return None
    frame = cause.user_stack[-1]
    return str(cause.reason).partition("\n")[0], f"{frame.filename}:{frame.lineno}"


def wants_full_graph() -> bool:
    """Whether the function that Dynamo is tracing was compiled with fullgraph=True."""
    from torch._dynamo import symbolic_convert

    tracer = getattr(symbolic_convert.tls, "current_tx", None)
    return tracer is not None and bool(tracer.one_graph)


def failed_guard() -> tuple[str, str, CodeType] | None:
    """Why Dynamo is tracing a function once more, the line if it gives one, and the function."""
    from torch._dynamo import symbolic_convert, utils

    tracer = getattr(symbolic_convert.tls, "current_tx", None)
    context = torch._guards.CompileContext.current_compile_id()
    if tracer is None or context is None or not context.frame_compile_id:
        return None
    code = tracer.f_code
    failures = utils.guard_failures.get(code)
    if not failures:
        return None
    # Each earlier trace has added one, the latest used first. A comment may give the user's line.
    text = str(failures[-context.frame_compile_id :][0]).partition("\n")[0]
    guard = re.sub(r"^[\d/]+: ", "", text.partition("  #")[0]).strip()
    line = re.search(r"# (\S+:\d+) in ", text)
    return f"a guard fails: {guard}", line[1] if line else "", code
