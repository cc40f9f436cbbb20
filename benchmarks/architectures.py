"""How many architectures of transformers and timm replay whole, with fullgraph=True.

Each is shrunk, and called five times in a process of its own. One counts if its last call runs a
program and agrees with eager. Those that cannot be built or run small in eager are left out.

With --shapes, each is called at eight batch sizes and lengths, twice over. One counts if each call
of the second round runs a program, and there are at most four, or eight in training.

With --export, each is exported with a dynamic batch and length. One counts if its package needs no
libtorch, and agrees with eager at three other shapes.
"""

import argparse
import collections
import contextlib
import functools
import inspect
import multiprocessing
import signal
import tempfile
import warnings
from typing import Any

import kiln
import timm
import torch
import transformers as hf
from torch.utils._pytree import tree_leaves
from transformers.models.auto.modeling_auto import MODEL_MAPPING_NAMES

MOST_PARAMETERS, MOST_SECONDS, MOST_PROGRAMS = 40_000_000, 120, 4
SHAPES = ((2, 8), (3, 11), (4, 6), (2, 13), (5, 9), (3, 16), (6, 7), (4, 12))
Inputs = dict[str, Any]
SMALL = {
    2: "num_hidden_layers num_layers n_layer n_layers encoder_layers decoder_layers depth "
    "num_decoder_layers num_encoder_layers num_experts_per_tok num_attention_heads n_head n_heads "
    "num_heads encoder_attention_heads decoder_attention_heads num_key_value_heads",
    4: "num_experts num_local_experts n_routed_experts",
    32: "head_dim d_kv",
    64: "hidden_size d_model n_embd dim embed_dim intermediate_size d_ff ffn_dim encoder_ffn_dim "
    "decoder_ffn_dim moe_intermediate_size embedding_size shared_expert_intermediate_size",
}


def shrink(config: Any) -> Any:
    for size, names in SMALL.items():
        for name in names.split():
            with contextlib.suppress(Exception):
                if type(getattr(config, name)) is int:
                    setattr(config, name, size)
    for name, value in list(vars(config).items()):
        if isinstance(value, hf.PretrainedConfig):
            shrink(value)
        elif name.endswith("layer_types") and value:
            setattr(config, name, [value[0], value[-1]])
    return config


def small(build: Any) -> torch.nn.Module:
    with torch.device("meta"):
        if sum(p.numel() for p in build().parameters()) > MOST_PARAMETERS:
            raise ValueError("it is too large")
    return build()


def from_transformers(kind: str) -> tuple[torch.nn.Module, dict[str, Any]]:
    config = shrink(hf.AutoConfig.for_model(kind))
    model = small(lambda: hf.AutoModel.from_config(config))
    taken, inputs = inspect.signature(model.forward).parameters, {}
    if "input_ids" in taken:
        mask = (torch.arange(8) < torch.tensor([[8], [6]])).long()
        inputs = {"input_ids": torch.randint(3, 30, (2, 8)), "attention_mask": mask}
    if model.main_input_name == "pixel_values" or hasattr(model, "get_text_features"):
        side = getattr(getattr(config, "vision_config", config), "image_size", None) or 64
        sides = (side, side) if isinstance(side, int) else side
        inputs["pixel_values"] = torch.randn(2, getattr(config, "num_channels", 3), *sides)
    if model.main_input_name == "input_values":
        inputs["input_values"] = torch.randn(2, 4000)
    if "decoder_input_ids" in taken:
        inputs["decoder_input_ids"] = torch.randint(3, 30, (2, 5))
    return model, inputs


def from_timm(name: str) -> tuple[torch.nn.Module, dict[str, Any]]:
    model = small(lambda: timm.create_model(name))
    first = next(iter(inspect.signature(model.forward).parameters))
    return model, {first: torch.randn(1, *model.pretrained_cfg["input_size"])}


def reshaped(inputs: Inputs, batch: int, length: int) -> Inputs:
    """An image keeps its sides, which most models fix."""
    lengths = {"input_ids": length, "decoder_input_ids": length - 3}
    made = {name: torch.randn(batch, *x.shape[1:]) for name, x in inputs.items()}
    made |= {name: torch.randint(3, 30, (batch, n)) for name, n in lengths.items() if name in made}
    if "attention_mask" in made:
        made["attention_mask"] = (
            torch.arange(length) < length - torch.arange(batch)[:, None] % 3
        ).long()
    return made


def smallest_of_each_timm_family() -> list[str]:
    hints = ("test", "atto", "xxs", "pico", "nano", "tiny", "_t", "b0", "18", "small", "_s", "")

    def rank(name: str) -> tuple[int, str]:
        return next(k for k, hint in enumerate(hints) if hint in name), name

    families = (timm.list_models(module=module) for module in timm.list_modules())
    return [min(names, key=rank) for names in families if names]


