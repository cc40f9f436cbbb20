"""Three whole jobs on pretrained models, under eager, Inductor and Kiln, each in a new process."""

import argparse
import multiprocessing
import os
import random
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple

import kiln
import report
import torch
import transformers as hf
import workloads
from measure import describe_machine
from results import Figures, Result
from run import CACHE_VARIABLES, HERE, PAGE

sys.path.append(str(HERE.parent / "examples"))
import fine_tune

EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
CONTEXT = 1024
# For machines without the models' files.
SHAPES = {
    EMBEDDER: hf.BertConfig(hidden_size=384, intermediate_size=1536, num_hidden_layers=6),
    fine_tune.MODEL: workloads.llama_config(gpu=False),
}
RUNNERS = {"eager": "Eager", "inductor": "Inductor", "kiln": "Kiln"}
COLUMNS = [
    *(
        report.Column(f"{title}: {what}", report.figure(runner, key), "{:.1f}", False)
        for what, key in (("total s", "total_s"), ("settled ms", "ms"))
        for runner, title in RUNNERS.items()
    ),
    report.Column("Kiln programs", report.figure("kiln", "programs"), "{}", False),
    report.Column("Kiln error", report.figure("kiln", "error"), "{:.1e}", False),
]

# Sets up, and gives a value to compare for each step. With it comes how many items the step did.
Steps = Iterator[tuple[torch.Tensor, int]]


class Setting(NamedTuple):
    runner: str
    device: str
    steps: int
    has_random_weights: bool

    def load(self, kind: Any, name: str) -> Any:
        if self.has_random_weights:
            return kind.from_config(SHAPES[name]).eval()
        return kind.from_pretrained(name, dtype=torch.float32)

    def tokenizer(self) -> Any:
        if self.has_random_weights:
            return hf.ByT5Tokenizer()  # It needs no files.
        return hf.AutoTokenizer.from_pretrained(fine_tune.MODEL)

    def compile(self, model: Any) -> Any:
        compilers = {"inductor": torch.compile, "kiln": kiln.compile}
        return compilers.get(self.runner, lambda same: same)(model.to(self.device))


def embed(setting: Setting) -> Steps:
    model, device = setting.compile(setting.load(hf.AutoModel, EMBEDDER)), setting.device

    @torch.no_grad()
    def step(seed: int) -> tuple[torch.Tensor, int]:
        torch.manual_seed(seed)
        lengths = torch.randint(4, 100, (random.Random(seed).randint(1, 16), 1))
        mask = (torch.arange(int(lengths.max())) < lengths).long().to(device)
        ids = torch.randint(999, 30000, mask.shape).to(device) * mask
        states = model(input_ids=ids, attention_mask=mask).last_hidden_state
        return ((states * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)).cpu(), 1

    return map(step, range(setting.steps))


def tune(setting: Setting) -> Steps:
    model = fine_tune.with_lora(setting.load(hf.AutoModelForCausalLM, fine_tune.MODEL))
    batches = list(fine_tune.sums(setting.tokenizer(), setting.steps))
    losses = fine_tune.train(setting.compile(model), batches)
    return ((torch.tensor(loss), 1) for loss in losses)


def generate(setting: Setting) -> Steps:
    """A request for each 25 steps of the other jobs. An item is a token."""
    runner, device = setting.runner, setting.device
    model = setting.load(hf.AutoModelForCausalLM, fine_tune.MODEL).to(device)
    config = hf.CompileConfig(mode="reduce-overhead" if device == "cuda" else "default")
    config._compile_all_devices = True
    settings = {"do_sample": False, "min_new_tokens": 64, "max_new_tokens": 64}
    settings |= {"compile_config": config} if runner == "inductor" else {"disable_compile": True}
    ours = kiln.compile(model) if runner == "kiln" else model
    tokenizer, cache = setting.tokenizer(), hf.StaticCache(model.config, CONTEXT)

    def step(number: int) -> tuple[torch.Tensor, int]:
        prompt = tokenizer(f"Here are {number % 8 + 2} facts about pottery.", return_tensors="pt")
        cache.reset()
        return ours.generate(**prompt.to(device), past_key_values=cache, **settings).cpu(), 64

    return map(step, range(max(setting.steps // 25, 2)))


JOBS: dict[str, Callable[[Setting], Steps]] = {
    "embed": embed,
    "fine_tune": tune,
    "generate": generate,
}


def measure(name: str, setting: Setting) -> tuple[Figures, list[float]]:
    with tempfile.TemporaryDirectory() as caches:
        os.environ.update({variable: f"{caches}/{variable}" for variable in CACHE_VARIABLES})
        torch.manual_seed(0)
        steps, values, each = JOBS[name](setting), [], []
        began = last = time.perf_counter()
        for value, items in steps:
            values += value.flatten().tolist()
            each.append((time.perf_counter() - last) / items)
            last = time.perf_counter()
    settled = statistics.mean(each[len(each) // 2 :])
    figures = {"total_s": last - began, "ms": settled * 1e3, "programs": kiln.stats()["programs"]}
    print(name, setting.runner, figures, file=sys.stderr)
    return figures, values


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", default=list(JOBS), help=", ".join(JOBS))
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--random-weights", action="store_true", help="downloads nothing")
    parser.add_argument("--quick", action="store_true", help="only Kiln and eager; writes no docs")
    args = parser.parse_args()
    measured = {}
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, spawn, max_tasks_per_child=1) as pool:
        for name in args.jobs:
            machine = describe_machine(args.device, torch.float32)
            result = measured[name] = Result(
                machine=machine + ", random weights" * args.random_weights
            )
            values = {}
            for runner in ("eager", "kiln") if args.quick else RUNNERS:
                setting = Setting(runner, args.device, args.steps, args.random_weights)
                job = pool.submit(measure, name, setting)
                result.figures[runner], values[runner] = job.result()
            ours, eagers = (
                torch.tensor(values["kiln"]).double(),
                torch.tensor(values["eager"]).double(),
            )
            result.figures["kiln"]["error"] = ((ours - eagers).norm() / eagers.norm()).item()
    table = report.render(measured, {"Jobs": COLUMNS})
    print(table)
    if not args.quick:
        report.write_section(PAGE, f"{args.device} jobs", table)


if __name__ == "__main__":
    main()
