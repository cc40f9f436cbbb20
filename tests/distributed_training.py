"""One of two gloo processes, which trains under each kind of parallelism, in eager and compiled."""

import kiln
import torch
import torch.distributed as dist
import torch.nn.functional as F
from harness import Counts
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module


class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = torch.nn.Linear(32, 4096), torch.nn.Linear(4096, 32)

    def forward(self, x):
        return x + self.down(F.gelu(self.up(F.layer_norm(x, (32,)))))


def data_parallel(model, mesh, compile_):
    # Small buckets make Dynamo cut the graph between them.
    return compile_(torch.nn.parallel.DistributedDataParallel(model, bucket_cap_mb=1))


def sharded(model, mesh, compile_):
    for k, block in enumerate(model):
        model[k] = fully_shard(compile_(block), mesh=mesh)
    return fully_shard(model, mesh=mesh)


def tensor_parallel(model, mesh, compile_):
    for block in model:
        parallelize_module(block, mesh, {"up": ColwiseParallel(), "down": RowwiseParallel()})
    return compile_(model)


def train(parallelize, mesh, compile_):
    torch.manual_seed(0)
    model = parallelize(torch.nn.Sequential(*(Block() for _ in range(3))), mesh, compile_)
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.1, foreach=False), []
    torch.manual_seed(0 if parallelize is tensor_parallel else dist.get_rank())
    for _ in range(20):
        x = torch.randn(16, 32)
        loss = F.mse_loss(model(x), x.flip(1))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def main(rank, meeting_file):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{meeting_file}", rank=rank, world_size=2)
    mesh = init_device_mesh("cpu", (2,))
    for parallelize in (data_parallel, sharded, tensor_parallel):
        torch.compiler.reset()
        before = kiln.stats()
        expected = train(parallelize, mesh, lambda model: model)
        actual = train(parallelize, mesh, lambda model: torch.compile(model, backend="kiln"))
        torch.testing.assert_close(actual, expected, rtol=1e-4, atol=0)
        counts = Counts.since(before)
        assert expected[-1] < expected[0] and counts.compiled_runs >= 38 and counts.kernel_steps
        collectives = counts.fallbacks
        assert all(op.startswith("_c10d_functional.") for op in collectives), collectives
        assert bool(collectives) == (parallelize is tensor_parallel)
        print(parallelize.__name__)
    before = kiln.stats()
    expected, actual = (train(data_parallel, mesh, way) for way in (lambda m: m, kiln.compile))
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=0)
    counts = Counts.since(before)
    assert (counts.compiled_runs, counts.eager_runs, counts.not_replayed) == (38, 1, {}), counts
    dist.destroy_process_group()