def observe(model: Any, inputs: dict[str, Any], trains: bool) -> list[torch.Tensor]:
    torch.manual_seed(0)
    with torch.set_grad_enabled(trains):
        results = [x for x in tree_leaves(model(**inputs)) if isinstance(x, torch.Tensor)]
    if trains:
        results[0].sum().backward()
    return results


def agree(actual: list[torch.Tensor], expected: list[torch.Tensor]) -> bool:
    pairs = (
        map(torch.nan_to_num, map(torch.Tensor.double, both))
        for both in zip(actual, expected, strict=True)
    )
    return all(a.shape == b.shape and (a - b).norm() <= 1e-3 * b.norm() + 1e-6 for a, b in pairs)


def try_export(model: Any, first: Inputs) -> tuple[str, str]:
    dims = {
        "input_ids": {1: (length := torch.export.Dim("length", min=1, max=64))},
        "attention_mask": {1: length},
        "decoder_input_ids": {1: torch.export.Dim("answer", min=1, max=64)},
    }
    batch = {0: torch.export.Dim("batch", min=1, max=64)}
    with tempfile.TemporaryDirectory() as folder:
        path, shapes = f"{folder}/model.kiln", {name: batch | dims.get(name, {}) for name in first}
        try:
            summary = kiln.export(model, first, path=path, dynamic_shapes=shapes, target="native")
        except kiln.KilnError as error:
            return "refused", repr(str(error))[:600]
        loaded = kiln.load(path)
    for inputs in (reshaped(first, *shape) for shape in ((1, 13), (3, 11), (5, 20))):
        if not agree(observe(loaded, inputs, False), observe(model, inputs, False)):
            return "wrong", ""
    return "needs libtorch" if summary.needs_libtorch else "compiled", " ".join(
        summary.libtorch_ops
    )


def try_one(name: str, trains: bool, varies: bool, exports: bool) -> tuple[str, str, str]:
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    signal.alarm(MOST_SECONDS)
    library, _, own = name.partition(":")
    try:
        model, first = (from_timm if library == "timm" else from_transformers)(own)
        observe(model.train(trains), first, trains)  # Some rebuild their layers on a first call.
        batches = [reshaped(first, *shape) for shape in SHAPES] if varies or exports else [first]
        calls = [(inputs, observe(model, inputs, trains)) for inputs in batches]
    except (Exception, KeyboardInterrupt):
        return name, "left out", ""
    try:
        if exports:
            return name, *try_export(model, first)
        compiled = kiln.compile(model, fullgraph=True)
        for _ in range(2 if varies else 5):
            before = kiln.stats()["eager_runs"]
            if not all(agree(observe(compiled, x, trains), expected) for x, expected in calls):
                return name, "wrong", ""
            if kiln.stats()["eager_runs"] == before:
                break
        else:
            return name, "not replayed", "its last calls were eager"
    except (Exception, KeyboardInterrupt) as error:
        return name, "not replayed", repr(error)[:400]
    if (programs := kiln.stats()["programs"]) > MOST_PROGRAMS * (1 + trains):
        return name, "not replayed", f"it takes {programs} programs"
    return name, "compiled", ""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="such as transformers:bert or timm:resnet18")
    parser.add_argument("--train", action="store_true")
    parser.add_argument("--shapes", action="store_true")
    parser.add_argument("--export", action="store_true")
    parser.add_argument("--jobs", type=int, default=1)
    given = parser.parse_args()
    names = given.names or [
        *(f"transformers:{kind}" for kind in MODEL_MAPPING_NAMES),
        *(
            f"timm:{name}"
            for name in smallest_of_each_timm_family()
            if not (given.shapes or given.export)
        ),
    ]
    warnings.simplefilter("ignore")
    hf.logging.set_verbosity_error()
    torch.set_num_threads(1)
    hf.LlamaModel, hf.AutoModel  # noqa: B018 (each child would otherwise import all of this)
    counts: collections.Counter[str] = collections.Counter()
    with multiprocessing.get_context("fork").Pool(given.jobs, maxtasksperchild=1) as pool:
        for name, verdict, why in pool.imap(
            functools.partial(
                try_one, trains=given.train, varies=given.shapes, exports=given.export
            ),
            names,
        ):
            counts[verdict] += 1
            print(name, verdict, why, flush=True)
    tried = counts.total() - counts["left out"]
    print(f"{counts['compiled']} of {tried} count, and {counts['wrong']} are wrong")


if __name__ == "__main__":
    main()
