"""Writes a language model as one package for both prefill and decoding. See cpp/generate.cpp."""

import argparse
from pathlib import Path
from typing import Any

import kiln
import torch
import transformers as hf

STATE = ("keys", "values", "cumulative_length")


class Generator(torch.nn.Module):
    """Takes the tokens that it has not seen, and gives the likeliest next one.

    The KV cache is held in buffers, so each instance of the package gets its own.
    """

    def __init__(self, model: hf.PreTrainedModel, context: int) -> None:
        super().__init__()
        self.model, self.context = model, context
        cache = hf.StaticCache(model.config, context)
        model(torch.zeros(1, 1, dtype=torch.long, device=model.device), past_key_values=cache)
        for k, layer in enumerate(cache.layers):
            for name in STATE:
                self.register_buffer(f"{name}{k}", torch.zeros_like(getattr(layer, name)))

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        cache = hf.StaticCache(self.model.config, self.context)
        for k, layer in enumerate(cache.layers):
            vars(layer).update({name: getattr(self, f"{name}{k}") for name in STATE})
            layer.is_initialized, layer.device = True, tokens.device
        logits = self.model(tokens, past_key_values=cache, logits_to_keep=1).logits
        return logits[:, -1].argmax(-1)


@torch.no_grad()
def export(model: hf.PreTrainedModel, path: Path, context: int) -> Any:
    tokens = torch.zeros(1, 3, dtype=torch.long, device=model.device)
    sizes = [{1: torch.export.Dim("length", max=context - 1)}]
    return kiln.export(Generator(model, context), (tokens,), path=path, dynamic_shapes=sizes)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path", type=Path, nargs="?", default="generator.kiln")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--context", type=int, default=1024, help="the most tokens in all")
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()
    model = hf.AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    print(export(model.to(args.device), args.path, args.context))


if __name__ == "__main__":
    main()
