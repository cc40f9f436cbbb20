"""Trains a small transformer to reverse sequences, eagerly and with Kiln, from the same start."""

import argparse
import copy
import statistics
import sys
from collections.abc import Sequence

import kiln
import torch
import torch.nn.functional as F
from torch import nn

VOCABULARY, LENGTH, WIDTH, HEADS, LAYERS = 32, 16, 64, 4, 2
STEPS, BATCH = 200, 32

# Rounding differences compound from step to step, so the curves cannot agree to the last bit.
TOLERANCE = 0.01


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.qkv = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH, bias=False))
        self.mix = nn.Linear(WIDTH, WIDTH)
        self.feed_forward = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        q, k, v = self.qkv(x).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.mix(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))
        return x + self.feed_forward(x)


class Transformer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, WIDTH)
        self.positions = nn.Parameter(torch.randn(LENGTH, WIDTH))
        self.blocks = nn.Sequential(*(Block() for _ in range(LAYERS)))
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, VOCABULARY))

    def forward(self, tokens: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        logits = self.head(self.blocks(self.embedding(tokens) + self.positions))
        return F.cross_entropy(logits.flatten(0, 1), targets.flatten())


def train(model: nn.Module, batches: torch.Tensor) -> list[float]:
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    losses = []
    for tokens in batches:
        optimizer.zero_grad()
        loss = model(tokens, tokens.flip(-1))
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    device = parser.parse_args(argv).device

    torch.manual_seed(0)
    model = Transformer().to(device)
    batches = torch.randint(VOCABULARY, (STEPS, BATCH, LENGTH)).to(device)

    expected = train(copy.deepcopy(model), batches)
    runs_before = kiln.stats()["compiled_runs"]
    model.compile(backend="kiln")
    losses = train(model, batches)

    print("step     eager      kiln")
    for step in [*range(0, STEPS, 20), STEPS - 1]:
        print(f"{step + 1:4} {expected[step]:9.5f} {losses[step]:9.5f}")
    gap = (torch.tensor(losses) / torch.tensor(expected) - 1).abs().max().item()
    print(f"largest relative gap: {gap:.1e}")

    if kiln.stats()["compiled_runs"] == runs_before:
        print("Kiln ran nothing compiled.", file=sys.stderr)
        return 1
    if not gap < TOLERANCE:
        print("Kiln's loss curve parts from eager's.", file=sys.stderr)
        return 1
    if not statistics.mean(losses[-10:]) < losses[0] / 2:
        print("The loss did not fall.", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
