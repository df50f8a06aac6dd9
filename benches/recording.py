"""What recording costs, beside torch.profiler in the same run. Exits with 1 if a target is missed.

Costs are CPU time, which other work on the machine disturbs less than wall time. Arms take turns, each is compared
with the turn just before it in a twin process that never records, and figures are medians over the turns.
"""

import contextlib
import gc
import itertools
import multiprocessing
import os
import platform
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

import marey

OPERATORS = 50_000
# One whole period of `light`, so that its full step is counted.
STEPS = 101
COLLECTIVES = 500
TURNS = 9


def main() -> None:
    # The second keeps torch.profiler's log out of the tables.
    os.environ.update(GLOO_SOCKET_IFNAME="lo", KINETO_LOG_LEVEL="6")
    # On one core the twins meet the same conditions, and the recorder's threads compete with the job for its cache.
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    print(f"torch {torch.__version__}, Python {platform.python_version()}, {os.cpu_count()} cores")
    sections = {"operators": operators, "steps": steps, "collectives": collectives, "memory": memory}
    met = [isolated(sections[name]) for name in sys.argv[1:] or sections]
    sys.exit(0 if all(met) else 1)


def isolated(function, *args):
    """In a new process, which has never recorded."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(in_scratch_folder, function, *args).result()


def in_scratch_folder(function, *args):
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as scratch:
        return function(Path(scratch), *args)


def operators(scratch: Path) -> bool:
    x = torch.ones(4)

    def work():
        for _ in range(OPERATORS):
            torch.mul(x, x)

    print(f"\nAn operator, with shapes ({OPERATORS:,} x torch.mul)")
    arms = {"marey": lambda: marey.record(scratch / "marey"), "torch.profiler": lambda: torch_profiler(scratch)}
    with twin(work) as plain:
        costs = compare(work, plain, arms)
    sizes = size_of(scratch / "marey") / TURNS, size_of(scratch / "torch")
    for (name, (thread, whole, stall)), size in zip(costs.items(), sizes, strict=True):
        print(
            f"  {name:<16}{thread / OPERATORS:6.0f} ns in the thread {whole / OPERATORS:7.0f} ns in all "
            f"{stall / 1e6:6.0f} ms stall at stop {size / OPERATORS:6.1f} bytes"
        )
    if (kept := marey.open(scratch / "marey").spans["name"].to_pylist().count("aten::mul")) != OPERATORS * TURNS:
        print(f"  only {kept:,} operators were kept")
        return False
    thread, whole, _ = (ours / theirs for ours, theirs in zip(*costs.values(), strict=True))
    return all([target("share of its cost in the thread", thread, 0.6), target("share of its whole cost", whole, 0.1)])


def steps(scratch: Path) -> bool:
    """With next to no arithmetic, which is the worst case, and keeps the noise below the cost."""
    model = nn.Sequential(*(nn.TransformerEncoderLayer(16, 2, 32, dropout=0.0, batch_first=True) for _ in range(2)))
    optimizer = torch.optim.AdamW(model.parameters())
    loader = torch.utils.data.DataLoader([torch.randn(2, 8, 16)] * STEPS, batch_size=None)

    def work():
        for batch in loader:
            optimizer.zero_grad()
            model(batch).square().mean().backward()
            optimizer.step()

    arms = {
        "light": lambda: marey.record(scratch / "light", detail="light"),
        "full": lambda: marey.record(scratch / "full", detail="full"),
        "after stopping": contextlib.nullcontext,
    }
    with twin(work) as plain:
        costs, before = compare(work, plain, arms), plain()[0]
        # torch.profiler takes seconds to stop, so it has fewer turns.
        costs |= compare(work, plain, {"torch.profiler": lambda: torch_profiler(scratch)}, turns=3)
    events = marey.open(scratch / "full").spans.num_rows / TURNS / STEPS
    print(f"\nA step of a small transformer ({before / STEPS / 1e6:.2f} ms unrecorded, {events:.0f} events)")
    sizes = size_of(scratch / "light") / TURNS, size_of(scratch / "full") / TURNS, 0, size_of(scratch / "torch")
    for (name, (thread, whole, stall)), size in zip(costs.items(), sizes, strict=True):
        print(
            f"  {name:<16}{thread / STEPS / 1e6:6.3f} ms in the thread {whole / STEPS / 1e6:7.3f} ms in all "
            f"{stall / 1e6:6.0f} ms stall at stop {size / STEPS:8.0f} bytes"
        )
    return target("light, ms a step", costs["light"][0] / STEPS / 1e6, 0.3)


def collectives(scratch: Path) -> bool:
    """A group of one runs the same code in the calling thread, with no peer to compete for the cores."""
    x = torch.ones(4)

    def work():
        for _ in range(COLLECTIVES):
            dist.all_reduce(x)

    def join():
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)

    arms = {"light": lambda: marey.record(scratch / "light", detail="light"), "after stopping": contextlib.nullcontext}
    with twin(work, join) as plain:
        costs = compare(work, plain, {"torch.profiler": lambda: torch_profiler(scratch)})
        costs, before = compare(work, plain, arms, turns=3 * TURNS) | costs, plain()[0]
    print(f"\nA Gloo all-reduce ({before / COLLECTIVES / 1e3:.1f} us unrecorded)")
    for name, (thread, _, _) in costs.items():
        print(f"  {name:<16}{thread / COLLECTIVES / 1e3:6.1f} us in the thread")
    return target("light, us a collective", costs["light"][0] / COLLECTIVES / 1e3, 60)


def memory(scratch: Path) -> bool:
    print("\nPeak memory added")
    peaks = {}
    for name, count in ("torch.profiler", 100_000), ("torch.profiler", 400_000), ("marey", 2 * 10**6), ("marey", 10**7):
        peaks[name, count] = isolated(peak_mib, name, count)
        print(f"  {name:<16}{peaks[name, count]:6.0f} MiB for {count:,} operators")
    return target("growth over five times the run", peaks["marey", 10**7] / peaks["marey", 2 * 10**6], 1.5)


def peak_mib(scratch: Path, name: str, count: int) -> float:
    x = torch.ones(4)
    torch.mul(x, x)
    before = status_mib("VmRSS")
    with marey.record(scratch) if name == "marey" else torch_profiler(scratch):
        for _ in itertools.repeat(None, count):
            torch.mul(x, x)
    return status_mib("VmHWM") - before


def status_mib(field: str) -> float:
    return int(Path("/proc/self/status").read_text().partition(f"{field}:")[2].split()[0]) / 1024


@contextlib.contextmanager
def torch_profiler(scratch: Path):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], record_shapes=True) as profiler:
        yield
    (scratch / "torch").mkdir(exist_ok=True)
    profiler.export_chrome_trace(str(scratch / "torch" / "trace.json"))


@contextlib.contextmanager
def twin(work, prepare=lambda: None):
    """Gives a function that measures the work in a fork of this process, where no profiler has left anything."""
    ours, theirs = multiprocessing.Pipe()

    def serve():
        prepare()
        work()
        while theirs.recv():
            theirs.send(measure(work))

    def plain():
        ours.send(True)
        return ours.recv()

    process = multiprocessing.get_context("fork").Process(target=serve)
    process.start()
    try:
        prepare()
        work()
        yield plain
    finally:
        ours.send(False)
        process.join()


def compare(work, plain, arms, turns=TURNS) -> dict[str, list[float]]:
    """What each arm adds to the three figures of `measure`."""
    added = {name: [] for name in arms}
    for _, (name, arm) in itertools.product(range(turns), arms.items()):
        # Otherwise one profiler pays for the other's garbage.
        gc.collect()
        baseline = plain()
        added[name].append([ours - theirs for ours, theirs in zip(measure(work, arm), baseline, strict=True)])
    return {name: [statistics.median(figure) for figure in zip(*rows, strict=True)] for name, rows in added.items()}


def measure(work, arm=contextlib.nullcontext) -> tuple[int, int, int]:
    """The thread's CPU time in the work; the process's, starting and stopping included; the wall time of stopping."""
    whole = time.process_time_ns()
    with arm():
        thread = time.thread_time_ns()
        work()
        thread = time.thread_time_ns() - thread
        stopping = time.perf_counter_ns()
    return thread, time.process_time_ns() - whole, time.perf_counter_ns() - stopping


def size_of(folder: Path) -> int:
    return sum(file.stat().st_size for file in folder.rglob("*.*"))


def target(what: str, figure: float, limit: float) -> bool:
    print(f"  {what}: {figure:.3g}, {'within' if figure <= limit else 'ABOVE'} the target of {limit:g}")
    return figure <= limit


if __name__ == "__main__":
    main()
