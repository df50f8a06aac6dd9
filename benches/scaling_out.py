"""Predictions for more ranks, against public measurements, and how long an elastic plan for 1,024 ranks takes.

    python benches/scaling_out.py [DATA_FOLDER]

Step times are Pollux's (petuum/adaptdl, Apache-2.0), and NCCL's times are Vidur's (microsoft/vidur, MIT).
"""

import csv
import gzip
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))
import generated

import marey
from marey import _native

DATA = Path(sys.argv[1] if len(sys.argv) > 1 else Path(__file__).parents[2] / "shared/data")
# What a job's own trace might hold: a loss, and buckets of two sizes.
SEEN_BYTES, LARGE_BYTES = (2**11, 2**20, 25 * 2**20), 2**22


def read(path):
    with (gzip.open if path.suffix == ".gz" else open)(path, "rt") as file:
        return list(csv.DictReader(file))


def step_times():
    def numbers(path):
        return [{key: float(value) for key, value in row.items()} for row in read(path)]

    def eight(rows):
        shapes = [
            [row for row in rows if (row["nodes"], row["ranks"]) == shape]
            for shape in ((1, 1), (1, 4), (2, 8), (4, 16))
        ]
        return [pick(same, key=lambda row: row["batch_size"]) for same in shapes for pick in (min, max)]

    for name, choose in ("all rows up to 4 nodes", list), ("8 of those rows", eight):
        misses, held = [], []
        for model in sorted((DATA / "step-times").iterdir()):
            large = numbers(model / "large.csv")
            found = marey.predict(choose(numbers(model / "small.csv")), configs=large).to_dict()["predictions"]
            pairs = [(it, row["step_s"] * 1e9) for it, row in zip(found, large, strict=True)]
            misses.append(statistics.mean(abs(it["predicted_step_ns"] / real - 1) for it, real in pairs))
            held += [it["low_step_ns"] <= real <= it["high_step_ns"] for it, real in pairs]
        print(
            f"6 to 16 nodes from {name}: error {statistics.mean(misses):.1%}, interval held {statistics.mean(held):.0%}"
        )


def collectives():
    print("\nmachine, operation, GPUs in a node: fitted on ranks -> predicted for ranks, error from 4 MiB up")
    misses = defaultdict(list)
    for path in sorted((DATA / "collectives").iterdir()):
        machine, op = path.name.removesuffix(".csv.gz").split("-")
        runs = defaultdict(dict)
        for row in read(path):
            ranks, width = int(row["num_workers"]), int(row["devices_per_node"])
            runs[ranks, width][int(row["size"])] = float(row[f"time_stats.{op}.median"]) * 1e6
        call = "send" if op == "send_recv" else op
        for (ranks, width), times in sorted(runs.items()):
            seen = [min(times, key=lambda size: abs(size - wanted)) for wanted in SEEN_BYTES]
            measured = [((call, ranks, size), times[size]) for size in seen]
            for (other, other_width), real in sorted(runs.items()):
                is_within = ranks == width and other == other_width
                if other < ranks or not (is_within or (width == other_width and ranks > width)):
                    continue
                sizes = [size for size in real if size >= LARGE_BYTES]
                found = _native.transfer_times(measured, [(call, other, size) for size in sizes], is_within)
                miss = statistics.mean(abs(length / real[size] - 1) for length, size in zip(found, sizes, strict=True))
                misses["other sizes" if other == ranks else "more ranks"].append(miss)
                print(f"{machine}, {op}, {width}: {ranks} -> {other}, {miss:.0%}")
    for kind, found in misses.items():
        print(f"{kind}: {len(found)} cases, mean {statistics.mean(found):.1%}, worst {max(found):.0%}")


def elastic_speed():
    with tempfile.TemporaryDirectory() as folder:
        generated.write_job(Path(folder), 1024, 8, slow=700)
        trace, seconds = marey.open(folder), defaultdict(list)
        for _ in range(5):
            for name, ask in (
                ("plan", lambda: marey.elastic(trace, global_batch=2**16, recorded_batch_size=64)),
                ("summary", trace.summary),
            ):
                began = time.perf_counter()
                ask()
                seconds[name].append(time.perf_counter() - began)
    plan, summary = (statistics.median(seconds[name]) for name in ("plan", "summary"))
    print(f"\n1,024 ranks are read and planned in {plan:.2f} s (target 1), {plan / summary:.1f} times a summary's time")
    return plan < 1


if __name__ == "__main__":
    if DATA.is_dir():
        step_times()
        collectives()
    sys.exit(not elastic_speed())
