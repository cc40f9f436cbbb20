"""What a call of kiln.compile costs beyond its kernels, in microseconds."""

import argparse
import timeit
from collections.abc import Callable

import kiln
import torch
import transformers as hf
from kiln import _native

LAYERS = 30


def microseconds(*functions: Callable[[], object]) -> list[float]:
    """The best of many interleaved rounds, since noise only adds."""
    rounds = [[timeit.timeit(f, number=500) / 500 * 1e6 for f in functions] for _ in range(40)]
    return [min(times) for times in zip(*rounds, strict=True)]


def two_ops(x: torch.Tensor) -> torch.Tensor:
    return (x + 1).relu()


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    device = parser.parse_args().device

    x, compiled = torch.ones(16, device=device), kiln.compile(two_ops, fullgraph=True)
    eager, ours = microseconds(lambda: two_ops(x), lambda: compiled(x))
    print(f"a function of two ops: eager {eager:.1f}, Kiln {ours:.1f}")

    sizes = {"hidden_size": 64, "intermediate_size": 64, "vocab_size": 64}
    config = hf.LlamaConfig(num_hidden_layers=LAYERS, num_attention_heads=2, **sizes)
    model = hf.LlamaForCausalLM(config).to(device).eval()
    ids = torch.zeros(1, 4, dtype=torch.long, device=device)
    compiled = kiln.compile(lambda y: model(y, use_cache=False).logits, fullgraph=True)
    for _ in range(2):
        compiled(ids)
    [[variant]] = compiled._variants.values()

    def guards() -> None:
        assert variant.guards.check(_native.Arguments(compiled._types, (ids,), {}))

    print(f"the guards of a Llama of {LAYERS} layers: {microseconds(guards)[0]:.1f}")


if __name__ == "__main__":
    main()
