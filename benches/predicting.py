"""Predicts real two-rank Gloo jobs in other configurations, and then runs them that way, unrecorded.

    python benches/predicting.py [ROUNDS]

Each rank has a core and a network namespace of its own. A pair of virtual links joins them, each limited to the rate in
question. That takes root and iproute2.
"""

import contextlib
import ctypes
import itertools
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))
import forked

import marey

RECORDED_MBIT, TURNS, STEPS, TARGET = 1000, 5, 3, 0.10
# The two that are recorded, then those that are predicted.
BATCHES = {"cnn": ((16, 32), (8, 24, 64)), "transformer": ((4, 8), (2, 6, 16))}
CLONE_NEWNET = 0x40000000


def build(name):
    import torch
    from torch import nn

    if name == "transformer":
        layer = nn.TransformerEncoderLayer(192, 4, 768, dropout=0.0, batch_first=True)
        return nn.TransformerEncoder(layer, 3), lambda size: torch.randn(size, 96, 192)
    widths = [(3, 32), (32, 64), (64, 128), (128, 256)]
    stages = [nn.Sequential(nn.Conv2d(a, b, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)) for a, b in widths]
    model = nn.Sequential(*stages, nn.Flatten(), nn.Linear(1024, 768), nn.ReLU(), nn.Linear(768, 10))
    return model, lambda size: torch.randn(size, 3, 32, 32)


def inside(namespace, command):
    subprocess.run(["nsenter", f"--net=/proc/{namespace}/ns/net", *command.split()], check=True)


@contextlib.contextmanager
def linked_namespaces():
    holders = [subprocess.Popen(["unshare", "--net", "cat"], stdin=subprocess.PIPE) for _ in range(2)]
    ids = [holder.pid for holder in holders]
    try:
        forked.wait_until(lambda: len({os.readlink(f"/proc/{pid}/ns/net") for pid in (*ids, "self")}) == 3)
        inside(ids[0], f"ip link add name v0 type veth peer name v1 netns {ids[1]}")
        for rank, pid in enumerate(ids):
            inside(pid, f"ip address add 10.0.0.{rank + 1}/24 dev v{rank}")
            inside(pid, f"ip link set v{rank} up")
            inside(pid, "ip link set lo up")
        yield ids
    finally:
        for holder in holders:
            holder.communicate()


class Rank:
    def __init__(self, rank, namespaces, folder):
        import torch.distributed as dist

        self.rank, self.namespace, self.folder, self.jobs = rank, namespaces[rank], folder, []
        self.numbers = itertools.count()
        with open(f"/proc/{self.namespace}/ns/net") as handle:
            assert ctypes.CDLL(None).setns(handle.fileno(), CLONE_NEWNET) == 0
        os.sched_setaffinity(0, {sorted(os.sched_getaffinity(0))[rank]})
        os.environ["GLOO_SOCKET_IFNAME"] = f"v{rank}"
        dist.init_process_group("gloo", f"file://{folder}/rendezvous", rank=rank, world_size=2)

    def add(self, step, mbit=RECORDED_MBIT, recorded_batch=None, alone=False):
        """The trace's folder, or with no `recorded_batch` the list that its steps' times will go to.

        A job that each rank runs `alone` is recorded only on rank 0, and with its graph.
        """
        result = self.folder / f"trace{next(self.numbers)}" if recorded_batch else []
        options = {"batch_size": recorded_batch, "graph": alone} if recorded_batch else None
        if alone and self.rank > 0:
            result, options = [], None
        self.jobs.append((step, mbit, options, result))
        return result

    def run(self):
        """The jobs take turns, so that a machine whose speed drifts is the same for all."""
        import torch.distributed as dist

        for step, mbit, options, result in self.jobs * TURNS:
            inside(self.namespace, f"tc qdisc replace dev v{self.rank} root tbf rate {mbit}mbit burst 64kb latency 1s")
            step()
            marks = []
            with marey.record(result, **options) if options else contextlib.nullcontext():
                for _ in range(STEPS + 1):
                    step()
                    marks.append(time.perf_counter_ns())
            dist.barrier()
            if not options:
                result += [after - before for before, after in itertools.pairwise(marks)]
        self.jobs.clear()

    def ddp(self, name, size, mbit=RECORDED_MBIT, bucket_mib=1, recorded=False, repeats=1):
        import torch

        layers, inputs = build(name)
        model, batch = torch.nn.parallel.DistributedDataParallel(layers, bucket_cap_mb=bucket_mib), inputs(size)
        optimizer = torch.optim.SGD(model.parameters(), lr=1e-3, momentum=0.9)

        def step():
            for _ in range(3 * (repeats - 1)):
                layers(batch)
            optimizer.zero_grad()
            model(batch).square().mean().backward()
            optimizer.step()

        return self.add(step, mbit, size if recorded else None)

    def pipeline(self, microbatches, recorded=False):
        import torch
        from torch.distributed.pipelining import PipelineStage, Schedule1F1B

        (layers, inputs), size = build("transformer"), 16
        stage, batch = PipelineStage(layers, self.rank, 2, torch.device("cpu")), inputs(size)
        schedule = Schedule1F1B(stage, microbatches, loss_fn=torch.nn.functional.mse_loss)
        optimizer = torch.optim.SGD(layers.parameters(), lr=1e-3)

        def step():
            optimizer.zero_grad()
            schedule.step(batch) if self.rank == 0 else schedule.step(target=batch)
            optimizer.step()

        return self.add(step, recorded_batch=size if recorded else None)


