"""Placement: the search and the learned placer on public graphs, how it grows, and a real pipeline that is then run.

    python benches/placing.py [DATA_FOLDER]

The graphs and their best contiguous splits are from msr-fiddle/dnn-partitioning (MIT).
"""

import itertools
import json
import math
import multiprocessing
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
BUDGET_SECONDS, SEEDS, ROUNDS = 10, 5, 10


def learning_curve(path, seed, start, is_pretrained):
    """The times at which the learned placer found a better placement that fits, each with its step in milliseconds."""
    import pretrain_placer
    import torch

    from marey._plan import learned

    torch.set_num_threads(1)
    placer, curve = _native.Placer.from_file(str(path), "{}"), []
    with learned.seeded(seed):
        policy = learned.pretrained_policy() if is_pretrained else learned.new_policy()
        # The first optimizer of a process takes a second to import its parts.
        torch.optim.Adam(policy.parameters())
        began = time.monotonic()
        first = placer.search(seed) if start == "search" else pretrain_placer.even_split(placer)
        for best in learned.improve(placer, first, policy):
            if (seconds := time.monotonic() - began) > BUDGET_SECONDS:
                return curve
            if not best.overflows_memory and (not curve or math.exp(best.cost) / 1e6 < curve[-1][1]):
                curve.append((seconds, math.exp(best.cost) / 1e6))


def public_graphs():
    answers = json.loads((DATA / "answers.json").read_text())["placement"]
    paths = {name: DATA / f"placement/{name}.json.gz" for name in answers}
    searched, slowest = [], 0
    for name, path in paths.items():
        began = time.perf_counter()
        found = marey.place(path).to_dict()
        slowest = max(slowest, time.perf_counter() - began)
        searched.append([found[key] / 1e6 / answers[name] for key in ("predicted_step_ns", "even_step_ns")])
    print("The step over that of the best contiguous split: geometric mean, and worst")
    for title, ratios in zip(("the search", "even"), zip(*searched, strict=True), strict=True):
        print(f"{title:36} {statistics.geometric_mean(ratios):.3f} {max(ratios):.3f}")
    print(f"the search took at most {slowest:.2f} s")

    curves = {}
    with multiprocessing.get_context("spawn").Pool(2) as pool:
        for start, is_pretrained in ("even", True), ("even", False), ("search", True):
            # The search's own result hardly depends on its seed.
            runs = list(itertools.product(answers, range(SEEDS if start == "even" else 1)))
            found = pool.starmap(learning_curve, [(paths[name], seed, start, is_pretrained) for name, seed in runs])
            curves[start, is_pretrained] = [
                [(seconds, step / answers[name]) for seconds, step in curve]
                for (name, _), curve in zip(runs, found, strict=True)
            ]
            title = f"learned from {start}" + ("" if is_pretrained else ", not pre-trained")
            for seconds in 1, BUDGET_SECONDS:
                ratios = reached(curves[start, is_pretrained], seconds)
                print(
                    f"{title:36} {statistics.geometric_mean(ratios):.3f} {max(ratios):.3f} after {seconds} s",
                    flush=True,
                )

    def quality(key, seconds):
        return statistics.geometric_mean(reached(curves[key], seconds))

    untrained = quality(("even", False), BUDGET_SECONDS)
    times = (tenths / 10 for tenths in range(1, 10 * BUDGET_SECONDS + 1))
    needed = next((seconds for seconds in times if quality(("even", True), seconds) <= untrained), math.inf)
    print(f"with pre-training, {needed} s give what {BUDGET_SECONDS} s give without it")
    is_search_good = slowest < 1 and max(row[0] for row in searched) <= 1.005
    return is_search_good and quality(("search", True), BUDGET_SECONDS) <= 1 and needed <= 0.8 * BUDGET_SECONDS


def reached(curves, seconds):
    return [min((ratio for at, ratio in curve if at <= seconds), default=math.inf) for curve in curves]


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
