"""Runs a test's job in fresh processes, forked from one that has already spent the seconds to import torch."""

import dataclasses
import json
import multiprocessing
import os
import pickle
import tempfile
import time
from pathlib import Path

import marey

_context = multiprocessing.get_context("forkserver")
_COMPILER = ["torch._dynamo.testing", "torch._inductor.compile_fx", "torch._inductor.cudagraph_trees"]
_context.set_forkserver_preload(["torch", *_COMPILER, "torch.distributed.fsdp", "pyarrow", "pytest", "marey"])


@dataclasses.dataclass
class Outcome:
    code: int
    value: object
    stderr: str

    @property
    def said(self):
        """What marey told the user."""
        return [line for line in self.stderr.splitlines() if line.startswith("marey:")]


class Job:
    """`function(*args)` in one process, or on each of `ranks` processes that have joined a Gloo group."""

    def __init__(self, function, *args, ranks=None, env=None):
        self._scratch = tempfile.TemporaryDirectory()
        self.processes = [
            _context.Process(target=_main, args=(function, args, rank, ranks, env or {}, Path(self._scratch.name)))
            for rank in range(ranks or 1)
        ]

    def __enter__(self):
        for process in self.processes:
            process.start()
        return self

    def __exit__(self, *_):
        for process in self.processes:
            process.kill()
            process.join()
        self._scratch.cleanup()

    def outcomes(self, seconds=120):
        deadline = time.monotonic() + seconds
        for process in self.processes:
            process.join(max(0, deadline - time.monotonic()))
        return [self._outcome(rank) for rank in range(len(self.processes))]

    def _outcome(self, rank):
        value, stderr = (Path(self._scratch.name, f"{rank}.{ending}") for ending in ("value", "stderr"))
        returned = pickle.loads(value.read_bytes()) if value.exists() else None
        return Outcome(self.processes[rank].exitcode, returned, stderr.read_text())


def run(function, *args, ranks=None, env=None, code=0):
    """One outcome, or with `ranks` a list of them."""
    with Job(function, *args, ranks=ranks, env=env) as job:
        outcomes = job.outcomes()
    assert [outcome.code for outcome in outcomes] == [code] * len(outcomes), "\n".join(o.stderr for o in outcomes)
    return outcomes if ranks else outcomes[0]


def _main(function, args, rank, ranks, env, scratch):
    import torch
    import torch.distributed as dist

    os.dup2(os.open(scratch / f"{rank}.stderr", os.O_WRONLY | os.O_CREAT), 2)
    os.environ.update(env, GLOO_SOCKET_IFNAME="lo")
    torch.set_num_threads(1)
    torch.manual_seed(0)
    if ranks:
        dist.init_process_group("gloo", store=_store(scratch, rank, ranks), rank=rank, world_size=ranks)
    (scratch / f"{rank}.value").write_bytes(pickle.dumps(function(*args)))
    # Rank 0 holds the store, and nobody may hang up on a peer that is still receiving.
    wait_until(lambda: len(list(scratch.glob("*.value"))) == (ranks or 1))


def _store(scratch, rank, ranks):
    import socket

    import torch.distributed as dist

    port = scratch / "port"
    if rank != 0:
        wait_until(port.is_symlink)
        return dist.TCPStore("127.0.0.1", int(os.readlink(port)), ranks)
    listener = socket.create_server(("127.0.0.1", 0))
    number = listener.getsockname()[1]
    port.symlink_to(str(number))
    return dist.TCPStore("127.0.0.1", number, ranks, is_master=True, master_listen_fd=listener.detach())


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
    return found


def rows(folder, table, **wanted):
    """In the order of their launch or start."""
    found = getattr(marey.open(folder), table).to_pylist()
    found = [row for row in found if all(row[column] == value for column, value in wanted.items())]
    return sorted(found, key=lambda row: row.get("launch_ns") or row["start_ns"])


def column(name, found):
    return [row[name] for row in found]


def processes(folder):
    described = [json.loads(file.read_text()) for file in Path(folder).glob("processes/*.json")]
    return sorted(described, key=lambda process: process["rank"])


class Training:
    """The smallest job that has a forward pass, a backward pass and an optimizer."""

    def __init__(self, wrap=lambda model: model):
        import torch
        from torch import nn

        self.model = wrap(nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 4)))
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.1)
        self.inputs = torch.randn(2, 4)

    def backward(self):
        loss = self.model(self.inputs).square().mean()
        loss.backward()
        return loss.item()

    def steps(self, count):
        losses = []
        for _ in range(count):
            self.optimizer.zero_grad()
            losses.append(self.backward())
            self.optimizer.step()
        return losses
