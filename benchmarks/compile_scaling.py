"""Shows how the time in Kiln's own stages grows with the number of ops in a graph."""

import argparse

import kiln
import torch
import torch.nn.functional as F
from results import own_stages
from torch.fx.experimental.proxy_tensor import make_fx

ROWS, WIDTH, HEADS = 32, 64, 4


def block(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
    hidden = F.gelu(F.layer_norm(x @ weight + bias, (WIDTH,)))
    heads = hidden.view(ROWS, HEADS, -1).transpose(0, 1).softmax(-1)
    return x + heads.transpose(0, 1).reshape(ROWS, WIDTH)


def model(x: torch.Tensor, *parameters: torch.Tensor) -> torch.Tensor:
    for weight, bias in zip(parameters[::2], parameters[1::2], strict=True):
        x = block(x, weight, bias)
    return x


def inputs_for(blocks: int, device: str) -> list[torch.Tensor]:
    shapes = [(ROWS, WIDTH), *[(WIDTH, WIDTH), (WIDTH,)] * blocks]
    return [torch.randn(shape, device=device) for shape in shapes]


def time_stages(inputs: list[torch.Tensor]) -> dict[str, float]:
    before = dict(kiln.stats()["compile_seconds"])
    kiln.compile(model, fullgraph=True, cache=False)(*inputs)
    after = own_stages(kiln.stats()["compile_seconds"])
    return {stage: seconds - before.get(stage, 0.0) for stage, seconds in after.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ops", nargs="*", type=int, default=[300, 3_000, 10_000, 30_000])
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    args = parser.parse_args()

    nodes = make_fx(block)(*inputs_for(1, args.device)).graph.nodes
    ops_per_block = sum(isinstance(node.target, torch._ops.OpOverload) for node in nodes)
    for wanted in args.ops:
        blocks = max(1, round(wanted / ops_per_block))
        ops, stages = blocks * ops_per_block, time_stages(inputs_for(blocks, args.device))
        total = sum(stages.values())
        detail = ", ".join(f"{stage} {seconds:.3f}" for stage, seconds in stages.items())
        summary = f"{ops:6} ops {total:7.3f} s {total / ops * 1e6:7.1f} µs/op"
        print(f"{summary}  ({detail})", flush=True)


if __name__ == "__main__":
    main()
