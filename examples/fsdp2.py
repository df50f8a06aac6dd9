"""Records fully sharded data-parallel training (FSDP2) on CPUs.

torchrun --nproc-per-node=2 --master-addr=127.0.0.1 examples/fsdp2.py runs/fsdp2
marey analyze runs/fsdp2
"""

import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader

import marey

STEPS, WIDTH, BATCH = 20, 512, 256


def train(folder: str) -> None:
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    model = nn.Sequential(*(nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.GELU()) for _ in range(4)))
    for layer in model:
        fully_shard(layer, mesh=mesh)
    fully_shard(model, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters())

    with marey.record(folder):
        for batch in DataLoader(torch.randn(STEPS, BATCH, WIDTH), batch_size=None):
            model(batch).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()


if __name__ == "__main__":
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    train(sys.argv[1] if len(sys.argv) > 1 else "runs/fsdp2")
    dist.barrier()
    dist.destroy_process_group()
