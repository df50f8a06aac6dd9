"""Records an unbalanced model on one device, places it on all ranks, and trains it as that pipeline.

torchrun --nproc-per-node=2 --master-addr=127.0.0.1 examples/place.py runs/place
"""

import sys
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.pipelining import Schedule1F1B, SplitPoint, pipeline

import marey

WIDTH, MICROBATCH, MICROBATCHES = 256, 512, 8


class Block(nn.Module):
    def __init__(self, hidden: int) -> None:
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, hidden), nn.Linear(hidden, WIDTH)

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        return inputs + self.down(nn.functional.gelu(self.up(self.norm(inputs))))


class Model(nn.Module):
    """Its last two blocks do as much work as the six before them and more."""

    def __init__(self) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.blocks = nn.Sequential(*(Block(hidden) for hidden in [64] * 6 + [1024, 1536]))

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        return self.blocks(inputs)


def make_batch() -> tuple[torch.Tensor, torch.Tensor]:
    inputs = torch.randn(MICROBATCHES * MICROBATCH, WIDTH, generator=torch.Generator().manual_seed(1))
    return inputs, inputs.flip(1)


def unsplit() -> Callable[[], float]:
    """A function that trains for a step and returns its loss."""
    model, (inputs, targets) = Model(), make_batch()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    def step() -> float:
        optimizer.zero_grad()
        losses = []
        for part, target in zip(inputs.split(MICROBATCH), targets.split(MICROBATCH), strict=True):
            loss = nn.functional.mse_loss(model(part), target) / MICROBATCHES
            loss.backward()
            losses.append(loss.item())
        optimizer.step()
        return sum(losses)

    return step


def pipelined(split_spec: dict[str, SplitPoint]) -> Callable[[], float]:
    """The same for this rank's stage. Only the last has a loss."""
    rank, (inputs, targets) = dist.get_rank(), make_batch()
    stages = pipeline(Model(), mb_args=(inputs[:MICROBATCH],), split_spec=split_spec)
    stage = stages.build_stage(rank, torch.device("cpu"))
    schedule = Schedule1F1B(stage, MICROBATCHES, loss_fn=nn.functional.mse_loss)
    optimizer = torch.optim.SGD(stage.submod.parameters(), lr=0.1)

    def step() -> float:
        optimizer.zero_grad()
        losses: list[torch.Tensor] = []
        schedule.step(*([inputs] if rank == 0 else []), target=targets, losses=losses)
        optimizer.step()
        return sum(loss.item() for loss in losses) / MICROBATCHES

    return step


def record_and_place(folder: str):
    """One rank's recording would do. Here each makes one, so that the cores are as busy as they will be."""
    step = unsplit()
    with marey.record(folder, graph=True):
        for _ in range(6):
            step()
    dist.barrier()
    return marey.place(folder, devices=dist.get_world_size(), microbatches=MICROBATCHES)


def train(folder: str) -> list[float]:
    placement = record_and_place(folder)
    if dist.get_rank() == 0:
        print(placement)
    step = pipelined(placement.split_spec)
    return [step() for _ in range(4)]


if __name__ == "__main__":
    dist.init_process_group("gloo")
    found = train(sys.argv[1] if len(sys.argv) > 1 else "runs/place")
    if dist.get_rank() == dist.get_world_size() - 1:
        print("Losses:", *(f"{loss:.4f}" for loss in found))
    dist.barrier()
    dist.destroy_process_group()
