"""Predictions for more ranks, against public measurements, and how long an elastic plan for 1,024 ranks takes.

    python benches/scaling_out.py [DATA_FOLDER]

Step times are Pollux's (petuum/adaptdl, Apache-2.0), and NCCL's times are Vidur's (microsoft/vidur, MIT).
"""

import csv
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))
import generated
import private_models

import marey

DATA = Path(sys.argv[1] if len(sys.argv) > 1 else Path(__file__).parents[2] / "shared/data")


def read(path):
    with open(path) as file:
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
    links_ran = True
    if DATA.is_dir():
        step_times()
        links_ran = private_models.meets_target("nccl_times", DATA)
    sys.exit(not (elastic_speed() and links_ran))
