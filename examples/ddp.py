"""Records data-parallel training on CPUs, with gradient accumulation.

torchrun --nproc-per-node=2 --master-addr=127.0.0.1 examples/ddp.py runs/ddp
marey analyze runs/ddp
"""

import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

import marey

STEPS, WIDTH, BATCH = 20, 512, 256


def train(folder: str) -> None:
    layers = [nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.GELU()) for _ in range(4)]
    model = DistributedDataParallel(nn.Sequential(*layers))
    optimizer = torch.optim.AdamW(model.parameters())
    loader = DataLoader(torch.randn(STEPS, 2, BATCH, WIDTH), batch_size=None)

    # A step ends at the optimizer's step, so each of these holds two backward passes.
    with marey.record(folder):
        for first, second in loader:
            with model.no_sync():
                model(first).square().mean().backward()
            model(second).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()


if __name__ == "__main__":
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    train(sys.argv[1] if len(sys.argv) > 1 else "runs/ddp")
    dist.barrier()
    dist.destroy_process_group()
