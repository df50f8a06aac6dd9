"""What each way of recording adds to a step.

Every figure comes from a process of its own, since an attached CUPTI slows all that follows. The arms take turns in
shuffled order, and each is compared with the unrecorded process of its turn. The control is a second unrecorded
process, so it shows what the comparison can resolve.
"""

import contextlib
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time

import torch
from workloads import Training

import marey

JOBS = {
    "gpu_bound": {"width": 2048, "layers": 4, "batch": 4, "length": 1024},
    "launch_bound": {"width": 256, "layers": 4, "batch": 4, "length": 128},
}
ARMS = ["bare", "control", "light", "auto", "auto_detaching", "full", "torch_profiler"]
# A block holds exactly one of light's full steps.
BLOCK_STEPS, BLOCKS = 101, 3
TURNS = int(os.environ.get("OVERHEAD_TURNS", 7))
MOST_IN_LIGHT = {"gpu_bound": 0.005, "launch_bound": 0.02}


def step_ms(training):
    """Of the quickest block, which the machine has disturbed least."""
    blocks = []
    for _ in range(BLOCKS):
        began = time.perf_counter()
        training.run(BLOCK_STEPS)
        blocks.append((time.perf_counter() - began) / BLOCK_STEPS * 1000)
    return min(blocks)


def measure(job, arm, folder):
    """The step under the arm's profiler, and after that has stopped."""
    training = Training(**JOBS[job])
    training.run(20)
    profiler = contextlib.nullcontext()
    if arm == "torch_profiler":
        profiler = torch.profiler.profile(record_shapes=True)
    elif arm not in ("bare", "control"):
        os.environ["MAREY_DETACH_CUPTI"] = str(int(arm == "auto_detaching"))
        profiler = marey.record(folder, detail=arm.removesuffix("_detaching"))
    with profiler:
        # This takes `auto` past its full steps.
        training.run(80)
        during = step_ms(training)
    if arm in ("light", "full") or arm.startswith("auto"):
        assert not marey.check(folder)["warnings"]
    return {"during": during, "after": step_ms(training)}


def in_fresh_process(job, arm):
    with tempfile.TemporaryDirectory() as folder:
        return json.loads(subprocess.check_output([sys.executable, __file__, job, arm, folder]).splitlines()[-1])


def compare(job):
    """For each arm and phase, the median share that it adds over the turns, with the least and the most."""
    turns = [
        {arm: in_fresh_process(job, arm) for arm in random.Random(turn).sample(ARMS, len(ARMS))}
        for turn in range(TURNS)
    ]
    figures = {"bare_ms": round(statistics.median(turn["bare"]["during"] for turn in turns), 3)}
    for arm in ARMS[1:]:
        for phase in "during", "after":
            added = [turn[arm][phase] / turn["bare"][phase] - 1 for turn in turns]
            figures[f"{arm} {phase}"] = [round(pick(added), 4) for pick in (statistics.median, min, max)]
    noise = max(map(abs, figures["control after"]))
    figures["targets"] = {
        "the control resolves 0.5%": abs(figures["control during"][0]) <= 0.005,
        "light": figures["light during"][0] <= MOST_IN_LIGHT[job],
        "full": figures["full during"][0] <= figures["torch_profiler during"][0] / 2,
        "after light": figures["light after"][0] <= noise,
        "after auto": figures["auto after"][0] <= noise,
        "after auto, detaching": figures["auto_detaching after"][0] <= noise,
    }
    return figures


def overhead_when_bound_by_the_gpu(_out):
    return compare("gpu_bound")


def overhead_when_bound_by_launches(_out):
    return compare("launch_bound")


if __name__ == "__main__":
    print(json.dumps(measure(*sys.argv[1:])))
