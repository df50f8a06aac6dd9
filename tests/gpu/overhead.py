"""Step time under each profiler over the same process's step time under none, in shuffled turns.

marey and torch.profiler each get a process of their own, since whichever has attached CUPTI slows what follows.
"""

import contextlib
import random
import shutil
import statistics
import time

import torch
from workloads import Training

import marey

# Keyword arguments of `Training`, and steps in a turn. 101 steps hold exactly one of light's full steps.
JOBS = {
    "gpu_bound": ({"width": 2048, "layers": 4, "batch": 4, "length": 1024}, 101),
    "launch_bound": ({"width": 256, "layers": 4, "batch": 4, "length": 128}, 101),
}
TURNS = 5


def step_ms(training, steps):
    began = time.perf_counter()
    training.run(steps)
    return (time.perf_counter() - began) / steps * 1000


def compare(profilers):
    jobs = {name: (Training(**shape), steps) for name, (shape, steps) in JOBS.items()}
    figures = {}
    for name, (training, steps) in jobs.items():
        figures[name] = {"never_profiled_ms": round(statistics.median(step_ms(training, steps) for _ in range(3)), 3)}
    for name, (training, steps) in jobs.items():
        times = {mode: [] for mode in ("stopped", *profilers)}
        for turn in range(TURNS):
            for mode in random.Random(turn).sample(list(times), len(times)):
                with profilers.get(mode, contextlib.nullcontext)():
                    training.run(3)
                    times[mode].append(step_ms(training, steps))
        for mode, turns in times.items():
            figures[name][f"{mode}_ms"] = [round(pick(turns), 3) for pick in (min, statistics.median, max)]
    return figures


def overhead_of_marey(out):
    figures = compare(
        {detail: lambda detail=detail: marey.record(out / "runs", detail=detail) for detail in ("full", "light")}
    )
    assert not marey.check(out / "runs")["warnings"]
    shutil.rmtree(out / "runs")
    return figures


def overhead_of_torch_profiler(out):
    @contextlib.contextmanager
    def profiler():
        with torch.profiler.profile(record_shapes=True):
            yield

    return compare({"recording": profiler})
