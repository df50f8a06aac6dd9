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
from dataclasses import dataclass
from pathlib import Path

import marey

THRESHOLD = 5
STEPS = 40
REPEATS = 3
SAMPLED = 100


@dataclass(frozen=True)
class Variant:
    title: str
    # The job spins for this share of its forward and backward time.
    spin: float = 0
    # In every fifth step it sleeps for this many times its forward and backward time.
    sleep: float = 0
    samples: int = 512


VARIANTS = {
    "before": Variant("as it is"),
    "same": Variant("identical"),
    "spin-20": Variant("20% slower", spin=0.2),
    "spin-50": Variant("50% slower", spin=0.5),
    "periodic": Variant("50% slower, all in every fifth step", sleep=2.5),
    "larger": Variant("50% larger inputs", samples=768),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, choices=(1, 2), default=1)
    parser.add_argument("--turns", type=int, default=12)
    parser.add_argument("--detail", choices=("full", "light"), default="full")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="keep the recordings here, for --judge")
    parser.add_argument("--judge", type=Path, metavar="FOLDER", help="record nothing, and judge those kept here")
    options = parser.parse_args()
    if options.judge:
        judge(options.judge)
        return
    with tempfile.TemporaryDirectory() as scratch:
        folder = (options.keep or Path(scratch)).absolute()
        record(folder, options.turns, options.ranks, options.detail)
        judge(folder)


def record(folder: Path, turns: int, ranks: int, detail: str) -> None:
    import torch

    folder.mkdir(parents=True, exist_ok=True)
    if any(folder.iterdir()):
        raise SystemExit(f"{folder} is not empty; name a new folder, or judge this one with --judge")
    os.environ.update(GLOO_SOCKET_IFNAME="lo")
    # An optimiser's first use imports much of PyTorch, which would otherwise happen in every run.
    torch.optim.SGD([torch.zeros(1)], lr=0)
    fork = multiprocessing.get_context("fork")
    for turn, (name, variant) in itertools.product(range(turns), VARIANTS.items()):
        run = folder / f"{name}.{turn:03}"
        processes = [fork.Process(target=train, args=(run, rank, ranks, detail, variant)) for rank in range(ranks)]
        for process in processes:
            process.start()
        for process in processes:
            process.join()
            if process.exitcode != 0:
                raise SystemExit(f"a training process ended with exit code {process.exitcode}")


def train(folder: Path, rank: int, ranks: int, detail: str, variant: Variant) -> None:
    import torch
    import torch.distributed as dist
    from torch import nn

    torch.set_num_threads(1)
    model: nn.Module = nn.Sequential(nn.Linear(256, 512), nn.ReLU(), nn.Linear(512, 256))
    if ranks > 1:
        dist.init_process_group("gloo", init_method=f"file://{folder}.rendezvous", rank=rank, world_size=ranks)
        model = nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    batch = torch.randn(variant.samples, 256)
    with marey.record(folder, detail=detail):
        for step in range(STEPS):
            start = time.perf_counter()
            optimizer.zero_grad()
            model(batch).square().mean().backward()
            passes = time.perf_counter() - start
            while time.perf_counter() < start + passes * (1 + variant.spin):
                pass
            if variant.sleep and step % 5 == 4:
                time.sleep(passes * variant.sleep)
            optimizer.step()
    if ranks > 1:
        dist.destroy_process_group()


def judge(folder: Path) -> None:
    runs = {name: [marey.open(run) for run in sorted(folder.glob(f"{name}.???"))] for name in VARIANTS}
    before = runs.pop("before")
    if len(before) < REPEATS or any(len(after) != len(before) for after in runs.values()):
        raise SystemExit(f"{folder} does not hold {REPEATS} or more whole turns")
    sets = list(itertools.combinations(range(len(before)), REPEATS))
    sets = random.Random(0).sample(sets, min(SAMPLED, len(sets)))
    print(f"The gate, on {len(before)} turns of {STEPS} steps")
    for name, after in runs.items():
        print(VARIANTS[name].title)
        report("any two runs", [([first], [second]) for first in before for second in after])
        in_turn = [([before[turn] for turn in turns], [after[turn] for turn in turns]) for turns in sets]
        report(f"{REPEATS} runs a side in turn", in_turn)


def report(title: str, pairs: list[tuple[list[marey.Trace], list[marey.Trace]]]) -> None:
    results = [
        marey.diff(before[0], after[0], also_before=before[1:], also_after=after[1:], fail_over=THRESHOLD).to_dict()
        for before, after in pairs
    ]
    gates = [result["gate"] for result in results]
    naive = sum(result["change_percent"] > THRESHOLD for result in results)
    step = statistics.median(result["before_step_ns"] for result in results) / 1e6
    print(
        f"  {title}: of {len(pairs)}, {gates.count('failed')} fail, {gates.count('inconclusive')} are inconclusive "
        f"and {gates.count('passed')} pass; medians alone would fail {naive}. Step {step:.1f} ms",
        flush=True,
    )


if __name__ == "__main__":
    main()
