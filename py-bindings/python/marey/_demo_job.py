"""The job that `marey demo` records: one rank of a small transformer's DDP training, with one slow data loader.

It does not import marey, like any script that is run under `marey record`.
"""

import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.multiprocessing.spawn import spawn
from torch.utils.data import DataLoader, Dataset

RANKS, STEPS = 2, 30
SLOW_RANK, SLOW_READ_SECONDS = 1, 0.05
VOCABULARY, WIDTH, BATCH, LENGTH = 256, 128, 8, 64


class Batches(Dataset[torch.Tensor]):
    def __len__(self) -> int:
        return STEPS

    def __getitem__(self, index: int) -> torch.Tensor:
        if dist.get_rank() == SLOW_RANK:
            time.sleep(SLOW_READ_SECONDS)
        return (torch.randint(VOCABULARY, (BATCH, 1)) + torch.arange(LENGTH + 1)) % VOCABULARY


class LanguageModel(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, WIDTH)
        layer = nn.TransformerEncoderLayer(WIDTH, nhead=4, dim_feedforward=4 * WIDTH, dropout=0.0, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, num_layers=2)
        self.head = nn.Linear(WIDTH, VOCABULARY)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        mask = nn.Transformer.generate_square_subsequent_mask(LENGTH)
        logits: torch.Tensor = self.head(self.encoder(self.embedding(tokens), mask=mask, is_causal=True))
        return logits


def train() -> None:
    model = nn.parallel.DistributedDataParallel(LanguageModel())
    optimizer = torch.optim.AdamW(model.parameters())
    for tokens in DataLoader(Batches(), batch_size=None):
        loss = nn.functional.cross_entropy(model(tokens[:, :-1]).transpose(1, 2), tokens[:, 1:])
        optimizer.zero_grad()
        torch.autograd.backward(loss)
        optimizer.step()


def main(rank: int, rendezvous: Path) -> None:
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=rendezvous.as_uri(), rank=rank, world_size=RANKS)
    train()
    dist.barrier()
    time.sleep(0.2)  # Gloo's workers abort the process if they still hold tensors when Python shuts down.
    dist.destroy_process_group()


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    spawn(main, args=(Path(sys.argv[1]),), nprocs=RANKS)
