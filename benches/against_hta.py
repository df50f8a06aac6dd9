"""Loading a trace and finding its critical paths, beside Holistic Trace Analysis. Exits with 1 if a target is missed.

Both tools get the same plain JSON: a torch.profiler file as it is, and repeated tenfold. Each measurement has a new
process. Times leave out Python's imports; memory is the whole process's peak. HTA runs once, since it takes minutes.

marey alone then reads the same events gzipped, as eight ranks, and repeated to 5 GB. Beside each stands the floor: the
time that all cores take to read the bytes, decompress them and find their quotes with vector instructions.
"""

from __future__ import annotations

import argparse
import gzip
import json
import math
import os
import platform
import re
import resource
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

CHECKOUT = Path(__file__).resolve().parents[1]
DEFAULT_TRACE = CHECKOUT.parent / "shared/data/kineto/single/v100-ddp-large.json.gz"
ENVIRONMENT = CHECKOUT / "target/hta"
# This release's critical path fails on pandas 3. The floor needs the quickest inflate.
PACKAGES = ["HolisticTraceAnalysis==0.5.0", "pandas==2.3.3", "zlib-ng"]
COPIES = 10
RANKS = 8
TURNS = 5
LARGE_BYTES = 5e9
BLOCK_BYTES = 1 << 19

LOAD = "load"
PATHS = "load and every step's critical path"
COMMAND = "marey analyze, with Python's start"
FLOOR = "read and scan"
TIMES_AS_FAST = {LOAD: 60, PATHS: 200}
TIMES_AS_SMALL = 8
# The limits for the answer from the 5 GB file.
LARGE_TIMES_AS_LONG = 11
LARGE_MIB = 2048

SHIFTED = re.compile(
    rb'("(?:ts|external ts|id|[Ee]xternal id|correlation|wait_on_cuda_event_record_corr_id|Ev Idx|Sequence number)": *'
    rb"|ProfilerStep#)([0-9]+)"
)


