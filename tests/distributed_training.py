"""One of several processes, which trains under each kind of parallelism, in eager and compiled."""

import contextlib
import itertools
import random
import warnings

import founding
import kiln
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
import torch.nn.functional as F
from harness import Counts
from kiln._compile.api import making_of
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

STEPS, BLOCKS = 20, 4
CASES = {}


def case(function):
    CASES[function.__name__] = function
    return function


def through_dynamo(function):
    torch.compiler.reset()
    return torch.compile(function, backend="kiln")


class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = torch.nn.Linear(32, 4096), torch.nn.Linear(4096, 32)

    def forward(self, x):
        return x + self.down(F.gelu(self.up(F.layer_norm(x, (32,)))))


class Network(torch.nn.Module):
    def __init__(self, has_spare=False):
        super().__init__()
        self.blocks = torch.nn.Sequential(*(Block() for _ in range(BLOCKS)))
        self.spare = torch.nn.Linear(32, 32) if has_spare else None

    def forward(self, x):
        return self.blocks(x)


def train(model, device, lengths=(5, 24), is_shared=False, pauses_sync=False):
    """Unless they share their batches, the ranks draw other lengths."""
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.02, foreach=False), []
    seed = 0 if is_shared else dist.get_rank()
    draw, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    for step in range(STEPS):
        x = torch.randn(draw.randint(*lengths), 32, generator=generator).to(device)
        accumulates = pauses_sync and step % 2 == 0
        with model.no_sync() if accumulates else contextlib.nullcontext():
            loss = F.mse_loss(model(x), x.flip(1))
            loss.backward()
        if not accumulates:
            optimizer.step()
            optimizer.zero_grad()
        losses.append(loss.item())
    assert sum(losses[-5:]) < sum(losses[:5])
    return losses


