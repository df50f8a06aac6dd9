"""Writes the trace of a made-up data-parallel GPU job, from the format's specification alone."""

import json
from collections import defaultdict

import numpy
import pyarrow
import pyarrow.parquet

EPOCH_NS, KERNEL_NS, TRANSFER_NS, CALL_NS = 1_700_000_000 * 10**9, 400_000, 600_000, 10_000
LOADING_NS = 9_000_000
PARTS = "attention", "mlp"
RANKS_PER_HOST, LAYERS_PER_BUCKET = 8, 2


def write_job(
    folder,
    ranks,
    steps,
    *,
    layers=4,
    slow=None,
    worst_step=None,
    loader=None,
    preparing_ns=0,
    has_peak_memory=True,
    name="Model",
    host="node",
):
    """The GPU of rank `slow` takes 1.5 times as long, and twice as long in `worst_step`.

    Rank `loader` waits for its data. Every rank runs Python for `preparing_ns` before the model, and in its first step
    for a hundred times as long.
    """
    job = _Job(ranks)
    for step in range(steps):
        job.step, began, pace = step, job.host, numpy.ones(ranks)
        if slow is not None:
            pace[slow] = 2 if step == worst_step else 1.5
        if loader is not None:
            job.host = job.host + numpy.where(numpy.arange(ranks) == loader, LOADING_NS, CALL_NS)
            job.span("data_loading", "next batch", began)
        if preparing_ns:
            job.prepare(preparing_ns * (100 if step == 0 else 1))
        modules = [f"{name}.layers.{layer}.{part}" for layer in range(layers) for part in PARTS]
        for module in modules:
            job.multiply(module, pace, f"{name} gemm")
        for count, module in enumerate(reversed(modules), 1):
            entered = job.host
            job.host = job.host + 1000
            job.multiply(module, pace, f"{name} gemm")
            if count % (LAYERS_PER_BUCKET * len(PARTS)) == 0:
                job.all_reduce()
            job.host = job.host + 1000
            job.span("operator", "autograd::engine::evaluate_function: MmBackward0", entered, module=module)
        job.computing = numpy.maximum(job.computing, job.communicating)
        job.multiply(None, pace, "update", operator="aten::_foreach_add_")
        job.call("cudaDeviceSynchronize", until=job.computing)
        peak = {"memory_peak_bytes": 2**31} if has_peak_memory else {}
        job.add("steps", began, job.host, detail="full", thread=1, memory_allocated_bytes=2**30, **peak)
    job.save(folder, host)


class _Job:
    """Each time is an array, with an entry for each rank."""

    def __init__(self, ranks):
        self.ranks, self.random = ranks, numpy.random.default_rng(0)
        self.host = self.computing = self.communicating = numpy.full(ranks, EPOCH_NS)
        self.step = self.correlation = self.sequence = 0
        self.rows = defaultdict(list)

    def add(self, table, start, end, **columns):
        self.rows[table].append((start, end - start, {"step": self.step, **columns}))

    def span(self, kind, name, start, **columns):
        self.add("spans", start, self.host, kind=kind, name=name, thread=1, **columns)

    def call(self, name, until=0):
        start, self.correlation = self.host + 1000, self.correlation + 1
        self.host = numpy.maximum(start, until) + CALL_NS
        self.span("api", name, start, correlation=self.correlation)

    def prepare(self, length):
        entered = self.host
        for function, share in ("normalize", 0.75), ("resize", 0.25):
            called, self.host = self.host, self.host + int(length * share)
            self.span("python", f"images.py({len(function)}): {function}", called)
        self.span("python", "train.py(1): prepare", entered)

    def multiply(self, module, pace, kernel, operator="aten::mm"):
        entered = self.host
        self.call("cudaLaunchKernel")
        start = numpy.maximum(self.host, self.computing) + 2000
        self.computing = start + (KERNEL_NS * pace * self.random.normal(1, 0.01, self.ranks)).astype(int)
        self.host = self.host + CALL_NS
        self.span(
            "operator", operator, entered, module=module, shapes="[[4096,2048],[2048,4096]]", input_elements=2**24
        )
        self.kernel(kernel, 7, start, self.computing, operator=operator, module=module)

    def kernel(self, name, stream, start, end, **columns):
        where = {"device": 0, "stream": stream, "correlation": self.correlation}
        self.add("kernels", start, end, name=name, kind="kernel", **where, **columns)
        return where

    def all_reduce(self):
        self.call("cudaLaunchKernel")
        start = numpy.maximum.reduce([self.host, self.computing, self.communicating]) + 2000
        self.communicating, self.sequence = numpy.full(self.ranks, start.max() + TRANSFER_NS), self.sequence + 1
        where = self.kernel("ncclDevKernel_AllReduce", 20, start, self.communicating)
        what = {"op": "all_reduce", "group_name": "0", "sequence": self.sequence, "bytes": 2**26}
        self.add("collectives", start, self.communicating, **what, **where)

    def save(self, folder, host):
        (folder / "processes").mkdir(parents=True)
        for rank in range(self.ranks):
            process = {"format_version": 1, "rank": rank, "world_size": self.ranks, "closed": True, "clock": "one"}
            process["host"] = f"{host}{rank // RANKS_PER_HOST}"
            (folder / f"processes/rank{rank}.json").write_text(json.dumps(process))
        for table, rows in self.rows.items():
            (folder / table).mkdir()
            starts, durations = (numpy.array([row[at] for row in rows]) for at in (0, 1))
            names = dict.fromkeys(name for row in rows for name in row[2])
            shared = {name: pyarrow.array([row[2].get(name) for row in rows]) for name in names}
            for rank in range(self.ranks):
                own = pyarrow.table({"start_ns": starts[:, rank], "duration_ns": durations[:, rank], **shared})
                pyarrow.parquet.write_table(own, folder / f"{table}/rank{rank}-0.parquet")
