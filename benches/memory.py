"""What `marey memory` takes on a large snapshot, against Python's own unpickling, and what tracking allocations costs.

python benches/memory.py [--gigabytes N]
"""

import argparse
import contextlib
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))
import forked
from snapshots import History, frames

import marey

LAYERS, FRAMES, BYTES_PER_STEP = 100, 60, 52_000
MOST_SECONDS_PER_GB, MOST_MEMORY_PER_GB = 30, 1
# Of 256 full steps, the recorder tracks the first 16.
TRACKED = 16


def write_snapshot(path, gigabytes):
    """As in PyTorch's files, each event has its own list of frames, which are shared."""
    stacks = [frames(*(f"model.py:{layer + depth}:forward" for depth in range(FRAMES))) for layer in range(LAYERS)]
    history = History()
    for _ in range(int(gigabytes * 1e9 / BYTES_PER_STEP / 2)):
        for address in [history.allocate(1 << 20, list(stack)) for stack in stacks][::-1]:
            history.free(address)
    history.write(path, 1 << 30)


def seconds_and_bytes(*command):
    began = time.perf_counter()
    process = subprocess.Popen([sys.executable, *command], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0
    return time.perf_counter() - began, usage.ru_maxrss * 1024


def snapshot_speed(folder, gigabytes):
    file = folder / "snapshot.pickle"
    with forked.Job(write_snapshot, file, gigabytes) as writer:
        writer.outcomes(seconds=1000)
    size = file.stat().st_size / 1e9
    seconds, peak = seconds_and_bytes("-m", "marey", "memory", file)
    theirs = seconds_and_bytes("-c", f"import os, pickle; x = pickle.load(open({str(file)!r}, 'rb')); os._exit(0)")
    ratios = f"{seconds / theirs[0]:.2f} and {peak / theirs[1]:.2f} of pickle.load"
    print(f"{size:.2f} GB: {seconds:.1f} s and {peak / 1e9:.2f} GB of memory, which is {ratios}", flush=True)
    return seconds / size <= MOST_SECONDS_PER_GB and peak / 1e9 / size <= MOST_MEMORY_PER_GB


def tracking_cost(folder):
    """The CPU time of all threads that a tracked step and another full step add to a small transformer's step."""
    import torch

    model = torch.nn.Sequential(*(torch.nn.TransformerEncoderLayer(32, 2, 64, dropout=0) for _ in range(8)))
    optimizer, batch = torch.optim.AdamW(model.parameters(), fused=True), torch.randn(8, 2, 32)

    def cpu_time(steps, name=None):
        began = time.process_time()
        with marey.record(folder / name, detail="full") if name else contextlib.nullcontext():
            for _ in range(steps):
                model(batch).sum().backward()
                optimizer.step()
                optimizer.zero_grad()
        return time.process_time() - began

    tracked, untracked = [], []
    for turn in range(25):
        bare, empty = cpu_time(TRACKED), cpu_time(0, f"empty{turn}")
        short, long = cpu_time(TRACKED, f"short{turn}"), cpu_time(3 * TRACKED, f"long{turn}")
        tracked.append((short - empty - bare) / TRACKED)
        untracked.append(((long - short) / 2 - bare) / TRACKED)
    return statistics.median(tracked), statistics.median(untracked)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gigabytes", type=float, default=1)
    gigabytes = parser.parse_args().gigabytes
    with tempfile.TemporaryDirectory() as scratch:
        tracked, untracked = forked.run(tracking_cost, Path(scratch)).value
        in_auto = TRACKED / 64 * (tracked / untracked - 1)
        print(f"recording adds {untracked * 1e3:.2f} ms to a full step, and {tracked * 1e3:.2f} ms to a tracked one")
        print(f"over the default's 64 full steps, tracking adds {in_auto:.0%}; the target is 33%", flush=True)
        is_met = [snapshot_speed(Path(scratch), gigabytes * share) for share in (0.25, 1)][-1]
    sys.exit(not (is_met and in_auto <= 1 / 3))


if __name__ == "__main__":
    main()
