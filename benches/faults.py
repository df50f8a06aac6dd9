"""How often marey names a planted fault in a real Gloo job, and how often it blames a healthy one.

    python benches/faults.py [FOLDER_TO_KEEP_TRACES]

The slow link is a rate limit on the loopback of a network namespace that this script makes for itself. That takes root
and iproute2; without them, those runs are left out.
"""

import dataclasses
import itertools
import os
import random
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))
import forked

import marey

SEED = int(os.environ.get("FAULTS_SEED", 20_270_102))
SET_UPS = list(itertools.product(["ddp", "fsdp2", "tensor", "1f1b"], ["full", "light"]))
CAUSES = ["data_loading", "gc", "host_stall", "more_work", "cpu_contention", "slow_link"]
IS_ISOLATED = "MAREY_BENCH_HAS_OWN_NETWORK"


@dataclasses.dataclass(frozen=True)
class Plan:
    ranks: int
    strategy: str
    detail: str
    cause: str | None
    culprit: int
    size: float

    @property
    def right_cause(self):
        return "stage_imbalance" if (self.cause, self.strategy) == ("more_work", "1f1b") else self.cause

    def names_right_ranks(self, named):
        """Ranks take the cores in turn, and a busy neighbour slows all the ranks of its core."""
        cores = len(os.sched_getaffinity(0))
        on_its_core = [rank for rank in range(self.ranks) if rank % cores == self.culprit % cores]
        return named == [self.culprit] or (self.cause == "cpu_contention" and named == on_its_core)


def plans():
    draw = random.Random(SEED)
    two = [(2, *set_up, cause) for cause in [*CAUSES, None, None, None] for set_up in SET_UPS]
    four = [(4, *set_up, cause) for set_up in SET_UPS for cause in (*draw.sample(CAUSES, 2), None)]
    return [Plan(*fields, draw.randrange(fields[0]), draw.uniform(0.2, 1)) for fields in two + four]


def run_job(plan, folder):
    import faulty_jobs

    return faulty_jobs.run(plan, folder)


def diagnose(plan, folder):
    added = forked.run(run_job, plan, folder, ranks=plan.ranks)[0].value
    result = marey.open(folder).stragglers().to_dict()
    first = result["findings"][0] if result["verdict"] == "stragglers" else {"ranks": None, "cause": None}
    planted = f"{plan.cause} on rank {plan.culprit}, {added:+.0%}" if plan.cause else "healthy"
    found = f"{first['cause']} on {first['ranks']}" if first["cause"] else result["verdict"]
    print(f"{folder.name}: {plan.ranks} ranks, {plan.strategy}, {plan.detail}: {planted} -> {found}", flush=True)
    return {"plan": plan, "added": added, "verdict": result["verdict"], **first}


def report(outcomes):
    def tally(chosen, is_right):
        return f"{sum(map(is_right, chosen))} of {len(chosen)}" if chosen else "-"

    for ranks, detail in itertools.product([2, 4], ["full", "light"]):
        runs = [run for run in outcomes if (run["plan"].ranks, run["plan"].detail) == (ranks, detail)]
        faulty, healthy = ([run for run in runs if bool(run["plan"].cause) == is_faulty] for is_faulty in (True, False))
        print(f"\n{ranks} ranks, {detail:7} right rank first   right cause")
        for cause in *CAUSES, "all":
            chosen = [run for run in faulty if cause in (run["plan"].cause, "all")]
            with_culprit = [run for run in chosen if run["plan"].cause != "slow_link"]
            rank = tally(with_culprit, lambda run: run["plan"].names_right_ranks(run["ranks"]))
            print(f"{cause:16} {rank:18} {tally(chosen, lambda run: run['cause'] == run['plan'].right_cause)}")
        for verdict in "stragglers", "inconclusive":
            print(f"healthy runs called {verdict}: {tally(healthy, lambda run, v=verdict: run['verdict'] == v)}")
        added = sorted(run["added"] for run in faulty)
        print(f"the faults added {added[0]:.0%} to {added[-1]:.0%} to a step")


def isolate():
    """Starts this script again with a loopback of its own, if it can."""
    can = shutil.which("tc") and shutil.which("unshare") and not subprocess.run(["unshare", "--net", "true"]).returncode
    if can and IS_ISOLATED not in os.environ:
        os.execvpe("unshare", ["unshare", "--net", sys.executable, *sys.argv], os.environ | {IS_ISOLATED: "1"})
    if IS_ISOLATED in os.environ:
        subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    return IS_ISOLATED in os.environ


def main():
    has_own_network = isolate()
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(sys.argv[1] if len(sys.argv) > 1 else scratch)
        chosen = [(number, plan) for number, plan in enumerate(plans()) if has_own_network or plan.cause != "slow_link"]
        report([diagnose(plan, root / f"run-{number:02}") for number, plan in chosen])


if __name__ == "__main__":
    main()
