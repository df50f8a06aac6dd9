"""Writes the traces of large made-up GPU jobs, with tensor, pipeline and data parallelism and one slow GPU.

One step is worked out for all ranks at once and then repeated, each time with a little noise of its own.
"""

from __future__ import annotations

import json
from collections import defaultdict
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy
import pyarrow
import pyarrow.compute
import pyarrow.parquet

EPOCH_NS, KERNEL_NS, TRANSFER_NS, CALL_NS, LOADING_NS = 1_700_000_000 * 10**9, 400_000, 200_000, 5_000, 300_000
SLOWER, VARIANTS, STEPS_PER_PART = 1.5, 5, 4000
DELTAS = ("start_ns", "duration_ns", "correlation", "sequence")


@dataclass(frozen=True)
class Cluster:
    ranks: int
    steps: int
    tensor: int = 1
    stages: int = 1
    layers: int = 4
    kernels: int = 8
    is_light: bool = False
    slow: int | None = None
    # From this step on, the slow GPU is sound again.
    slow_until: int | None = None
    # From this step on, loading takes a fifth of a step longer on all ranks.
    slower_from: int | None = None

    def write(self, folder: Path) -> int:
        """Returns the number of rows."""
        variants = [_Step(self, seed, 0) for seed in range(VARIANTS)]
        variants += [_Step(self, seed, variants[0].length // 5) for seed in range(VARIANTS)]
        if self.slow_until:
            variants += [_Step(replace(self, slow=None), seed, 0) for seed in range(VARIANTS)]
        numbers = numpy.arange(self.steps)
        chosen = numpy.random.default_rng(0).integers(VARIANTS, size=self.steps)
        chosen += VARIANTS * (numbers >= (self.slower_from or self.steps))
        chosen += 2 * VARIANTS * (numbers >= (self.slow_until or self.steps))
        lengths = numpy.array([step.length for step in variants])[chosen]
        began, rows = EPOCH_NS + numpy.cumsum(lengths) - lengths, 0
        (folder / "processes").mkdir(parents=True)
        for rank in range(self.ranks):
            groups = {name: {"ranks": members} for name, members in variants[0].groups(rank).items()}
            process = {"format_version": 1, "rank": rank, "world_size": self.ranks, "closed": True, "clock": "one"}
            process |= {"host": f"node{rank // 8}", "groups": groups}
            (folder / f"processes/rank{rank}.json").write_text(json.dumps(process, separators=(",", ":")))
        for table in variants[0].rows:
            (folder / table).mkdir()
            for stage in range(self.stages):
                shape = _Table(table, variants, stage)
                for part, first in enumerate(range(0, self.steps, STEPS_PER_PART)):
                    own = slice(first, first + STEPS_PER_PART)
                    rows += shape.write(folder, part, numbers[own], chosen[own], began[own])
        return rows


class _Step:
    """Times count from the step's start, and have an entry for each rank of a stage."""

    def __init__(self, cluster: Cluster, seed: int, more_loading_ns: int) -> None:
        self.cluster, self.width = cluster, cluster.ranks // cluster.stages
        self.random = numpy.random.default_rng(seed)
        self.rows: dict[str, dict[int, list[Any]]] = defaultdict(lambda: defaultdict(list))
        stages, loading = range(cluster.stages), LOADING_NS + more_loading_ns
        self.host = [numpy.full(self.width, loading) for _ in stages]
        self.device = [host.copy() for host in self.host]
        self.launches = [0 for _ in stages]
        self.counts: dict[Any, int] = defaultdict(int)
        for stage in stages:
            self.add("spans", stage, self.host[stage] * 0, self.host[stage], kind="data_loading", name="load", thread=1)
        for order in stages, stages[::-1]:
            for stage, following in zip(order, [*order[1:], None], strict=True):
                for _ in range(cluster.layers):
                    self.compute(stage)
                    if cluster.tensor > 1:
                        self.all_reduce(stage, "tensor")
                if following is not None:
                    self.send(stage, following)
        for stage in stages:
            self.all_reduce(stage, "data")
        self.length = int(max(device.max() for device in self.device)) + CALL_NS
        for stage in stages:
            start, end = self.host[stage], numpy.full(self.width, self.length)
            waited = self.device[stage] + CALL_NS // 2
            self.add("spans", stage, start, waited, kind="api", name="cudaDeviceSynchronize", thread=1)
            summary = dict.fromkeys(("gc_ns", "compilation_ns", "checkpoint_ns"), 0) | {"data_loading_ns": loading}
            self.add("steps", stage, end * 0, end, detail="light" if cluster.is_light else "full", thread=1, **summary)

    def groups(self, rank: int) -> dict[str, list[int]]:
        tensor, first = self.cluster.tensor, rank - rank % self.width
        members = {
            "tensor": range(rank - rank % tensor, rank - rank % tensor + tensor),
            "data": range(first + rank % tensor, first + self.width, tensor),
            "pipeline": range(rank % self.width, self.cluster.ranks, self.width),
        }
        return {f"{kind}{ranks[0]}": list(ranks) for kind, ranks in members.items()}

    def add(self, table: str, stage: int, start: Any, end: Any, **columns: Any) -> None:
        self.rows[table][stage].append((start, end - start, columns))

    def launch(self, stage: int) -> dict[str, int]:
        start, self.host[stage] = self.host[stage], self.host[stage] + CALL_NS
        self.launches[stage] += 1
        ids = {"correlation": self.launches[stage]}
        self.add("spans", stage, start + 500, start + 4000, kind="api", name="cudaLaunchKernel", thread=1, **ids)
        return {"device": 0, "stream": 7, **ids}

    def ready(self, stage: int) -> Any:
        return numpy.maximum(self.host[stage], self.device[stage]) + 2000

    def compute(self, stage: int) -> None:
        cluster = self.cluster
        pace = numpy.where(numpy.arange(self.width) + stage * self.width == cluster.slow, SLOWER, 1)
        for _ in range(1 if cluster.is_light else cluster.kernels):
            entered, where = self.host[stage], self.launch(stage)
            length = KERNEL_NS * pace * self.random.normal(1, 0.01, self.width)
            start = self.ready(stage)
            self.device[stage] = start + (length * (cluster.kernels if cluster.is_light else 1)).astype(int)
            self.add(
                "kernels",
                stage,
                start,
                self.device[stage],
                name="gemm",
                kind="busy" if cluster.is_light else "kernel",
                **where,
            )
            if not cluster.is_light:
                operator = {"kind": "operator", "name": "aten::mm", "input_elements": 2**24, "thread": 1}
                self.add("spans", stage, entered, self.host[stage], **operator)

    def communicate(self, stage: int, start: Any, end: Any, where: dict[str, int], **what: Any) -> None:
        self.device[stage], channel = end, (stage, what["group_name"], what["op"], what.get("peer"))
        self.counts[channel] += 1
        self.add("kernels", stage, start, end, name=f"ncclDevKernel_{what['op']}", kind="kernel", **where)
        self.add("collectives", stage, start, end, bytes=2**24, sequence=self.counts[channel], **what, **where)

    def all_reduce(self, stage: int, group: str) -> None:
        where = self.launch(stage)
        start = self.ready(stage)
        by_group = start.reshape(-1, self.cluster.tensor)
        last = numpy.broadcast_to(by_group.max(axis=int(group == "tensor"), keepdims=True), by_group.shape)
        self.communicate(stage, start, last.ravel() + TRANSFER_NS, where, op="all_reduce", group_name=group)

    def send(self, source: int, target: int) -> None:
        places = self.launch(source), self.launch(target)
        starts = self.ready(source), self.ready(target)
        end = numpy.maximum(*starts) + TRANSFER_NS
        for side, (stage, op, other) in enumerate([(source, "send", target), (target, "recv", source)]):
            self.communicate(stage, starts[side], end, places[side], op=op, group_name="pipeline", peer=other - stage)


class _Table:
    """One stage's rows of one table, in every variant of the step."""

    def __init__(self, name: str, variants: list[_Step], stage: int) -> None:
        self.name, self.step, self.stage = name, variants[0], stage
        rows = [variant.rows[name][stage] for variant in variants]
        self.starts, self.durations = (numpy.array([[row[at] for row in own] for own in rows]) for at in (0, 1))
        names = dict.fromkeys(name for row in rows[0] for name in row[2])
        self.columns = {name: pyarrow.array([row[2].get(name) for own in rows for row in own]) for name in names}

    def write(self, folder: Path, part: int, numbers: Any, chosen: Any, began: Any) -> int:
        each, width = self.starts.shape[1], self.step.width
        steps, at = numbers.repeat(each), (chosen[:, None] * each + numpy.arange(each)).ravel()
        shared = {"step": pyarrow.array(steps)}
        for name, values in self.columns.items():
            shared[name] = (values.dictionary_encode() if values.type == pyarrow.string() else values).take(at)
            if name in ("correlation", "sequence"):
                shared[name] = pyarrow.compute.add(shared[name], steps * 10_000)
        for place in range(width):
            rank = self.stage * width + place
            starts = (self.starts[:, :, place][chosen] + began[:, None]).ravel()
            own = shared | {"start_ns": starts, "duration_ns": self.durations[:, :, place][chosen].ravel()}
            if "group_name" in own:
                names = {name.rstrip("0123456789"): name for name in self.step.groups(rank)}
                kinds = own["group_name"]
                own["group_name"] = pyarrow.DictionaryArray.from_arrays(
                    kinds.indices, [names[kind] for kind in kinds.dictionary.to_pylist()]
                )
            if "peer" in own:
                own["peer"] = pyarrow.compute.add(pyarrow.compute.multiply(own["peer"], width), rank)
            encodings = {name: "DELTA_BINARY_PACKED" for name in DELTAS if name in own}
            pyarrow.parquet.write_table(
                pyarrow.table(own),
                folder / f"{self.name}/rank{rank}-{part}.parquet",
                compression="zstd",
                row_group_size=131_072,
                use_dictionary=[name for name in own if name not in encodings],
                column_encoding=encodings,
                write_statistics=["step"],
            )
        return len(steps) * width
