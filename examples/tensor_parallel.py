"""Records tensor-parallel training on CPUs: each rank holds a slice of every layer.

torchrun --nproc-per-node=2 --master-addr=127.0.0.1 examples/tensor_parallel.py runs/tensor_parallel
marey analyze runs/tensor_parallel
"""

import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils.data import DataLoader

import marey

STEPS, WIDTH, BATCH = 20, 512, 256


def train(folder: str) -> None:
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    blocks = [nn.Sequential(nn.Linear(WIDTH, 2 * WIDTH), nn.GELU(), nn.Linear(2 * WIDTH, WIDTH)) for _ in range(3)]
    for block in blocks:
        parallelize_module(block, mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})
    model = nn.Sequential(*blocks)
    optimizer = torch.optim.AdamW(model.parameters())

    with marey.record(folder):
        for batch in DataLoader(torch.randn(STEPS, BATCH, WIDTH), batch_size=None):
            model(batch).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()


if __name__ == "__main__":
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    train(sys.argv[1] if len(sys.argv) > 1 else "runs/tensor_parallel")
    dist.barrier()
    dist.destroy_process_group()
