"""Greedy decoding with 8-bit weights, in a plain loop whose whole step is compiled.

`generate` runs its own Python between steps. Here the choice of the token is part of the program.
"""

import argparse
import sys
import time
from collections.abc import Callable
from typing import Any

import kiln
import torch
import torch.nn.functional as F
import transformers
from torch import nn

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


class Int8Linear(nn.Module):
    """Eager would make the whole matrix of floats on each call. Kiln reads only the bytes."""

    def __init__(self, layer: nn.Linear) -> None:
        super().__init__()
        weight = layer.weight.detach()
        self.scales = nn.Buffer(weight.abs().amax(1, keepdim=True) / 127)
        self.codes = nn.Buffer((weight / self.scales).round().to(torch.int8))
        self.bias = layer.bias

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return F.linear(x, self.codes.to(x.dtype) * self.scales, self.bias)


@torch.no_grad()
def decode(step: Callable[..., torch.Tensor], prompt: torch.Tensor, cache: Any, count: int) -> Any:
    tokens = [step(prompt, cache)]
    for _ in range(count - 1):
        tokens.append(step(tokens[-1], cache))
    return torch.cat(tokens, 1)


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--prompt", default="A kiln is an oven that")
    parser.add_argument("--tokens", type=int, default=12)
    args = parser.parse_args(arguments)
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).eval()
    for name, layer in list(model.named_modules()):
        if isinstance(layer, nn.Linear):
            model.set_submodule(name, Int8Linear(layer))

    def step(ids: torch.Tensor, cache: Any) -> torch.Tensor:
        logits: torch.Tensor = model(ids, past_key_values=cache, logits_to_keep=1).logits
        return logits.argmax(-1)

    prompt = tokenizer(args.prompt, return_tensors="pt").input_ids
    compiled, texts = kiln.compile(step), []
    for name, function in (("eager", step), ("compiling", compiled), ("compiled", compiled)):
        began = time.perf_counter()
        tokens = decode(
            function, prompt, transformers.DynamicCache(config=model.config), args.tokens
        )
        texts.append(tokenizer.decode(tokens[0]))
        print(f"{name:>9}: {time.perf_counter() - began:5.2f} s  {args.prompt}{texts[-1]!r}")
    return 0 if len(set(texts)) == 1 else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
