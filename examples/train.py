"""The slow job of docs/tutorial.md: a small classifier under DDP, on CPUs. It knows nothing of marey.

marey record -o runs/slow -- torchrun --nproc-per-node 2 examples/train.py
"""

import statistics
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, Dataset

STEPS, BATCH, LENGTH, WIDTH, CLASSES = 30, 32, 32, 512, 10


class RemoteSamples(Dataset[tuple[torch.Tensor, int]]):
    def __init__(self) -> None:
        self.samples = [(torch.randn(LENGTH, WIDTH), label) for label in range(CLASSES)]

    def __len__(self) -> int:
        return STEPS * BATCH

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        time.sleep(0.001)  # stands for a read from network storage
        return self.samples[index % CLASSES]


def log_weights(step: int, layer: nn.Linear) -> None:
    spread = statistics.pstdev(layer.weight.flatten().tolist())
    if step % 10 == 0:
        print(f"step {step}: the weights' spread is {spread:.4f}")


def train() -> None:
    first = nn.Linear(WIDTH, WIDTH)
    model = nn.parallel.DistributedDataParallel(
        nn.Sequential(first, nn.GELU(), nn.Linear(WIDTH, WIDTH), nn.Flatten(), nn.Linear(LENGTH * WIDTH, CLASSES))
    )
    optimizer = torch.optim.SGD(model.parameters(), lr=0.001)
    loader = DataLoader(RemoteSamples(), batch_size=BATCH)
    for step, (inputs, labels) in enumerate(loader):
        nn.functional.cross_entropy(model(inputs), labels).backward()
        optimizer.step()
        optimizer.zero_grad()
        if dist.get_rank() == 0:
            log_weights(step, first)


if __name__ == "__main__":
    dist.init_process_group("gloo")
    train()
    dist.barrier()
    dist.destroy_process_group()
