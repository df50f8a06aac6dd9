"""Time and memory of the diagnosis on large generated jobs. Exits with 1 if a target is missed.

The peer is pyarrow reading the same files once, and doing nothing with them. Names given as arguments choose jobs.
"""

from __future__ import annotations

import json
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any
from unittest import mock

import pyarrow.parquet

import marey
from marey import _native

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))
from clusters import Cluster

SHAPES = {"data": {}, "tensor": {"tensor": 8}, "pipeline": {"stages": 4}}
JOBS = {
    f"{name}-{ranks}": Cluster(ranks, 12, kernels=32, slow=ranks // 3, **shape)
    for name, shape in SHAPES.items()
    for ranks in (128, 1024, 10_240)
}
JOBS |= {f"steps-{steps}": Cluster(8, steps, layers=2, kernels=10, slow=5) for steps in (1000, 10_000, 100_000)}
JOBS["light-256"] = Cluster(256, 40_000, tensor=8, layers=2, is_light=True, slow=77, slower_from=31_000)
MOST_SECONDS, MOST_MIB, PER_EVENTS, MOST_LIGHT_SECONDS = 60, 2048, 100_000_000, 30


def measure(*words: object) -> tuple[dict[str, Any], float, float]:
    """The result, its seconds, and the peak memory in MiB."""
    # A child's peak counts from its parent's size, so a small process stands between the two.
    report = "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True)\n"
    report += "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    command, began = [sys.executable, "-m", "marey", *map(str, words), "--json"], time.perf_counter()
    output = subprocess.run([sys.executable, "-c", report, *command], stdout=subprocess.PIPE, check=True).stdout
    result, _, peak = output.strip().rpartition(b"\n")
    return json.loads(result), time.perf_counter() - began, int(peak) / 1024


def read_once(folder: Path) -> float:
    began = time.perf_counter()
    with ThreadPoolExecutor(os.cpu_count()) as threads:
        sum(
            threads.map(
                lambda file: pyarrow.parquet.ParquetFile(file).read(use_threads=False).num_rows,
                folder.glob("*/*.parquet"),
            )
        )
    return time.perf_counter() - began


def split_for_a_cluster(folder: Path) -> str:
    """What an engine's tasks take on one core, and what stays with the caller."""
    seconds = sent = 0.0

    def engine(is_import: bool, tasks: list[bytes]) -> list[bytes]:
        nonlocal seconds, sent
        began = time.perf_counter()
        outcomes = [_native.run_task(is_import, task) for task in tasks]
        seconds, sent = seconds + time.perf_counter() - began, sent + sum(map(len, outcomes))
        return outcomes

    began = time.perf_counter()
    with mock.patch("marey._analysis.trace.engine_named", return_value=engine):
        marey.open(folder).stragglers()
    rest = time.perf_counter() - began - seconds
    return f"tasks take {seconds:.0f} s on one core and return {sent / 1e6:.0f} MB; the caller takes {rest:.1f} s"


def run(name: str, job: Cluster, folder: Path) -> bool:
    events = job.write(folder)
    result, seconds, mib = measure("analyze" if job.is_light else "stragglers", folder)
    is_right = [finding["ranks"] for finding in result["findings"]] == [[job.slow]]
    if job.is_light:
        is_right &= [(change["step"], change["cause"]) for change in result["changes"]] == [
            (job.slower_from, "data_loading")
        ]
    most_seconds = MOST_LIGHT_SECONDS if job.is_light else MOST_SECONDS * max(1, events / PER_EVENTS)
    holds = is_right and seconds <= most_seconds and mib <= MOST_MIB
    print(
        f"{name:<15} {events / 1e6:6.1f} M events {seconds:5.1f} s {seconds / events * 1e9:4.0f} ns each {mib:5.0f} MiB"
        f" {seconds / read_once(folder):5.2f} x pyarrow's read ",
        "WRONG" if not is_right else "right" if holds else "right, MISSED",
        flush=True,
    )
    if name == "data-10240":
        print(f"{'':<15} {split_for_a_cluster(folder)}", flush=True)
    return holds


def main() -> None:
    holds = []
    for name in sys.argv[1:] or JOBS:
        with tempfile.TemporaryDirectory() as scratch:
            holds.append(run(name, JOBS[name], Path(scratch, "trace")))
    sys.exit(not all(holds))


if __name__ == "__main__":
    main()
