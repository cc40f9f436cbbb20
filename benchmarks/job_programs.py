"""Whole jobs, written as their users write them. Weights are seeded and random."""

import random
from collections.abc import Callable
from typing import Any, NamedTuple

import peft
import torch
import torch.nn.functional as F
import transformers as hf
from torch import Tensor, nn

Compile = Callable[[Any], Any]
Step = Callable[[], Any]
# It takes what compiles, and whether it is on a GPU.
Build = Callable[[Compile, bool], Step]


class Job(NamedTuple):
    build: Build
    cpu_steps: int
    gpu_steps: int


JOBS: dict[str, Job] = {}


def job(cpu_steps: int, gpu_steps: int) -> Callable[[Build], Build]:
    def register(build: Build) -> Build:
        JOBS[build.__name__] = Job(build, cpu_steps, gpu_steps)
        return build

    return register


def device_of(gpu: bool) -> str:
    return "cuda" if gpu else "cpu"


def place(model: nn.Module, gpu: bool) -> nn.Module:
    return model.to("cuda", torch.bfloat16) if gpu else model


def padded(batch: int, typical: int, gpu: bool, left: bool = False) -> dict[str, torch.Tensor]:
    lengths = torch.tensor(
        [min(4 + int(random.lognormvariate(0, 0.5) * typical), 500) for _ in range(batch)]
    )
    mask = (torch.arange(int(lengths.max())) < lengths[:, None]).long()
    mask = mask.flip(1) if left else mask
    ids = torch.randint(5, 8000, mask.shape) * mask
    return {"input_ids": ids.to(device_of(gpu)), "attention_mask": mask.to(device_of(gpu))}


def decoder_sizes(gpu: bool) -> dict[str, Any]:
    """Llama 3.2 1B's on a GPU; on a CPU, SmolLM2 135M's with a third of its layers."""
    sizes = (2048, 8192, 16, 32, 8, 128256) if gpu else (576, 1536, 10, 9, 3, 16384)
    names = (
        "hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads"
        " vocab_size"
    )
    return dict(zip(names.split(), sizes, strict=True), tie_word_embeddings=True, pad_token_id=0)


def build(kind: Any, config: Any, gpu: bool) -> Any:
    with torch.device(device_of(gpu)):
        return place(kind(config), gpu).eval()


def writer(model: Any, gpu: bool, batch: int = 1, left: bool = True, **options: Any) -> Step:
    def step() -> Any:
        new = 48 if gpu else 24
        out = model.generate(
            **padded(batch, 24, gpu, left),
            min_new_tokens=new,
            max_new_tokens=new,
            return_dict_in_generate=True,
            output_logits=True,
            do_sample=False,
            **options,
        )
        return out.logits[0].float().std()

    return step


@job(200, 3000)
def embed(compile_: Compile, gpu: bool) -> Step:
    """Sentence embeddings from MiniLM's shape, on batches padded to their longest."""
    config = hf.BertConfig(hidden_size=384, intermediate_size=1536, num_hidden_layers=6)
    model = compile_(build(hf.BertModel, config, gpu))

    @torch.inference_mode()
    def step() -> Any:
        batch = padded(
            random.choice((32, 32, 32, 17)) if gpu else random.choice((8, 8, 8, 5)), 16, gpu
        )
        hidden = model(**batch).last_hidden_state * batch["attention_mask"][..., None]
        return hidden.float().abs().mean()

    return step


@job(40, 40)
def chat(compile_: Compile, gpu: bool) -> Step:
    """`generate` with its default, growing cache."""
    return writer(
        compile_(build(hf.LlamaForCausalLM, hf.LlamaConfig(**decoder_sizes(gpu)), gpu)), gpu
    )


@job(40, 30)
def chat_with_experts(compile_: Compile, gpu: bool) -> Step:
    """The same with a mixture of experts, for two prompts at once."""
    sizes = decoder_sizes(gpu) | {"num_hidden_layers": 12 if gpu else 6}
    config = hf.Qwen3MoeConfig(
        **sizes,
        num_experts=32 if gpu else 8,
        num_experts_per_tok=4 if gpu else 2,
        moe_intermediate_size=768 if gpu else 256,
    )
    return writer(compile_(build(hf.Qwen3MoeForCausalLM, config, gpu)), gpu, batch=2)


@job(25, 50)
def translate(compile_: Compile, gpu: bool) -> Step:
    """Beam search with T5-small's shape, which reorders its cache at each step."""
    model = build(hf.T5ForConditionalGeneration, hf.T5Config(decoder_start_token_id=0), gpu)
    return writer(compile_(model), gpu, batch=2, left=False, num_beams=3)


