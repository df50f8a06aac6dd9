"""Placement: the search and the learned placer on public graphs, how it grows, and a real pipeline that is then run.

    python benches/placing.py [DATA_FOLDER]

The graphs and their best contiguous splits are from msr-fiddle/dnn-partitioning (MIT).
"""

import json
import os
import random
import statistics
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))
sys.path.insert(0, str(Path(__file__).parent.parent / "examples"))
import forked

import marey
from marey import _native

DATA = Path(sys.argv[1] if len(sys.argv) > 1 else Path(__file__).parents[2] / "shared/data")
# The time that each slower method gets: about what the search takes on the largest graph, and the default.
BUDGETS, ROUNDS = (1, 10), 10


def random_splits(placer, seconds):
    """The best of as many random cuts of a topological order as there is time for."""
    graph, draw, best = json.loads(placer.features()), random.Random(0), []
    count, devices, deadline = len(graph["groups"]), graph["devices"], time.monotonic() + seconds
    while time.monotonic() < deadline:
        samples = []
        for _ in range(64):
            edges = [0, *sorted(draw.choices(range(count), k=devices - 1)), count]
            samples.append([device for device in range(devices) for _ in range(edges[device], edges[device + 1])])
        best = [
            min(
                [*best, *((not fits, cost, it) for (cost, fits), it in zip(placer.rate(samples), samples, strict=True))]
            )
        ]
    return best[0][2]


def public_graphs():
    from marey._plan.learned import learn

    methods = {
        "random": random_splits,
        "learned": lambda placer, seconds: learn(placer, 0, seconds),
        "untrained": lambda placer, seconds: learn(placer, 0, seconds, pretrains=False),
    }
    titles = ["search", "even", *(f"{name} {seconds}s" for seconds in BUDGETS for name in methods)]
    print(f"{'step over the best contiguous':30} nodes seconds", *titles, sep="  ")
    rows, slowest = [], 0
    for name, best in json.loads((DATA / "answers.json").read_text())["placement"].items():
        path, began = DATA / f"placement/{name}.json.gz", time.perf_counter()
        found = marey.place(path).to_dict()
        seconds, placer = time.perf_counter() - began, _native.Placer.from_file(str(path), "{}")
        steps = [found["predicted_step_ns"], found["even_step_ns"]]
        for budget in BUDGETS:
            steps += [
                json.loads(placer.finish(it(placer, budget), "learned")[0])["predicted_step_ns"]
                for it in methods.values()
            ]
        rows.append([step / 1e6 / best for step in steps])
        slowest = max(slowest, seconds)
        cells = (f"{ratio:{len(title)}.3f}" for ratio, title in zip(rows[-1], titles, strict=True))
        print(f"{name:30} {len(found['placement']):5} {seconds:7.2f}", *cells, sep="  ", flush=True)
    means = [statistics.geometric_mean(column) for column in zip(*rows, strict=True)]
    print(
        f"{'geometric mean':44}",
        *(f"{mean:{len(title)}.3f}" for mean, title in zip(means, titles, strict=True)),
        sep="  ",
    )
    return slowest < 1 and max(row[0] for row in rows) <= 1.005


def generated_graph(shape, count):
    draw = random.Random(0)
    pairs = {
        "chain": [(node - 1, node) for node in range(1, count)],
        "wide": [pair for node in range(1, count - 1) for pair in ((0, node), (node, count - 1))],
        "branching": [(max(0, node - draw.randrange(1, 30)), node) for node in range(1, count) for _ in range(2)],
    }
    nodes = [{"id": node, "fpgaLatency": draw.expovariate(1), "cpuLatency": 50, "size": 10} for node in range(count)]
    edges = [{"sourceId": source, "destId": target, "cost": 0.1} for source, target in pairs[shape]]
    return {"maxFPGAs": 6, "maxCPUs": 1, "nodes": nodes, "edges": edges}


def growth():
    """Ten times the nodes may take ten times the CPU time."""
    ratios = []
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "graph.json"
        for shape in "chain", "wide", "branching":
            seconds = []
            for count in 2_000, 20_000:
                path.write_text(json.dumps(generated_graph(shape, count)))
                began = time.process_time()
                marey.place(path)
                seconds.append(time.process_time() - began)
            print(f"{shape:10} 2,000 nodes: {seconds[0]:.2f} s of CPU time; 20,000: {seconds[1]:.2f} s")
            ratios.append(seconds[1] / seconds[0])
    return max(ratios) <= 10


def run_pipelines(folder):
    """In each round, the predicted and the measured step of the plan, and of the even split."""
    import place
    import torch.distributed as dist
    from torch.distributed.pipelining import SplitPoint

    os.sched_setaffinity(0, {sorted(os.sched_getaffinity(0))[dist.get_rank()]})

    def timed(step):
        dist.barrier()
        began = time.perf_counter_ns()
        step()
        dist.barrier()
        return time.perf_counter_ns() - began

    rounds = []
    for index in range(ROUNDS):
        placement = place.record_and_place(f"{folder}/{index}")
        found = placement.to_dict()
        second = next(layer["id"] for layer in found["layers"] if layer["even_device"] == "cpu1")
        steps = [place.pipelined(spec) for spec in (placement.split_spec, {second: SplitPoint.BEGINNING})]
        times = [[timed(step) for step in steps] for _ in range(4)][1:]
        measured = [statistics.median(column) for column in zip(*times, strict=True)]
        rounds.append([*zip((found["predicted_step_ns"], found["even_step_ns"]), measured, strict=True)])
    return rounds


def real_pipeline():
    with tempfile.TemporaryDirectory() as folder, forked.Job(run_pipelines, folder, ranks=2) as job:
        outcome = job.outcomes(seconds=600)[0]
    if outcome.value is None:
        sys.exit(outcome.stderr)
    for plan, even in outcome.value:
        print(
            "plan: {:.0f} ms, ran in {:.0f}; even: {:.0f} ms, ran in {:.0f}".format(
                *(it / 1e6 for it in (*plan, *even))
            )
        )
    miss = statistics.mean(abs(plan[0] / plan[1] - 1) for plan, _ in outcome.value)
    speedup = statistics.median(even[1] / plan[1] for plan, even in outcome.value)
    print(f"the plan ran {speedup:.2f} times as fast as the even split, and was predicted within {miss:.1%}\n")
    return speedup > 1 and miss <= 0.15


if __name__ == "__main__":
    sys.exit(not all([growth(), real_pipeline(), not DATA.is_dir() or public_graphs()]))
