"""Real Gloo jobs with a planted fault of a chosen size. `faults.py` runs and scores them."""

import gc
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import marey

STEPS, WIDTH, BATCH = 30, 384, 384
LINK_SLOWS_AT_STEP = 10
CALIBRATION_PAIRS = 5
# Takes this share of its core, in slices far shorter than a step.
NEIGHBOUR = """
import sys, time
while True:
    began = time.thread_time()
    while time.thread_time() - began < 0.003:
        pass
    time.sleep(0.003 / float(sys.argv[1]) - 0.003)
"""


class Extra(nn.Module):
    """Computes more without changing what passes through it."""

    rows = 0

    def forward(self, x):
        if self.rows:
            torch.ones(self.rows, WIDTH) @ torch.ones(WIDTH, WIDTH)
        return x


class Batches(torch.utils.data.IterableDataset):
    pause_s = 0.0

    def __iter__(self):
        batch = torch.randn(BATCH, WIDTH)
        while True:
            if self.pause_s:
                time.sleep(self.pause_s)
            yield batch


def training_step(strategy, extra):
    rank, world = dist.get_rank(), dist.get_world_size()
    blocks = [nn.Sequential(nn.Linear(WIDTH, 2 * WIDTH), nn.GELU(), nn.Linear(2 * WIDTH, WIDTH)) for _ in range(2)]
    model, mesh = nn.Sequential(extra, *blocks), init_device_mesh("cpu", (world,))
    if strategy == "ddp":
        model = nn.parallel.DistributedDataParallel(model, bucket_cap_mb=2)
    elif strategy == "fsdp2":
        for module in *blocks, model:
            fully_shard(module, mesh=mesh)
    elif strategy == "tensor":
        for block in blocks:
            parallelize_module(block, mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})
    else:
        stage = PipelineStage(model, rank, world, torch.device("cpu"))
        schedule = Schedule1F1B(stage, n_microbatches=4, loss_fn=nn.functional.mse_loss)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)

    def step(batch, before_update):
        if strategy != "1f1b":
            model(batch).square().mean().backward()
        elif rank == 0:
            schedule.step(batch)
        else:
            schedule.step(target=batch if rank == world - 1 else None)
        before_update()
        optimizer.step()
        optimizer.zero_grad()

    return step


class Fault:
    """`set(1)` is a first guess at what adds a whole step to the job, and `set(0)` removes the fault."""

    def __init__(self, cause, step_s, step_bytes, batches, extra):
        self.cause, self._step_s, self._step_bytes, self._batches, self._extra = (
            cause,
            step_s,
            step_bytes,
            batches,
            extra,
        )
        self._amount, self._litter, self._neighbour = 0, [], None

    def set(self, amount):
        was_set, self._amount = self._amount > 0, amount
        if self.cause == "data_loading":
            self._batches.pause_s = amount * self._step_s
        elif self.cause == "gc" and amount and len(self._litter) != int(amount * self._step_s * 3e7):
            self._litter = [[] for _ in range(int(amount * self._step_s * 3e7))]
        elif self.cause == "more_work":
            self._extra.rows = int(amount * self._step_s * 1e5)
        elif self.cause == "cpu_contention":
            if self._neighbour is not None:
                self._neighbour.kill()
                self._neighbour.wait()
            command = [sys.executable, "-S", "-c", NEIGHBOUR, str(min(1, amount))]
            self._neighbour = subprocess.Popen(command) if amount else None
        elif self.cause == "slow_link" and (amount or was_set):
            rate = f"{int(8 * self._step_bytes / (amount * self._step_s))}bit" if amount else ""
            change = f"replace dev lo root tbf rate {rate} burst 128kb latency 5s" if amount else "del dev lo root"
            subprocess.run(["tc", "qdisc", *change.split()], check=True)

    def strike(self):
        if self._amount and self.cause == "gc":
            gc.collect()
        elif self._amount and self.cause == "host_stall":
            time.sleep(self._amount * self._step_s)


def loopback_bytes():
    return int(Path("/proc/self/net/dev").read_text().partition("lo:")[2].split()[0])


def run(plan, folder):
    """Returns the share of a step that the fault was measured to add."""
    cores = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, {cores[dist.get_rank() % len(cores)]})
    batches, extra = Batches(), Extra()
    step, loader = training_step(plan.strategy, extra), iter(torch.utils.data.DataLoader(batches, batch_size=None))

    def step_s(before_update=lambda: None):
        """The ranks begin together, and the step lasts until the last has ended."""
        dist.barrier()
        began = time.perf_counter()
        step(next(loader), before_update)
        agreed = torch.tensor(time.perf_counter() - began)
        dist.all_reduce(agreed, dist.ReduceOp.MAX)
        return agreed.item()

    def added_by(amount):
        """Steps with and without the fault take turns, since the machine's speed drifts by more than a small fault."""
        ratios = []
        for _ in range(CALIBRATION_PAIRS):
            fault.set(0)
            without = step_s()
            fault.set(amount)
            ratios.append(step_s(fault.strike) / without)
        return statistics.median(ratios) - 1

    for _ in range(3):
        step_s()
    gc.collect()
    gc.freeze()
    bytes_before, sound_s = loopback_bytes(), statistics.median(step_s() for _ in range(3))
    cause = plan.cause if dist.get_rank() == plan.culprit else None
    fault, amount, added = Fault(cause, sound_s, (loopback_bytes() - bytes_before) / 3, batches, extra), plan.size, 0.0
    try:
        for attempt in range(5 * bool(plan.cause)):
            added = added_by(amount)
            if attempt == 4 or (0.2 <= added <= 1 and abs(added - plan.size) <= 0.2):
                break
            amount *= min(2, max(0.5, plan.size / max(added, 0.01)))
        fault.set(0 if plan.cause == "slow_link" else amount)
        dist.barrier()
        with marey.record(folder, detail=plan.detail):
            for number in range(STEPS):
                if plan.cause == "slow_link" and number == LINK_SLOWS_AT_STEP:
                    fault.set(amount)
                step(next(loader), fault.strike)
        dist.barrier()
    finally:
        fault.set(0)
    return added
