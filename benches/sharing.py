"""Co-location: speeds and assignments from a few probes, and the estimate from traces for jobs that share a core.

    python benches/sharing.py [DATA_FOLDER]

The measured pairs are Gavel's (stanford-futuredata/gavel, MIT).
"""

import contextlib
import csv
import itertools
import os
import random
import statistics
import sys
import tempfile
import time
from pathlib import Path

import networkx

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))
import forked

import marey

DATA = Path(sys.argv[1] if len(sys.argv) > 1 else Path(__file__).parents[2] / "shared/data")
PROBES, TRIALS, TARGET = 3, 8, 0.95
# Matrix products in a step, and milliseconds spent waiting for data.
CPU_JOBS = {"busy": (12, 0), "half": (6, 14), "idle": (3, 25)}


class Gavel:
    def __init__(self, gpu):
        with (DATA / f"colocation/{gpu}.csv").open() as file:
            self.true = {(row["job"], row["partner"]): float(row["speed"]) for row in csv.DictReader(file)}
        self.jobs, self.random = sorted({job for job, _ in self.true}), random.Random(0)
        self.pairs = [pair for pair in itertools.combinations(self.jobs, 2) if pair in self.true]
        # A pair that Gavel lacks ran out of memory, which a user would know beforehand.
        failed = (pair for pair in itertools.combinations(self.jobs, 2) if pair not in self.true)
        self.unfit = [{"job": job, "partner": partner, "fits": "no"} for job, partner in failed]
        self.best = self.matched(self.worth)

    def worth(self, pair):
        return self.true[pair] + self.true[pair[::-1]]

    def matched(self, weight):
        graph = networkx.Graph([(*pair, {"weight": weight(pair)}) for pair in self.pairs])
        return sum(map(self.worth, networkx.max_weight_matching(graph, maxcardinality=True)))

    def probe(self, jobs, count, among):
        partners = {job: [other for other in among if other != job and (job, other) in self.true] for job in jobs}
        return {tuple(sorted((job, other))) for job in jobs for other in self.random.sample(partners[job], count)}

    def ask(self, known):
        ordered = [way for pair in sorted(known) for way in (pair, pair[::-1])]
        rows = [{"job": job, "partner": partner, "speed": self.true[job, partner]} for job, partner in ordered]
        return marey.colocate(rows + self.unfit, gpus_per_node=(len(self.jobs) + 1) // 2).to_dict()

    def share_of_best(self, found):
        return sum(self.true[it["job"], other] for it in found["assignment"] for other in it["partners"]) / self.best

    def new_families(self):
        for family in sorted({job.split(" (")[0] for job in self.jobs}):
            new = [job for job in self.jobs if job.split(" (")[0] == family]
            old = [job for job in self.jobs if job not in new]
            yield self.ask({pair for pair in self.pairs if not set(pair) & set(new)} | self.probe(new, PROBES, old))

    def at_random(self):
        return (self.ask(self.probe(self.jobs, PROBES, self.jobs)) for _ in range(TRIALS))

    def as_advised(self):
        """One probe a job at random, and then each pair that marey names, up to the same number in all."""
        for _ in range(TRIALS):
            found = self.ask(known := self.probe(self.jobs, 1, self.jobs))
            while len(known) < PROBES * len(self.jobs):
                known.add(tuple(sorted(found["next_pair"])))
                found = self.ask(known)
            yield found

    def report(self, name, results):
        results = list(results)
        guessed = [
            it for found in results for it in found["pairs"] if it["source"] == "learned" and it["job"] != it["partner"]
        ]
        guessed = [(it, self.true[key]) for it in guessed if (key := (it["job"], it["partner"])) in self.true]
        miss = statistics.mean(abs(it["speed"] - true) for it, true in guessed)
        held = statistics.mean(it["low"] <= true <= it["high"] for it, true in guessed)
        share = statistics.mean(map(self.share_of_best, results))
        print(f"  {name:36} error {miss:.3f}, interval held {held:.0%}, {share:.1%} of the best total", flush=True)
        return share


def public_pairs():
    reached = []
    for gpu in "k80", "v100":
        data = Gavel(gpu)
        chance = statistics.mean(data.matched(lambda _, data=data: data.random.random()) for _ in range(100))
        print(f"{gpu}: random pairing gives {chance / data.best:.1%} of the best total")
        data.report("a new family, 3 probes a job", data.new_families())
        data.report("all jobs new, 3 at random", data.at_random())
        reached.append(data.report("all jobs new, 3 a job as advised", data.as_advised()))
    return min(reached) >= TARGET


def train(name, folder, start, seconds):
    import torch

    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    (products, waiting_ms), matrix = CPU_JOBS[name], torch.randn(400, 400)
    draw = random.Random()
    time.sleep(max(0, start - time.time()))
    with marey.record(folder, detail="light"):
        while time.time() < start + seconds:
            with marey.span("load", "data_loading"):
                time.sleep(waiting_ms / 1000 * draw.uniform(0.7, 1.3))
            for _ in range(products):
                matrix @ matrix
            marey.step()


def run_together(names, folders):
    start = time.time() + 1
    with contextlib.ExitStack() as stack:
        for job in [stack.enter_context(forked.Job(train, *it, start, 2)) for it in zip(names, folders, strict=True)]:
            job.outcomes()


def shared_core():
    forked.run(time.time)  # the first job waits for torch to be imported
    misses, held = [], []
    with tempfile.TemporaryDirectory() as folder:
        for index, names in enumerate(2 * list(itertools.combinations_with_replacement(CPU_JOBS, 2))):
            alone, beside = ([f"{folder}/{index}-{kind}{side}" for side in "ab"] for kind in ("alone", "beside"))
            run_together(names[:1], alone[:1])
            run_together(names, beside)
            run_together(names[1:], alone[1:])
            solo, shared = dict(zip("ab", alone, strict=True)), dict(zip([("a", "b"), ("b", "a")], beside, strict=True))
            estimates, truths = (marey.colocate(solo, shared=it).to_dict()["pairs"][1:3] for it in (None, shared))
            for order, estimate, true in zip((names, names[::-1]), estimates, truths, strict=True):
                print(
                    f"{' beside '.join(order)}: estimated {estimate['speed']:.2f}, ran at {true['speed']:.2f}",
                    flush=True,
                )
                misses.append(abs(estimate["speed"] - true["speed"]))
                held.append(estimate["low"] <= true["speed"] <= estimate["high"])
    print(f"on one core: mean error {statistics.mean(misses):.3f}, interval held {sum(held)} of {len(held)}\n")


if __name__ == "__main__":
    shared_core()
    sys.exit(DATA.is_dir() and not public_pairs())