class Cost(NamedTuple):
    wall_s: float
    cpu_s: float
    peak_mib: float


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", nargs="?", type=Path, help="one rank's torch.profiler file, with ProfilerStep marks")
    parser.add_argument("--tenth", action="store_true", help="do not repeat it; targets are then not judged")
    parser.add_argument("--marey-only", action="store_true", help="leave HTA and the floor out")
    parser.add_argument("--measure", choices=MEASUREMENTS, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.measure:
        print(json.dumps(MEASUREMENTS[options.measure](options.trace)))
        return
    if options.trace is None and not DEFAULT_TRACE.exists():
        print(f"Not compared with HTA: there is no {DEFAULT_TRACE}.\nGive a torch.profiler file: {sys.argv[0]} FILE")
        return
    source = Source(options.trace or DEFAULT_TRACE)
    hta = None if options.marey_only else hta_python()
    print(f"{', '.join(PACKAGES)}, Python {platform.python_version()}, {os.cpu_count()} cores")
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(0 if compare_all(source, 1 if options.tenth else COPIES, hta, Path(scratch)) else 1)


def compare_all(source: Source, copies: int, hta: Path | None, scratch: Path) -> bool:
    """Whether the targets were met."""
    plain, packed, ranks, large = (scratch / name / "trace.json" for name in ["plain", "packed", "ranks", "large"])
    source.write(plain, copies)
    ours = measure_marey(f"{source.events * copies:,} events", plain.parent, hta)
    theirs = isolated(hta, "hta", plain.parent) if hta else {}
    show("HTA", theirs)
    if copies < COPIES:
        return True

    packed.parent.mkdir()
    with plain.open("rb") as text, gzip.open(packed.with_suffix(".json.gz"), "wb", compresslevel=6) as file:
        shutil.copyfileobj(text, file)
    measure_marey("The same, gzipped", packed.parent, hta)
    for rank in range(RANKS):
        source.write(ranks.with_stem(f"rank{rank}"), 1, rank)
    measure_marey(f"{source.events * RANKS:,} events in {RANKS} ranks", ranks.parent, hta)
    large_copies = math.ceil(LARGE_BYTES / plain.stat().st_size * copies)
    source.write(large, large_copies)
    of_large = measure_marey(f"{source.events * large_copies:,} events", large.parent, hta, tasks=[LOAD, COMMAND])

    print("\nTargets")
    met = []
    for task, cost in theirs.items():
        wall, cpu, memory = (other / own for other, own in zip(cost, ours[task], strict=True))
        speed = f"{wall:.0f} times as fast ({cpu:.0f} by CPU time), at least {TIMES_AS_FAST[task]}"
        met.append(judge(wall >= TIMES_AS_FAST[task], f"{task}: {speed}"))
        met.append(judge(memory >= TIMES_AS_SMALL, f"{task}: 1/{memory:.1f} of the memory, at most 1/{TIMES_AS_SMALL}"))
    growth = {task: cost.wall_s / ours[task].wall_s for task, cost in of_large.items()}
    claim = f"{growth[COMMAND]:.1f} times as long ({growth[LOAD]:.1f} to load), at most {LARGE_TIMES_AS_LONG}"
    met.append(judge(growth[COMMAND] <= LARGE_TIMES_AS_LONG, f"marey analyze on 5 GB: {claim}"))
    peak = of_large[COMMAND].peak_mib
    met.append(judge(peak <= LARGE_MIB, f"marey analyze on 5 GB: {peak:.0f} MiB, at most {LARGE_MIB}"))
    return all(met)


def judge(is_met: bool, claim: str) -> bool:
    print(f"  {'met' if is_met else 'MISSED':<7}{claim}")
    return is_met


class Source:
    """A file's text, cut at the numbers that must differ between copies. Its layout is kept."""

    def __init__(self, path: Path) -> None:
        try:
            text = path.read_bytes()
            text = gzip.decompress(text) if text.startswith(b"\x1f\x8b") else text
            # Latin-1 keeps a character to a byte.
            opening = text.index(b"[", text.index(b'"traceEvents"'))
            events, closing = json.JSONDecoder().raw_decode(text.decode("latin-1"), opening)
        except (OSError, EOFError, ValueError) as error:
            sys.exit(f"{path} cannot be read as torch.profiler's JSON: {error}")
        self.head, self.tail, self.events = text[: opening + 1], text[closing - 1 :], len(events)
        self.parts: list[bytes] = SHIFTED.split(text[opening + 1 : closing - 1])
        self.numbers = [(key, int(number)) for key, number in zip(self.parts[1::3], self.parts[2::3], strict=True)]
        steps = [number for key, number in self.numbers if key == b"ProfilerStep#"]
        if not steps:
            sys.exit(f"{path} has no ProfilerStep marks, which HTA's critical path needs; profile with a schedule")
        timed = [event for event in events if event.get("ph") == "X"]
        period = int(max(event["ts"] + event["dur"] for event in timed) - min(event["ts"] for event in timed)) + 1
        is_time = {key: b'ts"' in key for key, _ in self.numbers}
        ids = max(number for key, number in self.numbers if not is_time[key]) + 1
        self.strides = {key: period if is_time[key] else ids for key in is_time}
        self.strides[b"ProfilerStep#"] = max(steps) - min(steps) + 1

    def write(self, path: Path, copies: int, rank: int | None = None) -> None:
        head = self.head
        if rank is not None:
            head = re.sub(rb'"rank": *[0-9]+', b'"rank": %d' % rank, head)
            head = re.sub(rb'"world_size": *[0-9]+', b'"world_size": %d' % RANKS, head)
        path.parent.mkdir(exist_ok=True)
        with path.open("wb") as file:
            for copy in range(copies):
                # An id of zero means none.
                self.parts[2::3] = [
                    b"%d" % (number + copy * self.strides[key] * (number > 0 or key == b"ProfilerStep#"))
                    for key, number in self.numbers
                ]
                file.write(b"," if copy else head)
                file.write(b"".join(self.parts))
            file.write(self.tail)


def hta_python() -> Path:
    python, stamp = ENVIRONMENT / "bin/python", ENVIRONMENT / "installed.txt"
    if not (python.exists() and stamp.exists() and stamp.read_text().split() == PACKAGES):
        uv = [sys.executable, "-m", "uv", "--quiet"]
        create = [*uv, "venv", "--allow-existing", "--python", sys.executable, str(ENVIRONMENT)]
        for command in create, [*uv, "pip", "install", "--python", str(python), *PACKAGES]:
            if subprocess.run(command).returncode != 0:
                sys.exit(f"HTA could not be installed in {ENVIRONMENT}; --marey-only does without it")
        stamp.write_text("\n".join(PACKAGES))
    return python


def measure_marey(
    title: str, folder: Path, hta: Path | None, tasks: Sequence[str] = (LOAD, PATHS, COMMAND)
) -> dict[str, Cost]:
    """Shows marey's costs, by task, beside the floor."""
    # Writing back the files would take its share of the cores.
    os.sync()
    print(f"\n{title}, {sum(file.stat().st_size for file in folder.iterdir()) / 1e6:.0f} MB", flush=True)
    names = {LOAD: "marey-load", PATHS: "marey-paths", COMMAND: "marey-command"}
    ours = {task: median_cost(Path(sys.executable), names[task], folder, task) for task in tasks}
    show("marey", ours)
    if hta:
        floor = median_cost(hta, "floor", folder, FLOOR)
        show("floor", {FLOOR: floor})
        print(f"  Loading reaches {floor.wall_s / ours[LOAD].wall_s:.0%} of the floor's speed.")
    return ours


def median_cost(python: Path, measurement: str, folder: Path, task: str) -> Cost:
    turns = [isolated(python, measurement, folder)[task] for _ in range(TURNS)]
    return Cost(*map(statistics.median, zip(*turns, strict=True)))


def show(tool: str, costs: dict[str, Cost]) -> None:
    for task, (wall, cpu, peak) in costs.items():
        print(f"  {tool:<7}{task:<37}{wall:7.2f} s {cpu:7.2f} s CPU {peak:5.0f} MiB", flush=True)


def isolated(python: Path, measurement: str, trace: Path) -> dict[str, Cost]:
    done = subprocess.run([python, __file__, trace, "--measure", measurement], capture_output=True, text=True)
    if done.returncode != 0:
        sys.exit(f"{measurement} failed with exit code {done.returncode}:\n{done.stderr[-2000:]}")
    return {task: Cost(*cost) for task, cost in json.loads(done.stdout.splitlines()[-1]).items()}


def meter() -> Callable[[], Cost]:
    """Gives the cost since it was made, child processes included."""

    def cpu() -> float:
        children = resource.getrusage(resource.RUSAGE_CHILDREN)
        return time.process_time() + children.ru_utime + children.ru_stime

    def read() -> Cost:
        # A process's own `ru_maxrss` starts at its parent's size.
        own = int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])
        peak = max(own, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
        return Cost(time.perf_counter() - first_wall, cpu() - first_cpu, peak / 1024)

    first_wall, first_cpu = time.perf_counter(), cpu()
    return read


def marey_load(trace: Path) -> dict[str, Cost]:
    from marey import open as open_trace

    cost = meter()
    # Opening a large file only converts it. The summary reads its rows into memory, as HTA's load does.
    opened = open_trace(trace)
    opened.summary()
    return {LOAD: cost()}


def marey_paths(trace: Path) -> dict[str, Cost]:
    from marey import open as open_trace

    cost = meter()
    # Like HTA's, these are freed only after the measurement.
    opened = open_trace(trace)
    _paths = opened.critical_path()
    return {PATHS: cost()}


def marey_command(trace: Path) -> dict[str, Cost]:
    cost = meter()
    subprocess.run([sys.executable, "-m", "marey", "analyze", trace], stdout=subprocess.DEVNULL, check=True)
    return {COMMAND: cost()}


def hta_load_and_paths(trace: Path) -> dict[str, Cost]:
    from hta.trace_analysis import TraceAnalysis

    cost = meter()
    analysis = TraceAnalysis(trace_dir=str(trace), include_last_profiler_step=True)
    loaded = cost()
    [rank] = analysis.t.traces
    for step in range(len(analysis.get_profiler_steps())):
        graph, found = analysis.critical_path_analysis(rank=rank, annotation="ProfilerStep", instance_id=step)
        if not found:
            sys.exit(f"HTA found no critical path in step {step}")
        graph.get_critical_path_breakdown()
    return {LOAD: loaded, PATHS: cost()}


def read_and_scan(folder: Path) -> dict[str, Cost]:
    import numpy
    from zlib_ng import gzip_ng

    def scan(path: Path, first_block: int, stride: int) -> None:
        block = numpy.empty(BLOCK_BYTES, numpy.uint8)
        with gzip_ng.open(path) if path.suffix == ".gz" else path.open("rb", buffering=0) as file:
            file.seek(first_block * BLOCK_BYTES)
            while count := file.readinto(block):
                numpy.count_nonzero(block[:count] == ord('"'))
                if stride > 1:
                    file.seek((stride - 1) * BLOCK_BYTES, os.SEEK_CUR)

    cores = os.cpu_count() or 1
    cost = meter()
    with ThreadPoolExecutor(cores) as pool:
        # A gzipped file can only be read from its start.
        strides = {path: 1 if path.suffix == ".gz" else cores for path in folder.iterdir()}
        scans = [pool.submit(scan, path, first, stride) for path, stride in strides.items() for first in range(stride)]
        for done in scans:
            done.result()
    return {FLOOR: cost()}


MEASUREMENTS = {
    "floor": read_and_scan,
    "marey-load": marey_load,
    "marey-paths": marey_paths,
    "marey-command": marey_command,
    "hta": hta_load_and_paths,
}

if __name__ == "__main__":
    main()
