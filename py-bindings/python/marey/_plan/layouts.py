"""`layouts`."""

from __future__ import annotations

import json
import os
from typing import TYPE_CHECKING, Any, Literal

from marey import _native
from marey._analysis.palette import colour
from marey._analysis.results import NS_PER_MS, Result
from marey._analysis.trace import Trace, open_unless_open
from marey._common.selection import Steps, checked_steps
from marey._common.words import clean_word
from marey._plan import quantities, schemas
from marey._plan.inputs import Table, read_table
from marey._plan.quantities import Quantity

if TYPE_CHECKING:
    from plotly.graph_objects import Figure

_SHARDINGS = "none", "optimizer", "parameters"
_MOST_DRAWN = 16
# The parts of a step: their keys, their names and the kinds whose colours they take.
_PARTS = [
    ("compute_ns", "computing", "compute"),
    ("recomputation_ns", "recomputation", "memory"),
    ("tensor_communication_ns", "tensor-parallel sums", "unmatched"),
    ("data_communication_ns", "data-parallel transfers", "transfer"),
    ("pipeline_ns", "bubbles and messages", "waiting"),
    ("launching_ns", "waiting for launches", "launch"),
]


def layouts(
    source: Trace | str | os.PathLike[str],
    *,
    world_size: int,
    nodes: int | None = None,
    global_batch: int | None = None,
    blocks: int | None = None,
    gpu: str | None = None,
    memory: Quantity | None = None,
    bandwidth: Quantity | None = None,
    gpu_bandwidth: Quantity | None = None,
    latency: Quantity | None = None,
    tensor: int | None = None,
    pipeline: int | None = None,
    sharding: Literal["none", "optimizer", "parameters"] | None = None,
    microbatch_size: int | None = None,
    chunks: int | None = None,
    checkpointing: bool | None = None,
    sequence_parallel: bool | None = None,
    loss_parallel: bool | None = None,
    gpu_table: Table | None = None,
    recorded_batch_size: int | None = None,
    recorded_gpu: str | None = None,
    steps: Steps = None,
) -> Layouts:
    """The best ways to split a model over `world_size` ranks, from a trace that was recorded with `graph=True`.

    `blocks` is the number of blocks in the whole model, if the recorded one had fewer. `bandwidth` is the link of a
    whole node to the others, or with one node the link within it. Each of the arguments from `tensor` to
    `checkpointing` is searched unless it is given.
    """
    if sharding is not None and sharding not in _SHARDINGS:
        raise _native.Error(f"the sharding is {sharding!r}; choose from {', '.join(_SHARDINGS)}")

    def count(name: str, value: object) -> int | None:
        return quantities.optional(f"the {name}", value, quantities.whole)

    def rate(name: str, value: object) -> float | None:
        return quantities.optional(f"the {name}", value, quantities.bytes_per_second)

    warnings: list[str] = []
    request = {
        "world_size": quantities.whole("the world size", world_size),
        "nodes": count("node count", nodes),
        "global_batch": count("global batch", global_batch),
        "blocks": count("block count", blocks),
        "gpu": None if gpu is None else clean_word(gpu),
        "memory_bytes": quantities.optional("the memory", memory, quantities.size_bytes),
        "bandwidth_bytes_per_second": rate("bandwidth", bandwidth),
        "gpu_bandwidth_bytes_per_second": rate("bandwidth between GPUs", gpu_bandwidth),
        "latency_ns": quantities.optional("the latency", latency, quantities.nanoseconds),
        "only": {
            "tensor": count("tensor degree", tensor),
            "pipeline": count("pipeline degree", pipeline),
            "sharding": sharding,
            "microbatch_size": count("microbatch size", microbatch_size),
            "chunks": count("chunk count", chunks),
            "checkpointing": None if checkpointing is None else bool(checkpointing),
            "sequence_parallel": None if sequence_parallel is None else bool(sequence_parallel),
            "loss_parallel": None if loss_parallel is None else bool(loss_parallel),
        },
        "gpus": read_table("gpu_table", gpu_table, schemas.GPUS, warnings),
        "recorded_batch_size": count("recorded batch size", recorded_batch_size),
        "recorded_gpu": None if recorded_gpu is None else clean_word(recorded_gpu),
        "warnings": warnings,
    }
    step_range = checked_steps(steps)
    trace = open_unless_open(source)
    return Layouts(*_native.layouts(trace._opened, step_range, json.dumps(request)))


class Layouts(Result):
    """The best layout of each set of degrees, with its step, its memory and its settings for two frameworks."""

    def _draw(self, figure: Figure, content: dict[str, Any]) -> None:
        rows = [row for row in content["layouts"] if row["fits"]][:_MOST_DRAWN]
        names = [row["name"] for row in rows]

        unit, unit_ns = (
            ("s", 1000 * NS_PER_MS) if rows[0]["predicted_step_ns"] > 2000 * NS_PER_MS else ("ms", NS_PER_MS)
        )

        def times(key: str) -> list[float]:
            return [row[key] / unit_ns for row in rows]

        for key, name, kind in _PARTS:
            if any(times(key)):
                figure.add_bar(name=name, y=names, x=times(key), orientation="h", marker_color=colour(kind))
        steps = times("predicted_step_ns")
        error_bars = {
            "array": [high - step for step, high in zip(steps, times("high_step_ns"), strict=True)],
            "arrayminus": [step - low for step, low in zip(steps, times("low_step_ns"), strict=True)],
            "thickness": 1,
        }
        figure.add_scatter(
            name="step, likely range", y=names, x=steps, error_x=error_bars, mode="markers", marker_color="black"
        )

        memory = [row["peak_memory_bytes"] / 1e9 for row in rows]
        figure.add_bar(
            name="memory", y=names, x=memory, orientation="h", xaxis="x2", marker_color=colour("host"), showlegend=False
        )
        if content["capacity_bytes"] is not None:
            limit = content["capacity_bytes"] / 1e9
            figure.add_shape(
                type="line", xref="x2", x0=limit, x1=limit, yref="paper", y0=0, y1=1, line_color=colour("blame")
            )
        figure.update_layout(
            barmode="stack",
            height=220 + 28 * len(rows),
            xaxis={"title": f"{unit} a step", "domain": [0, 0.74]},
            xaxis2={"title": "GB on the fullest device", "domain": [0.8, 1], "anchor": "y"},
            yaxis={"autorange": "reversed"},
            legend={"orientation": "h", "yanchor": "bottom", "y": 1.02, "traceorder": "normal"},
        )
