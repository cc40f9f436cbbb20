"""Fine-tunes a language model with LoRA, on padded batches of sums, in a plain loop."""

import argparse
import random
from collections.abc import Iterator, Sequence
from typing import Any

import kiln
import torch
import transformers as hf
from torch import nn

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
RANK, ACCUMULATION = 8, 2

Batch = dict[str, torch.Tensor]


class LoRA(nn.Module):
    def __init__(self, base: nn.Linear) -> None:
        super().__init__()
        self.base, self.dropout = base, nn.Dropout(0.05)
        self.down = nn.Linear(base.in_features, RANK, bias=False)
        self.up = nn.Linear(RANK, base.out_features, bias=False)
        nn.init.zeros_(self.up.weight)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.base(x) + self.up(self.down(self.dropout(x)))


def with_lora(model: hf.PreTrainedModel, checkpointing: str | None = None) -> hf.PreTrainedModel:
    model.requires_grad_(False)
    for module in list(model.modules()):
        for name in ("q_proj", "v_proj"):
            if isinstance(getattr(module, name, None), nn.Linear):
                setattr(module, name, LoRA(getattr(module, name)))
    model.config.use_cache = False
    if checkpointing:
        model.gradient_checkpointing_enable({"use_reentrant": checkpointing == "reentrant"})
    return model.train()


def sums(tokenizer: Any, count: int) -> Iterator[Batch]:
    draw = random.Random(0)
    for _ in range(count):
        rows = [draw.choices(range(20), k=draw.randint(2, 9)) for _ in range(draw.randint(1, 4))]
        texts = [f"{' plus '.join(map(str, row))} makes {sum(row)}." for row in rows]
        batch = dict(tokenizer(texts, padding=True, return_tensors="pt"))
        yield batch | {"labels": batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)}


def train(model: Any, batches: Sequence[Batch], autocast: bool = True) -> Iterator[float]:
    """Gives each batch's loss."""
    parameters = [p for p in model.parameters() if p.requires_grad]
    optimizer = torch.optim.AdamW(parameters, lr=1e-3)
    schedule = hf.get_linear_schedule_with_warmup(optimizer, 2, len(batches) // ACCUMULATION)
    for count, batch in enumerate(batches, 1):
        with torch.autocast(model.device.type, torch.bfloat16, enabled=autocast):
            loss = model(**{name: x.to(model.device) for name, x in batch.items()}).loss
        (loss / ACCUMULATION).backward()
        if count % ACCUMULATION == 0:
            nn.utils.clip_grad_norm_(parameters, 1.0)
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()
        yield loss.item()


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--batches", type=int, default=200)
    parser.add_argument("--checkpointing", choices=["reentrant", "non-reentrant"])
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    args = parser.parse_args(argv)

    base = hf.AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    model = kiln.compile(with_lora(base, args.checkpointing).to(args.device))
    batches = list(sums(hf.AutoTokenizer.from_pretrained(args.model), args.batches))
    for count, loss in enumerate(train(model, batches)):
        if count % 10 == 0:
            print(f"batch {count}: loss {loss:.3f}, {kiln.stats()['programs']} programs so far")
    return 0


if __name__ == "__main__":
    raise SystemExit(main())