def run_round(rank, namespaces, folder):
    """Each case is its kind, its name, its traces, what to ask of them, and the step that was measured."""
    own, cases = Rank(rank, namespaces, folder), []
    for name, (recorded, sizes) in BATCHES.items():
        traces = [own.ddp(name, size, recorded=True) for size in reversed(recorded)]
        for size in sizes:
            cases.append(("batch size", name, traces, {"batch_size": size}, own.ddp(name, size)))
        for size, mbit in (recorded[1], 100), (recorded[1], 300), (sizes[2], 200):
            asked = {"batch_size": size, "bandwidth": f"{mbit}Mbit"}
            cases.append(("link", name, traces, asked, own.ddp(name, size, mbit)))
        asked = {"bucket_size": "25MiB", "bandwidth": "300Mbit"}
        cases.append(("bucket size", name, traces, asked, own.ddp(name, recorded[1], 300, 25)))

        # Rank 1 stands for a device that is half as fast.
        traces, batch = [own.ddp(name, size, recorded=True, repeats=1 + rank) for size in recorded], 3 * recorded[1]
        own.run()
        plan = marey.elastic(traces, global_batch=batch)
        measured = own.ddp(name, plan.batch_sizes[rank], repeats=1 + rank)
        cases.append(("elastic split", name, traces, {"global_batch": batch}, measured))
        own.run()
    traces = [own.pipeline(4, recorded=True)]
    cases += [("microbatches", "1F1B", traces, {"microbatches": count}, own.pipeline(count)) for count in (2, 8)]
    own.run()
    return [(*case[:-1], statistics.median(case[-1])) for case in cases]


@contextlib.contextmanager
def on_two_ranks(function):
    """Gives what the function returned on rank 0, while its traces are still there."""
    with tempfile.TemporaryDirectory() as folder, linked_namespaces() as namespaces:
        with contextlib.ExitStack() as stack:
            jobs = [stack.enter_context(forked.Job(function, rank, namespaces, Path(folder))) for rank in (0, 1)]
            outcome, _ = (job.outcomes(seconds=900)[0] for job in jobs)
        if outcome.value is None:
            sys.exit(outcome.stderr)
        yield outcome.value


def main():
    misses, held = defaultdict(list), defaultdict(list)
    for _ in range(int(sys.argv[1]) if len(sys.argv) > 1 else 3):
        with on_two_ranks(run_round) as cases:
            for kind, name, traces, asked, measured in cases:
                found = (marey.elastic if kind == "elastic split" else marey.predict)(traces, **asked).to_dict()
                misses[kind].append(abs(found["predicted_step_ns"] / measured - 1))
                if "low_step_ns" in found:
                    held[kind].append(found["low_step_ns"] <= measured <= found["high_step_ns"])
                print(
                    f"{name} {asked}: {found['predicted_step_ns'] / 1e6:.0f} ms, ran in {measured / 1e6:.0f}",
                    flush=True,
                )
    print("\nchange          cases  mean error  worst  interval held")
    for kind, errors in misses.items():
        coverage = f"{sum(held[kind])} of {len(held[kind])}" if held[kind] else "-"
        print(f"{kind:15} {len(errors):5} {statistics.mean(errors):11.1%} {max(errors):6.0%}  {coverage}")
    error = statistics.mean(misses["batch size"] + misses["link"])
    print(f"batch sizes and links together: {error:.1%}; the target is {TARGET:.0%}")
    sys.exit(error > TARGET)


if __name__ == "__main__":
    if os.geteuid() != 0:
        sys.exit("this benchmark makes network namespaces, which takes root")
    main()
