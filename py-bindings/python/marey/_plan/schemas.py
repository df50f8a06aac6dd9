"""The tables that planners take: their fields, and the headings that give each."""

from __future__ import annotations

import dataclasses

from marey._common.units import Kind


@dataclasses.dataclass(frozen=True)
class Field:
    name: str
    kind: Kind
    # The headings that give the field, with no unit. Messages suggest the first.
    headings: list[str]
    # Words that leave a heading's meaning as it is.
    qualifiers: list[str]
    # If the field has no column, an unknown heading with one of these words is refused, not passed over.
    hints: list[str]
    is_needed: bool = False
    # The unit of its values in a row, if that is not seconds, bytes or bytes a second.
    unit: str | None = None


@dataclasses.dataclass(frozen=True)
class Schema:
    fields: list[Field]
    most_rows: int


def _field(
    name: str, kind: Kind, headings: str, qualifiers: str = "", hints: str = "", *, unit: str | None = None
) -> Field:
    """Commas separate the headings, and spaces the qualifiers and the hints."""
    return Field(name, kind, headings.split(", "), qualifiers.split(), hints.split(), unit=unit)


def _needed(field: Field) -> Field:
    return dataclasses.replace(field, is_needed=True)


def _named(name: str, field: Field, *, unit: str | None = None) -> Field:
    return dataclasses.replace(field, name=name, unit=unit)


_NUMBER_OF = "num number of n no nr total count"
_PER_RANK = "per each gpu device rank worker replica process local"
_TIME_PER = "time duration per mean average avg median train training"
_GPUS = "gpus, num gpus, num gpu, n gpu, gpu count"

_NODES = _field("nodes", "whole", "nodes, num nodes, nnodes, node count, machines", _NUMBER_OF, "nodes hosts pernode")
_RANKS = _field(
    "ranks",
    "whole",
    f"ranks, world size, rank count, processes, {_GPUS}",
    _NUMBER_OF,
    "ranks world gpus ngpus devices workers nproc replicas",
)
_BATCH = _field(
    "batch_size",
    "whole",
    "batch size, batch, bs, local batch size, per gpu batch size, per device batch size",
    f"{_PER_RANK} train training samples",
    "batch batchsize bs bsz samples",
)
_MEMORY = _field(
    "memory",
    "size",
    "memory, mem, vram, hbm",
    "gpu device per each total size capacity limit max",
    "memory mem vram hbm ram capacity",
)
_BANDWIDTH = _field(
    "bandwidth", "link_rate", "bandwidth, bw", "link network interconnect", "bandwidth bw link gbps gbit"
)
_LATENCY = _field("latency", "time", "latency", "link network interconnect hop", "latency")


def _tflops(precision: str, *others: str) -> Field:
    names = precision, *others
    return _field(f"{precision}_tflops", "flops", ", ".join(names), "peak dense", " ".join(names), unit="TFLOPS")


MEASURED = Schema(
    [
        _NODES,
        _needed(_RANKS),
        _needed(_BATCH),
        _needed(
            _field(
                "step_s",
                "time",
                "step time, step, iteration time, iteration, iter, it",
                _TIME_PER,
                "step steps time iteration",
            )
        ),
        _field("sync_s", "time", "sync time, sync", f"{_TIME_PER} step gradient", "sync"),
    ],
    most_rows=100_000,
)
CONFIGS = Schema(
    [
        _NODES,
        _named("world_size", _RANKS),
        _BATCH,
        _field("microbatches", "whole", "microbatches, microbatch count", _NUMBER_OF, "microbatches chunks"),
        _field("gpu", "text", "gpu", "name type model", "accelerator gputype gpumodel gpuname"),
        _BANDWIDTH,
        _LATENCY,
        _field("bucket_size", "size", "bucket size, bucket", "ddp cap", "bucket"),
        _field("strategy", "text", "strategy", "communication", "strategy algorithm"),
    ],
    most_rows=100_000,
)
GPUS = Schema(
    [
        _needed(_field("name", "text", "name, gpu, gpu name")),
        _needed(_named("memory_gib", _MEMORY, unit="GiB")),
        _needed(
            _field("bandwidth_gb_per_second", "memory_rate", "bandwidth, bw", "memory mem", "bandwidth", unit="GB/s")
        ),
        _needed(_tflops("fp32")),
        _tflops("tf32"),
        _tflops("fp16", "bf16"),
        _tflops("fp8"),
    ],
    most_rows=1_000,
)
DEVICES = Schema(
    [
        _needed(_field("device", "text", "device, name, kind, device name, device type, gpu name, gpu type")),
        _field("count", "whole", "count, quantity, qty", "device gpu", "count number num gpus devices"),
        _field("speed", "ratio", "speed", "relative", "speed speedup slowdown"),
        _MEMORY,
        _BANDWIDTH,
        _LATENCY,
    ],
    most_rows=64,
)
EVENTS = Schema(
    [
        _needed(_field("time_s", "long_time", "time", "from now", "time")),
        _needed(_field("event", "text", "event, action")),
        _needed(_field("rank", "whole", "rank, device", "id number", "rank ranks")),
        _field("like", "whole", "like", "rank", "like"),
        _named("memory_bytes", _MEMORY),
        _field(
            "max_batch_size", "whole", "max batch size, max batch", f"{_PER_RANK} pass samples", "batch batchsize bs"
        ),
    ],
    most_rows=100_000,
)
PAIRS = Schema(
    [
        _needed(_field("job", "text", "job", "name")),
        _needed(_field("partner", "text", "partner", "name job")),
        _field("speed", "ratio", "speed, relative speed", "normalized normalised", "speed speedup slowdown throughput"),
        _field("fits", "flag", "fits, fit", "in memory", "fits fit oom"),
    ],
    most_rows=100_000,
)
JOBS = Schema(
    [
        _needed(_field("job", "text", "job, name, job name")),
        _field(
            "gpus", "whole", f"{_GPUS}, workers, ranks, world size", f"{_NUMBER_OF} needed", "gpus ngpus ranks workers"
        ),
        # A job's `total` memory could be that of all its GPUs.
        dataclasses.replace(_MEMORY, name="memory_bytes", qualifiers=f"{_PER_RANK} peak max used usage needed".split()),
        _field("network_slowdown", "ratio", "network slowdown", "factor", "slowdown"),
    ],
    most_rows=200,
)
