"""Saves every ten steps with its own numbers, and dies once, in step 17."""

import os
import signal
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

import marey

checkpoint, attempt = Path(sys.argv[1]), os.environ["TORCHELASTIC_RESTART_COUNT"]
store = dist.FileStore(f"{checkpoint}.store{attempt}", 2)
dist.init_process_group("gloo", store=store, rank=int(os.environ["RANK"]), world_size=2)
for step in range(torch.load(checkpoint) if checkpoint.exists() else 0, 25):
    marey.step(step)
    if (step, attempt) == (17, "0"):
        time.sleep(1.5)
        os.kill(os.getpid(), signal.SIGKILL)
    time.sleep(0.05)
    dist.all_reduce(torch.ones(1))
    if step % 10 == 9 and dist.get_rank() == 0:
        torch.save(step + 1, checkpoint)
marey.step()
dist.destroy_process_group()
