"""Export beside kiln.compile with freezing, on the CPU, from empty caches."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any

import kiln
import numpy as np
import timm
import torch
import transformers as hf
from torch.export import Dim

ROUNDS = 9


def tokens(*shape: int) -> torch.Tensor:
    return torch.randint(1000, shape)


# Each gives a model, its example and its dynamic shapes.
MODELS: dict[str, Callable[[], tuple[torch.nn.Module, torch.Tensor, Any]]] = {
    "minilm": lambda: (
        hf.AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2"),
        tokens(8, 64),
        [{0: Dim("batch"), 1: Dim("length", max=512)}],
    ),
    "smollm2": lambda: (
        hf.AutoModelForCausalLM.from_pretrained(
            "HuggingFaceTB/SmolLM2-135M-Instruct", dtype=torch.float32
        ),
        tokens(1, 128),
        [{1: Dim("length", max=2048)}],
    ),
    "resnet18": lambda: (timm.create_model("resnet18").eval(), torch.randn(8, 3, 224, 224), None),
}


def seconds(function: Callable[..., Any], *args: Any, **kwargs: Any) -> float:
    start = time.perf_counter()
    function(*args, **kwargs)
    return time.perf_counter() - start


def medians(*functions: Callable[[], Any]) -> list[float]:
    rounds = [list(map(seconds, functions)) for _ in range(ROUNDS)]
    return list(map(statistics.median, zip(*rounds, strict=True)))


@torch.no_grad()
def race(name: str, path: str) -> None:
    model, x, shapes = MODELS[name]()
    exporting = seconds(kiln.export, model, x, path=path, dynamic_shapes=shapes)
    compiled, start = kiln.compile(model, freezing=True), time.perf_counter()
    compiled(x), compiled(x)
    cold, loaded = time.perf_counter() - start, kiln.load(path)
    frozen, packaged = medians(lambda: compiled(x), lambda: loaded(x))
    figures = f"{cold:.1f} | {exporting:.1f} | {frozen * 1e3:.1f} | {packaged * 1e3:.1f}"
    print(f"| `{name}` | {figures} |", flush=True)


def time_the_command(folder: str) -> None:
    kiln.export(torch.nn.Linear(8, 8), torch.ones(2, 8), path=f"{folder}/small.kiln")
    np.save(f"{folder}/x.npy", np.ones((2, 8), np.float32))

    def python(*words: str) -> Callable[[], Any]:
        return lambda: subprocess.check_output([sys.executable, *words], cwd=folder)

    run, bare = medians(
        python("-m", "kiln", "run", "small.kiln", "x.npy"), python("-c", "import torch")
    )
    print(f"`kiln run` takes {run:.2f} s, and importing PyTorch {bare:.2f} s.")


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        os.environ["KILN_CACHE_DIR"] = folder
        if sys.argv[1:]:
            return race(sys.argv[1], f"{folder}/model.kiln")
        print("| Model | Cold start s | Export s | Frozen ms | Package ms |")
        print("|---|---:|---:|---:|---:|")
        for name in MODELS:
            sys.stdout.flush()
            subprocess.run([sys.executable, __file__, name], check=True)
        return time_the_command(folder)


if __name__ == "__main__":
    main()
