"""torch.compile's `mode` and `options`."""

import difflib
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

MODES = ("default", "lite", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs")

# Kiln's name for each option that it honours, by the names that it answers to.
HONOURED = {
    "cuda_graphs": "cuda_graphs",
    "triton.cudagraphs": "cuda_graphs",
    "cache": "cache",
    "fx_graph_cache": "cache",
    "freezing": "freezing",
}

# Inductor's options for what Kiln always does, or that only permit or tune. See docs/options.md.
ACCEPTED = (
    "aggressive_fusion",
    "combo_kernels",
    "compile_threads",
    "conv_1x1_as_mm",
    "coordinate_descent_check_all_directions",
    "coordinate_descent_tuning",
    "cpp_wrapper",
    "emulate_precision_casts",
    "epilogue_fusion",
    "fallback_random",
    "fx_graph_remote_cache",
    "graph_partition",
    "layout_optimization",
    "max_autotune",
    "max_autotune_gemm",
    "max_autotune_pointwise",
    "memory_planning",
    "pattern_matcher",
    "shape_padding",
    "size_asserts",
    "trace.enabled",
    "triton.cudagraph_skip_dynamic_graphs",
    "triton.cudagraph_support_input_mutation",
    "triton.cudagraph_trees",
    "triton.unique_kernel_names",
)


@dataclass(frozen=True)
class Options:
    cuda_graphs: bool = True
    cache: bool = True
    freezing: bool = False


def _check_choice(kind: str, choice: str, known: Collection[str]) -> None:
    if choice not in known:
        nearest = difflib.get_close_matches(choice, known, n=1)
        advice = f"Did you mean {nearest[0]!r}?" if nearest else f"It knows {', '.join(known)}."
        raise ValueError(f"Kiln has no {kind} {choice!r}. {advice}")


def parse_options(mode: str, options: Mapping[str, Any]) -> Options:
    _check_choice("mode", mode, MODES)
    chosen = {"cuda_graphs": not mode.endswith("no-cudagraphs")}
    for given, value in options.items():
        name = str(given).replace("-", "_")
        _check_choice("option", name, [*HONOURED, *ACCEPTED])
        if name in HONOURED:
            if not isinstance(value, bool):
                raise TypeError(f"Kiln's option {name!r} takes True or False, not {value!r}")
            chosen[HONOURED[name]] = value
    return Options(**chosen)
