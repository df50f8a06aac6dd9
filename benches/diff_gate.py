"""How often `marey diff --fail-over 5` fails runs of one job, and how often it catches a slowed one.

In each turn the job runs twice as it is, and once with each slowdown; a run is a new process, or two on Gloo. Runs are
used in many comparisons, which are so not independent.
"""

from __future__ import annotations

import argparse
import itertools
import multiprocessing
import os
import random
import statistics
import tempfile
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

import marey

THRESHOLD = 5
STEPS = 40
SLOWDOWNS = 0.2, 0.5
REPEATS = 3
SAMPLED = 100


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, choices=(1, 2), default=1)
    parser.add_argument("--turns", type=int, default=12)
    options = parser.parse_args()
    os.environ.update(GLOO_SOCKET_IFNAME="lo")
    # An optimiser's first use imports much of PyTorch, which would otherwise happen in every run.
    torch.optim.SGD([torch.zeros(1)], lr=0)
    with tempfile.TemporaryDirectory() as scratch:
        turns = [
            [run(Path(scratch, f"{turn}-{at}"), options.ranks, extra) for at, extra in enumerate((0, 0, *SLOWDOWNS))]
            for turn in range(options.turns)
        ]
        print(
            f"\nThe gate, on {options.turns} turns of {STEPS} steps and {options.ranks} rank(s), {os.cpu_count()} cores"
        )
        sets = list(itertools.combinations(turns, REPEATS))
        sets = random.Random(0).sample(sets, min(SAMPLED, len(sets)))
        for at, title in enumerate(["identical", *(f"{extra:.0%} slower" for extra in SLOWDOWNS)], start=1):
            report(f"{title}, any two runs", [([one[0]], [other[at]]) for one in turns for other in turns])
            alternating = [([turn[0] for turn in chosen], [turn[at] for turn in chosen]) for chosen in sets]
            report(f"{title}, {REPEATS} alternating runs a side", alternating)


def run(folder: Path, ranks: int, slowdown: float) -> Path:
    fork = multiprocessing.get_context("fork")
    processes = [fork.Process(target=train, args=(folder, rank, ranks, slowdown)) for rank in range(ranks)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
        if process.exitcode != 0:
            raise SystemExit(f"a training process ended with exit code {process.exitcode}")
    return folder


def train(folder: Path, rank: int, ranks: int, slowdown: float) -> None:
    torch.set_num_threads(1)
    model: nn.Module = nn.Sequential(nn.Linear(256, 512), nn.ReLU(), nn.Linear(512, 256))
    if ranks > 1:
        dist.init_process_group("gloo", init_method=f"file://{folder}.rendezvous", rank=rank, world_size=ranks)
        model = nn.parallel.DistributedDataParallel(model)
    optimizer, batch = torch.optim.SGD(model.parameters(), lr=1e-3), torch.randn(512, 256)
    with marey.record(folder):
        for _ in range(STEPS):
            start = time.perf_counter()
            optimizer.zero_grad()
            model(batch).square().mean().backward()
            end = start + (time.perf_counter() - start) * (1 + slowdown)
            while time.perf_counter() < end:
                pass
            optimizer.step()
    if ranks > 1:
        dist.destroy_process_group()


def report(title: str, pairs: list[tuple[list[Path], list[Path]]]) -> None:
    results = [
        marey.diff(before[0], after[0], also_before=before[1:], also_after=after[1:], fail_over=THRESHOLD).to_dict()
        for before, after in pairs
    ]
    gates = [result["gate"] for result in results]
    naive = sum(result["change_percent"] > THRESHOLD for result in results)
    named = sum(any(kind["significant"] for kind in result["kinds"]) for result in results)
    step = statistics.median(result["before_step_ns"] for result in results) / 1e6
    margin = statistics.median(result["high_percent"] - result["change_percent"] for result in results)
    print(
        f"  {title}: {gates.count('failed')} of {len(pairs)} fail, {gates.count('inconclusive')} inconclusive, "
        f"{named} name a kind; medians alone would fail {naive}. Step {step:.1f} ms, usual margin {margin:.1f}%"
    )


if __name__ == "__main__":
    main()