@job(100, 300)
def fine_tune(compile_: Compile, gpu: bool) -> Step:
    """LoRA through peft on padded batches, with dropout, clipping and a schedule."""
    base = build(hf.LlamaForCausalLM, hf.LlamaConfig(**decoder_sizes(gpu), use_cache=False), gpu)
    model = peft.get_peft_model(
        base, peft.LoraConfig(r=16, lora_dropout=0.05, target_modules="all-linear")
    ).train()
    weights = [p for p in model.parameters() if p.requires_grad]
    optimizer = torch.optim.AdamW(weights, lr=1e-4)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 1000)
    model = compile_(model)

    def step() -> Any:
        batch = padded(8 if gpu else 2, 100 if gpu else 30, gpu)
        loss = model(
            **batch, labels=batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
        ).loss
        loss.backward()
        nn.utils.clip_grad_norm_(weights, 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        return loss.detach()

    return step


class MessagePassing(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.message = nn.Sequential(nn.Linear(2 * width, width), nn.SiLU())
        self.update = nn.Sequential(nn.Linear(width, width), nn.LayerNorm(width), nn.SiLU())

    def forward(self, x: torch.Tensor, edges: torch.Tensor) -> torch.Tensor:
        messages = self.message(torch.cat([x[edges[0]], x[edges[1]]], -1))
        degree = (
            x.new_zeros(len(x)).index_add_(0, edges[1], x.new_ones(edges.shape[1])).clamp(min=1)
        )
        return x + self.update(
            torch.zeros_like(x).index_add_(0, edges[1], messages) / degree[:, None]
        )


@job(400, 4000)
def graphs(compile_: Compile, gpu: bool) -> Step:
    """A graph network whose sizes never repeat. The whole step is compiled, Adam included."""
    device, width = device_of(gpu), 64
    layers = nn.ModuleList(MessagePassing(width) for _ in range(5)).to(device)
    optimizer = torch.optim.Adam(layers.parameters(), lr=1e-4)

    @compile_
    def train(x: Tensor, edges: Tensor, chosen: Tensor) -> Tensor:
        target = x[:, 0].sin()
        for layer in layers:
            x = layer(x, edges)
        loss = F.mse_loss(x[chosen].mean(-1), target[chosen])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return loss.detach()

    def step() -> Any:
        nodes = random.randint(600, 1400)
        edges = torch.randint(0, nodes, (2, random.randint(3 * nodes, 5 * nodes)), device=device)
        return train(
            torch.randn(nodes, width, device=device), edges, torch.rand(nodes, device=device) < 0.5
        )

    return step


@job(4000, 4000)
def policy(compile_: Compile, gpu: bool) -> Step:
    """A policy update with torch.distributions, which logs through Python lists and counters."""
    device = device_of(gpu)
    net = nn.Sequential(
        nn.Linear(17, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 13)
    ).to(device)
    optimizer = torch.optim.Adam(net.parameters(), lr=3e-4, eps=1e-5)
    log: dict[str, Any] = {"updates": 0, "losses": []}

    @compile_
    def update(seen: Tensor, action: Tensor, old: Tensor, gain: Tensor) -> Tensor:
        mean, spread, value = net(seen).split([6, 6, 1], -1)
        choice = torch.distributions.Normal(mean, spread.exp())
        ratio = (choice.log_prob(action).sum(-1) - old).exp()
        lead = (gain - gain.mean()) / (gain.std() + 1e-8)
        loss = torch.max(-lead * ratio, -lead * ratio.clamp(0.8, 1.2)).mean()
        loss = loss + 0.5 * F.mse_loss(value[:, 0], gain) - 0.01 * choice.entropy().mean()
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(net.parameters(), 0.5)
        optimizer.step()
        log["updates"] += 1
        log["losses"].append(loss.item())
        return loss.detach()

    def step() -> Any:
        seen, action, old, gain = (
            torch.randn(256, *tail, device=device) for tail in ((17,), (6,), (), ())
        )
        update(seen, action, old * 0.1 - 8, gain)
        return log["losses"][log["updates"] - 1]

    return step


@job(1000, 5000)
def physics(compile_: Compile, gpu: bool) -> Step:
    """A network fitted to Burgers' equation, whose loss holds first and second derivatives."""
    device = device_of(gpu)
    hidden = [layer for _ in range(4) for layer in (nn.Linear(64, 64), nn.Tanh())]
    net = nn.Sequential(nn.Linear(2, 64), nn.Tanh(), *hidden, nn.Linear(64, 1)).to(device)
    optimizer, model = torch.optim.Adam(net.parameters(), lr=1e-4), compile_(net)

    def step() -> Tensor:
        points = torch.rand(2048, 2, device=device, requires_grad=True)
        u = model(points)
        (slope,) = torch.autograd.grad(u.sum(), points, create_graph=True)
        (bend,) = torch.autograd.grad(slope[:, 0].sum(), points, create_graph=True)
        residual = slope[:, 1] + u[:, 0] * slope[:, 0] - 0.01 * bend[:, 0]
        loss: Tensor = residual.square().mean() + (u[:, 0] - points[:, 0].sin()).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return loss.detach()

    return step
