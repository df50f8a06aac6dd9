"""`predict`."""

from __future__ import annotations

import html
import itertools
import json
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, cast

from marey import _native
from marey._analysis import trace as _trace
from marey._analysis.palette import colour
from marey._analysis.results import _NS_PER_MS, Result
from marey._plan import tables, units
from marey._plan.inputs import Row, Table, Traces, is_table, open_traces, read_table, read_tables
from marey._plan.units import Quantity

if TYPE_CHECKING:
    from plotly.graph_objects import Figure

Counts = int | str | Iterable[int] | None
Quantities = Quantity | Iterable[Quantity] | None
Names = str | Iterable[str] | None

_MOST_CONFIGS = 100_000
_STRATEGIES = "ring", "tree", "parameter_server"


def _strategy(name: str, value: object) -> str:
    word = _trace._word(value).lower().replace("-", "_").replace(" ", "_")
    if word not in _STRATEGIES:
        raise _native.Error(f"{name} is {value!r}; choose from {', '.join(_STRATEGIES)}")
    return word


# By argument: its key in a configuration, and how it is read.
_SETTINGS: dict[str, tuple[str, Callable[[str, object], Any]]] = {
    "world_size": ("world_size", units.whole),
    "nodes": ("nodes", units.whole),
    "batch_size": ("batch_size", units.whole),
    "microbatches": ("microbatches", units.whole),
    "gpu": ("gpu", lambda _, value: _trace._word(value)),
    "bandwidth": ("bandwidth_bytes_per_second", units.bytes_per_second),
    "latency": ("latency_ns", units.nanoseconds),
    "bucket_size": ("bucket_bytes", units.size_bytes),
    "strategy": ("strategy", _strategy),
}


def predict(
    source: Traces | Table,
    *,
    world_size: Counts = None,
    nodes: Counts = None,
    batch_size: Counts = None,
    microbatches: Counts = None,
    gpu: Names = None,
    bandwidth: Quantities = None,
    latency: Quantities = None,
    bucket_size: Quantities = None,
    strategy: Names = None,
    configs: Table | None = None,
    gpu_table: Table | None = None,
    recorded_batch_size: Counts = None,
    recorded_gpu: str | None = None,
    steps: _trace.Steps = None,
) -> Prediction:
    """The step time in another configuration, from a trace, a list of traces, or a table of measured step times.

    What is not given stays as it was recorded, and lists give every combination. Quantities are text such as
    `"100Gbit"`, `"5us"` and `"25MiB"`, or numbers of bytes a second, seconds and bytes. `configs` has a configuration
    in each row, and `gpu_table` adds to the table of GPUs. The `recorded_` arguments are for traces that do not say.
    """
    given = world_size, nodes, batch_size, microbatches, gpu, bandwidth, latency, bucket_size, strategy
    warnings: list[str] = []
    rows = [{}] if configs is None else read_table("configs", configs, tables.CONFIGS, warnings)
    asked = _combine(rows, dict(zip(_SETTINGS, given, strict=True)))
    listed: list[Any] = list(source) if isinstance(source, list | tuple) and not is_table(source) else [source]
    if any(map(is_table, listed)):
        if not all(map(is_table, listed)):
            raise _native.Error("give traces or tables of measured step times, not both")
        if any(value is not None for value in (gpu_table, recorded_batch_size, recorded_gpu, steps)):
            raise _native.Error("GPUs, steps and what was recorded apply to traces, not to a table of step times")
        measured = read_tables("measured", listed, tables.MEASURED, warnings)
        return Prediction(*_native.predict_from_table(json.dumps([measured, asked, warnings])))
    request = {
        "configs": asked,
        "gpus": [] if gpu_table is None else read_table("gpu_table", gpu_table, tables.GPUS, warnings),
        "recorded_batch_sizes": units.several("the recorded batch size", recorded_batch_size, units.whole),
        "recorded_gpu": None if recorded_gpu is None else _trace._word(recorded_gpu),
        "warnings": warnings,
    }
    chosen, traces = _trace._steps(steps), open_traces(cast(Traces, source))
    return Prediction(*_native.predict([trace._opened for trace in traces], chosen, json.dumps(request)))


def _combine(rows: list[Row], arguments: dict[str, object]) -> list[Row]:
    swept = {}
    for name, (key, read) in _SETTINGS.items():
        if listed := units.several(f"the {name.replace('_', ' ')}", arguments[name], read):
            swept[key] = listed
    configs = []
    for row in rows:
        own = {
            key: read(f"{row['origin']}: {name}", row[name]) for name, (key, read) in _SETTINGS.items() if name in row
        }
        if both := own.keys() & swept.keys():
            raise _native.Error(f"{row['origin']} gives {min(both)}, and so does an option; keep one")
        for values in itertools.product(*swept.values()):
            configs.append({**own, **dict(zip(swept, values, strict=True)), "origin": row.get("origin")})
            if len(configs) > _MOST_CONFIGS:
                raise _native.Error(f"that is more than {_MOST_CONFIGS:,} configurations")
    return configs


class Prediction(Result):
    """The step time of each configuration, with its interval and what it is made of."""

    def _draw(self, figure: Figure, content: dict[str, Any]) -> None:
        rows = content["predictions"]
        swept = {name: key for name, (key, _) in _SETTINGS.items() if len({row[key] for row in rows}) > 1}
        if "world_size" in swept and len({(row["world_size"], row["nodes"]) for row in rows}) == len(
            {row["world_size"] for row in rows}
        ):
            swept.pop("nodes", None)
        labels = ["<br>".join(html.escape(_label(key, row[key])) for key in swept.values()) for row in rows]
        places = list(range(len(rows)))
        parts = ("compute", "compute"), ("exposed_communication", "transfer"), ("idle", "waiting")
        for part, kind in parts:
            heights = [row[f"{part}_ns"] / _NS_PER_MS for row in rows]
            figure.add_bar(name=part.replace("_", " "), x=places, y=heights, marker_color=colour(kind), width=0.6)
        step, low, high = ([row[f"{key}_step_ns"] / _NS_PER_MS for row in rows] for key in ("predicted", "low", "high"))
        reach = {
            "array": [end - middle for middle, end in zip(step, high, strict=True)],
            "arrayminus": [middle - end for middle, end in zip(step, low, strict=True)],
        }
        figure.add_scatter(
            name="step, likely range", x=places, y=step, error_y=reach, mode="markers", marker_color="black"
        )
        figure.update_layout(
            barmode="stack",
            xaxis={"title": ", ".join(swept).replace("_", " "), "tickvals": places, "ticktext": labels},
            yaxis_title="ms a step",
            legend={"orientation": "h", "y": 1.08, "traceorder": "normal"},
        )
        if swept and rows[0]["samples_per_second"] is not None:
            speeds = [row["samples_per_second"] for row in rows]
            figure.add_scatter(name="samples a second", x=places, y=speeds, yaxis="y2", line_color=colour("blame"))
            right = {"title": "samples a second", "overlaying": "y", "side": "right", "rangemode": "tozero"}
            figure.update_layout(yaxis2={**right, "showgrid": False, "tickmode": "auto"})


def _label(key: str, value: Any) -> str:
    scaled = {
        "bandwidth_bytes_per_second": (1e9 / 8, "Gbit"),
        "latency_ns": (1e3, "us"),
        "bucket_bytes": (2**20, "MiB"),
    }
    if value is None:
        return "as recorded"
    return f"{value / scaled[key][0]:g} {scaled[key][1]}" if key in scaled else str(value).replace("_", " ")
