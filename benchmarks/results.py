"""The results file: a line of JSON for each measuring process, appended as it finishes."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

GRAPHS = "reduce-overhead"  # Inductor with CUDA graphs
BACKEND = "backend"  # torch.compile(backend="kiln"); "kiln" is kiln.compile
RUNNERS = ("eager", "inductor", GRAPHS, BACKEND, "kiln")

# A workload's processes, in order. The race starts Kiln first, which gives Kiln's warm start.
STAGES = (
    "kiln_cold",
    "backend_cold",
    "inductor_cold",
    "inductor_warm",
    "graphs_memory",
    "race",
    "whole_output",
)

Figures = dict[str, Any]


class Key(NamedTuple):
    run: str
    device: str
    workload: str
    stage: str


@dataclass
class Result:
    """All that one run found out about one workload."""

    run: str = ""
    machine: str = ""
    failure: str = ""
    figures: dict[str, Figures] = field(default_factory=lambda: {name: {} for name in RUNNERS})


def append(path: Path, key: Key, **fields: object) -> None:
    with path.open("a") as file:
        file.write(json.dumps({**key._asdict(), **fields}) + "\n")


def load(path: Path, device: str) -> dict[str, Result]:
    """Each workload's latest run on the device."""
    latest: dict[str, Result] = {}
    for line in path.read_text().splitlines():
        row = json.loads(line)
        if row["device"] != device:
            continue
        result = latest.get(row["workload"])
        if result is None or result.run != row["run"]:
            result = latest[row["workload"]] = Result(row["run"])
        result.machine = row.get("machine", result.machine)
        result.failure = row.get("failure", result.failure)
        for runner, figures in row.get("figures", {}).items():
            result.figures[runner].update(figures)
    return latest


def own_stages(compile_seconds: dict[str, float]) -> dict[str, float]:
    """Kiln's compile time without what the C compiler, NVRTC and PyTorch took."""
    return {k: v for k, v in compile_seconds.items() if k not in ("toolchain", "pytorch")}
