"""Fine-tunes a language model with LoRA on several processes, and resumes from its checkpoints.

torchrun --nproc-per-node 2 examples/distributed_fine_tune.py --parallel ddp --checkpoints runs
"""

import argparse
import os
from pathlib import Path
from typing import Any

import kiln
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as checkpoints
import transformers as hf
from fine_tune import MODEL, sums, with_lora
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

ONLY_TRAINED = StateDictOptions(ignore_frozen_params=True, strict=False)


def parallelize(model: Any, kind: str, device: str) -> Any:
    if kind == "ddp":
        return kiln.compile(nn.parallel.DistributedDataParallel(model))
    mesh, layers = init_device_mesh(device, (dist.get_world_size(),)), model.model.layers
    for k, layer in enumerate(layers):
        layers[k] = fully_shard(kiln.compile(layer), mesh=mesh)
    return fully_shard(model, mesh=mesh)


def state_of(model: nn.Module, optimizer: torch.optim.Optimizer) -> dict[str, Any]:
    weights, moments = get_state_dict(model, optimizer, options=ONLY_TRAINED)
    return {"model_state_dict": weights, "optim_state_dict": moments}


def resume(model: nn.Module, optimizer: torch.optim.Optimizer, folder: Path) -> int:
    """Gives the number of steps that are done. A checkpoint gets its metadata once it is whole."""
    saved = [path.parent.name.removeprefix("step-") for path in folder.glob("step-*/.metadata")]
    done = max(map(int, saved), default=0)
    if done:
        state = state_of(model, optimizer)
        checkpoints.load(state, checkpoint_id=folder / f"step-{done}")
        set_state_dict(model, optimizer, **state, options=ONLY_TRAINED)
    return done


def train(args: argparse.Namespace) -> None:
    rank, size = dist.get_rank(), dist.get_world_size()
    torch.manual_seed(0)
    base = hf.AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    model = parallelize(with_lora(base).to(args.device), args.parallel, args.device)
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-3)
    batches = list(sums(hf.AutoTokenizer.from_pretrained(args.model), args.steps * size))[
        rank::size
    ]

    for step in range(resume(model, optimizer, args.checkpoints), args.steps):
        # A resumed run then draws the dropout that an unbroken one would.
        torch.manual_seed(step * size + rank)
        loss = model(**{name: x.to(args.device) for name, x in batches[step].items()}).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if rank == 0:
            print(f"step {step}: loss {loss:.5f}, {kiln.stats()['compiled_runs']} compiled runs")
        if (step + 1) % args.save_every == 0:
            folder = args.checkpoints / f"step-{step + 1}"
            checkpoints.save(state_of(model, optimizer), checkpoint_id=folder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--parallel", choices=["ddp", "fsdp"], default="ddp")
    parser.add_argument("--checkpoints", type=Path, required=True)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--save-every", type=int, default=50)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    args = parser.parse_args()

    if args.device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if args.device == "cuda" else "gloo")
    # The model must go first: if DDP were left to destroy a Gloo group, it could wait forever.
    train(args)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
