"""A DDP job that measures its ranks, gives the slow ones less, and does so again whenever torchrun restarts it.

torchrun --nproc-per-node=2 --master-addr=127.0.0.1 examples/elastic.py runs/elastic

The folder must be shared by all ranks. With `--nnodes=1:4 --max-restarts=9` and a rendezvous, nodes may come and go.
Rank 1 stands for an older device, and computes everything three times.
"""

import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import marey

SAMPLES, GLOBAL_BATCH, WIDTH, MEASURED_STEPS = 20_000, 768, 256, 8


def make_model_and_data() -> tuple[nn.Module, TensorDataset]:
    torch.manual_seed(0)
    inputs = torch.randn(SAMPLES, WIDTH)
    model = nn.Sequential(nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH))
    return model, TensorDataset(inputs, inputs.flip(1))


def shares(weights: list[int]) -> list[int]:
    sizes = [GLOBAL_BATCH * weight // sum(weights) for weight in weights]
    return [GLOBAL_BATCH - sum(sizes[1:]), *sizes[1:]]


def train(folder: Path, epochs: int) -> None:
    rank, world = dist.get_rank(), dist.get_world_size()
    layers, data = make_model_and_data()
    optimizer = torch.optim.SGD(layers.parameters(), lr=0.5)
    sampler = marey.ElasticSampler(len(data), shares([1] * world))
    parts, checkpoint = {"model": layers, "optimizer": optimizer, "sampler": sampler}, folder / "checkpoint.pt"
    if checkpoint.exists():
        for name, state in torch.load(checkpoint).items():
            parts[name].load_state_dict(state)
    model, loader = nn.parallel.DistributedDataParallel(layers), DataLoader(data, batch_sampler=sampler)

    def run_steps():
        for epoch in range(sampler.state_dict()["epoch"], epochs):
            sampler.set_epoch(epoch)
            for (inputs, targets), share in sampler.over(loader):
                for _ in range(6 if rank == 1 else 0):  # a backward pass costs two forward passes
                    layers(inputs)
                with share.syncing(model):
                    (nn.functional.mse_loss(model(inputs), targets) * share.weight).backward()
                if share.ends_step:
                    optimizer.step()
                    optimizer.zero_grad()
                    yield

    def save():
        if rank == 0:
            torch.save({name: part.state_dict() for name, part in parts.items()}, checkpoint.with_suffix(".new"))
            os.replace(checkpoint.with_suffix(".new"), checkpoint)

    # Two splits of the same global batch show each rank's cost for a sample and for a pass, and train as well as any.
    steps, traces = run_steps(), []
    for weights in [1] * world, [3 - 2 * (other % 2) for other in range(world)]:
        sampler.rebalance(shares(weights))
        traces.append(from_rank_0(lambda: folder / f"trace-{time.time_ns()}"))
        with marey.record(traces[-1], detail="light", batch_size=shares(weights)[rank]):
            for _ in zip(range(MEASURED_STEPS), steps, strict=False):
                pass
    dist.barrier()
    sampler.rebalance(*from_rank_0(lambda: plan(traces, world)))

    for step, _ in enumerate(steps):
        if step % 5 == 0:
            save()
    save()


def plan(traces: list[Path], world: int) -> tuple[list[int], list[int] | None]:
    try:
        found = marey.elastic(traces, global_batch=GLOBAL_BATCH)
    except marey.Error as error:  # too few steps were left to measure
        print(f"No plan: {error}", flush=True)
        return shares([1] * world), None
    print(f"Plan for {world} rank(s): {found.batch_sizes}\n{found}", flush=True)
    return found.batch_sizes, found.accumulation


def from_rank_0(make):
    value = [make() if dist.get_rank() == 0 else None]
    dist.broadcast_object_list(value)
    return value[0]


if __name__ == "__main__":
    dist.init_process_group("gloo")
    train(Path(sys.argv[1] if len(sys.argv) > 1 else "runs/elastic"), int(sys.argv[2]) if len(sys.argv) > 2 else 4)
    dist.barrier()
    dist.destroy_process_group()
