"""The fused kernels that KILN_DUMP_DIR shows are valid input for their parser."""

import re
from pathlib import Path

import pytest
import torch
from architectures import ARCHITECTURES
from harness import Machine
from kiln import _native


def words_by_line(text: str) -> list[list[str]]:
    """The terms of a sum print in the order that they were first made, which parsing changes."""
    return [sorted(re.findall(r"-?[\w.%]+", line)) for line in text.splitlines()]


@pytest.mark.parametrize("name", ["qwen3", "unet"])
def test_the_kernels_of_a_training_step_parse_back(
    machine: Machine, name: str, tmp_path: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    monkeypatch.setenv("KILN_DUMP_DIR", str(tmp_path))
    model, inputs = ARCHITECTURES[name]()
    compiled = machine.capture(model.to(machine.device))
    for _ in range(2):
        result = compiled(**machine.place(inputs))
        torch.sum(getattr(result, "last_hidden_state", result)).backward()
    dumps = list(tmp_path.glob("*-fuse.txt"))
    assert len(dumps) >= 2
    for path in dumps:
        prefix, number, _ = path.name.rsplit("-", 2)
        graph = (tmp_path / f"{prefix}-{int(number) - 1}-layout.ir").read_text()
        kernels = path.read_text()
        assert "reduce." in kernels
        assert words_by_line(_native.reprint_kernels(graph, kernels)) == words_by_line(kernels)
