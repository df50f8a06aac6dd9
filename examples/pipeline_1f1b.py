"""Records pipeline-parallel training on CPUs, with a stage on each rank and the 1F1B schedule.

torchrun --nproc-per-node=2 --master-addr=127.0.0.1 examples/pipeline_1f1b.py runs/pipeline_1f1b
marey analyze runs/pipeline_1f1b
"""

import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.utils.data import DataLoader

import marey

STEPS, WIDTH, BATCH = 20, 512, 256


def train(folder: str) -> None:
    rank, stages = dist.get_rank(), dist.get_world_size()
    layers = nn.Sequential(*(nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.GELU()) for _ in range(4)))
    stage = PipelineStage(layers, rank, stages, torch.device("cpu"))
    schedule = Schedule1F1B(stage, n_microbatches=4, loss_fn=nn.functional.mse_loss)
    optimizer = torch.optim.AdamW(layers.parameters())

    with marey.record(folder):
        for inputs, targets in DataLoader(torch.randn(STEPS, 2, BATCH, WIDTH), batch_size=None):
            if rank == 0:
                schedule.step(inputs)
            else:
                schedule.step(target=targets if rank == stages - 1 else None)
            optimizer.step()
            optimizer.zero_grad()


if __name__ == "__main__":
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    train(sys.argv[1] if len(sys.argv) > 1 else "runs/pipeline_1f1b")
    dist.barrier()
    dist.destroy_process_group()