def follows_eager(run, compile_=kiln.compile):
    """Most of the steps must run programs."""
    torch.manual_seed(0)
    before = kiln.stats()
    # Kiln comes first, so that it meets PyTorch's own caches empty.
    with warnings.catch_warnings(action="ignore"):
        actual, counts = run(compile_), Counts.since(before)
    torch.manual_seed(0)
    torch.testing.assert_close(actual, run(lambda own: own), rtol=1e-4, atol=1e-5)
    assert counts.compiled_runs > max(counts.eager_runs, STEPS // 2), counts
    return counts


@case
def data_parallel(device):
    def run(compile_):
        wrapper = DistributedDataParallel(
            Network(has_spare=True).to(device), find_unused_parameters=True, bucket_cap_mb=1
        )
        wrapper.register_comm_hook(None, allreduce_hook)
        return train(compile_(wrapper), device, pauses_sync=True)

    counts = follows_eager(run)
    assert counts.eager_runs == 2 and not counts.not_replayed, counts
    follows_eager(run, through_dynamo)


@case
def reductions_start_early(device):
    for is_compiled_inside in (False, True):
        torch.manual_seed(0)
        model, runs_before_buckets = Network().to(device), []
        model = kiln.compile(model) if is_compiled_inside else model
        wrapper = DistributedDataParallel(model, bucket_cap_mb=1)

        def hook(group, bucket, seen=runs_before_buckets):
            seen.append(kiln.stats()["compiled_runs"])
            return allreduce_hook(group, bucket)

        wrapper.register_comm_hook(None, hook)
        wrapper = wrapper if is_compiled_inside else kiln.compile(wrapper)
        for _ in range(4):
            runs_before_buckets.clear()
            loss = wrapper(torch.randn(8, 32, device=device)).sum()
            start = kiln.stats()["compiled_runs"]
            loss.backward()
        stages = kiln.stats()["compiled_runs"] - start
        assert stages >= BLOCKS and runs_before_buckets[0] - start < stages / 2, runs_before_buckets


@case
def routed_loss(device):
    class Routed(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.randn(32, 4) / 8)

        def forward(self, *given):
            return founding.routed_loss(given[0], self.weight, *given[1:])

    def run(compile_):
        model = compile_(DistributedDataParallel(Routed().to(device)))
        optimizer, losses = torch.optim.SGD(model.parameters(), lr=1e-3), []
        counts = torch.zeros(4, dtype=torch.int64, device=device)
        founding.NOTES.clear()
        torch.manual_seed(dist.get_rank())
        for step in range(STEPS):
            budget = torch.tensor(0.5 + step / 8, device=device)
            losses.append(model(torch.randn(32, 32).to(device), budget, counts))
            optimizer.zero_grad()
            losses[-1].backward()
            optimizer.step()
        return losses, counts, list(founding.NOTES)

    assert bool(follows_eager(run).graph_replays) == (device == "cuda")


@case
def sharded(device):
    mesh = init_device_mesh(device, (dist.get_world_size(),))

    def shard(compile_block):
        model = Network().to(device)
        for k, block in enumerate(model.blocks):
            model.blocks[k] = fully_shard(compile_block(block), mesh=mesh)
        return fully_shard(model, mesh=mesh)

    for compile_ in (kiln.compile, through_dynamo):
        follows_eager(lambda own: train(shard(own), device), compile_)
    follows_eager(lambda own: train(own(shard(lambda block: block)), device))


@case
def tensor_parallel(device):
    mesh = init_device_mesh(device, (dist.get_world_size(),))

    def run(compile_, lengths=(16, 16)):
        model = Network().to(device)
        for block in model.blocks:
            parallelize_module(block, mesh, {"up": ColwiseParallel(), "down": RowwiseParallel()})
        return train(compile_(model), device, lengths, is_shared=True)

    for compile_ in (kiln.compile, through_dynamo):
        counts = follows_eager(run, compile_)
        assert not counts.not_replayed, counts
        assert all("c10d" in op or "collective" in op for op in counts.fallbacks), counts
    follows_eager(lambda own: run(own, (7, 9)))


def exchange(x, weight):
    rank, size = dist.get_rank(), dist.get_world_size()
    total, first = x.sum(0), x[0] * 2
    work = dist.all_reduce(total, async_op=True)
    peak = functional.all_reduce(x.amax(0), "max", dist.group.WORLD)
    hidden = (x @ weight).tanh() @ weight
    work.wait()
    dist.broadcast(first, 0)
    pieces, joined = [torch.empty_like(first) for _ in range(size)], x.new_empty(size * 32)
    dist.all_gather(pieces, hidden[0] + rank)
    dist.all_gather_into_tensor(joined, hidden[1])
    dist.barrier()
    return hidden * total + peak + first, torch.stack(pieces), joined


@case
def collectives_are_steps(device):
    def run(compile_):
        compiled, weight = compile_(exchange), torch.randn(32, 32, device=device) / 8
        draw = random.Random(dist.get_rank())
        torch.manual_seed(dist.get_rank())
        made.append(compiled)
        return [
            compiled(torch.randn(draw.randint(2, 9), 32).to(device), weight) for _ in range(STEPS)
        ]

    made = []
    counts = follows_eager(run, kiln.compile(fullgraph=True))
    assert counts.eager_runs <= 3, counts
    for program in making_of(made[0]).journal.programs:
        names = [name for name, _ in program.steps()]
        between = names[
            names.index("c10d.allreduce_.default") : names.index("python.wait_for_collective")
        ]
        assert any("mm" in name or "product" in name for name in between), names


@case
def a_rank_that_goes_another_way_repeats_nothing(device):
    def function(x, count):
        dist.all_reduce(count)
        shared = functional.all_reduce(x * 2, "sum", dist.group.WORLD)
        own = x.sin() if x[0] > 0 else x.cos()
        total = own + shared
        dist.all_reduce(total)
        return total

    def run(compile_):
        compiled, count, results = compile_(function), torch.zeros(1, device=device), []
        signs = itertools.cycle([1] * (5 + 2 * dist.get_rank()) + [-1])
        for step in range(STEPS):
            count.fill_(step)
            results += [
                compiled(torch.full((4,), next(signs) * (step + 1.0), device=device), count)
            ]
            results.append(count.clone())
        return results

    assert follows_eager(run).eager_runs > 1


def main(rank, size, meeting_file, backend, device, names=()):
    torch.set_num_threads(1)
    torch.backends.cuda.matmul.allow_tf32 = False
    if device == "cuda":
        torch.cuda.set_device(0)
    dist.init_process_group(backend, f"file://{meeting_file}", rank=rank, world_size=size)
    for name in names or CASES:
        CASES[name](device)
        print(name, flush=True)
    dist.destroy_process_group()
