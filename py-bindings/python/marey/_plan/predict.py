"""`predict`."""

from __future__ import annotations

import html
import itertools
import json
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, cast

from marey import _native
from marey._analysis.palette import colour
from marey._analysis.results import NS_PER_MS, Result
from marey._common.selection import Steps, checked_steps
from marey._common.words import clean_word
from marey._plan import quantities, schemas
from marey._plan.inputs import Row, Table, Traces, is_table, open_traces, read_settings, read_table, read_tables
from marey._plan.quantities import Counts, Quantities, Setting

if TYPE_CHECKING:
    from plotly.graph_objects import Figure

Names = str | Iterable[str] | None

_MOST_CONFIGS = 100_000
_STRATEGIES = "ring", "tree", "parameter_server"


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
    steps: Steps = None,
) -> Prediction:
    """The step time in another configuration, from a trace, a list of traces, or a table of measured step times.

    What is not given stays as it was recorded, and lists give every combination. Quantities are text such as
    `"100Gbit"`, `"5us"` and `"25MiB"`, or numbers of bytes a second, seconds and bytes. `configs` has a configuration
    in each row, and `gpu_table` adds to the table of GPUs. The `recorded_` arguments are for traces that do not say.
    """
    arguments = {
        "world_size": world_size,
        "nodes": nodes,
        "batch_size": batch_size,
        "microbatches": microbatches,
        "gpu": gpu,
        "bandwidth": bandwidth,
        "latency": latency,
        "bucket_size": bucket_size,
        "strategy": strategy,
    }
    warnings: list[str] = []
    rows = [{}] if configs is None else read_table("configs", configs, schemas.CONFIGS, warnings)
    asked = _combine(rows, arguments)
    listed: list[Any] = list(source) if isinstance(source, list | tuple) and not is_table(source) else [source]
    if any(map(is_table, listed)):
        if not all(map(is_table, listed)):
            raise _native.Error("give traces or tables of measured step times, not both")
        if any(value is not None for value in (gpu_table, recorded_batch_size, recorded_gpu, steps)):
            raise _native.Error("GPUs, steps and what was recorded apply to traces, not to a table of step times")
        measured = read_tables("measured", listed, schemas.MEASURED, warnings)
        return Prediction(*_native.predict_from_table(json.dumps([measured, asked, warnings])))
    request = {
        "configs": asked,
        "gpus": read_table("gpu_table", gpu_table, schemas.GPUS, warnings),
        "recorded_batch_sizes": quantities.several("the recorded batch size", recorded_batch_size, quantities.whole),
        "recorded_gpu": None if recorded_gpu is None else clean_word(recorded_gpu),
        "warnings": warnings,
    }
    step_range = checked_steps(steps)
    traces = open_traces(cast(Traces, source))
    return Prediction(*_native.predict([trace._opened for trace in traces], step_range, json.dumps(request)))


def _read_strategy(name: str, value: object) -> str:
    word = clean_word(value).lower().replace("-", "_").replace(" ", "_")
    if word not in _STRATEGIES:
        raise _native.Error(f"{name} is {value!r}; choose from {', '.join(_STRATEGIES)}")
    return word


# What a configuration may set, by the name of its argument and of its column.
_SETTINGS = {
    "world_size": Setting("world_size", quantities.whole),
    "nodes": Setting("nodes", quantities.whole),
    "batch_size": Setting("batch_size", quantities.whole),
    "microbatches": Setting("microbatches", quantities.whole),
    "gpu": Setting("gpu", lambda _, value: clean_word(value)),
    "bandwidth": Setting("bandwidth_bytes_per_second", quantities.bytes_per_second),
    "latency": Setting("latency_ns", quantities.nanoseconds),
    "bucket_size": Setting("bucket_bytes", quantities.size_bytes),
    "strategy": Setting("strategy", _read_strategy),
}


def _combine(rows: list[Row], arguments: Mapping[str, object]) -> list[Row]:
    """A configuration for each row with each combination of the arguments' values."""
    swept = {}
    for name, setting in _SETTINGS.items():
        values = quantities.several(f"the {name.replace('_', ' ')}", arguments[name], setting.read)
        if values:
            swept[setting.key] = values
    configs = []
    for row in rows:
        fixed = read_settings(row, _SETTINGS, row.get("origin"))
        if both := fixed.keys() & swept.keys():
            raise _native.Error(f"{row['origin']} gives {min(both)}, and so does an option; keep one")
        for combination in itertools.product(*swept.values()):
            configs.append({**fixed, **dict(zip(swept, combination, strict=True)), "origin": row.get("origin")})
            if len(configs) > _MOST_CONFIGS:
                raise _native.Error(f"that is more than {_MOST_CONFIGS:,} configurations")
    return configs


class Prediction(Result):
    """The step time of each configuration, with its interval and what it is made of."""

    def _draw(self, figure: Figure, content: dict[str, Any]) -> None:
        rows = content["predictions"]
        swept = _swept_settings(rows)
        positions = list(range(len(rows)))
        labels = ["<br>".join(html.escape(_label(name, row[_SETTINGS[name].key])) for name in swept) for row in rows]
        _draw_step_times(figure, positions, rows)
        figure.update_layout(
            barmode="stack",
            xaxis={"title": ", ".join(swept).replace("_", " "), "tickvals": positions, "ticktext": labels},
            yaxis_title="ms a step",
            legend={"orientation": "h", "y": 1.08, "traceorder": "normal"},
        )
        if swept and rows[0]["samples_per_second"] is not None:
            _draw_throughput(figure, positions, rows)


def _swept_settings(rows: list[Row]) -> list[str]:
    """The settings that differ between the rows. The node count is left out where the world size decides it."""
    swept = [name for name, setting in _SETTINGS.items() if len({row[setting.key] for row in rows}) > 1]
    world_sizes = {row["world_size"] for row in rows}
    world_sizes_with_nodes = {(row["world_size"], row["nodes"]) for row in rows}
    if "world_size" in swept and "nodes" in swept and len(world_sizes_with_nodes) == len(world_sizes):
        swept.remove("nodes")
    return swept


def _draw_step_times(figure: Figure, positions: list[int], rows: list[Row]) -> None:
    def in_ms(key: str) -> list[float]:
        return [row[key] / NS_PER_MS for row in rows]

    for part, kind in ("compute", "compute"), ("exposed_communication", "transfer"), ("idle", "waiting"):
        name = part.replace("_", " ")
        figure.add_bar(name=name, x=positions, y=in_ms(f"{part}_ns"), marker_color=colour(kind), width=0.6)
    predicted = in_ms("predicted_step_ns")
    error_bars = {
        "array": [high - step for step, high in zip(predicted, in_ms("high_step_ns"), strict=True)],
        "arrayminus": [step - low for step, low in zip(predicted, in_ms("low_step_ns"), strict=True)],
    }
    figure.add_scatter(
        name="step, likely range", x=positions, y=predicted, error_y=error_bars, mode="markers", marker_color="black"
    )


def _draw_throughput(figure: Figure, positions: list[int], rows: list[Row]) -> None:
    speeds = [row["samples_per_second"] for row in rows]
    figure.add_scatter(name="samples a second", x=positions, y=speeds, yaxis="y2", line_color=colour("blame"))
    right_axis = {"title": "samples a second", "overlaying": "y", "side": "right", "rangemode": "tozero"}
    figure.update_layout(yaxis2={**right_axis, "showgrid": False, "tickmode": "auto"})


def _label(setting: str, value: Any) -> str:
    if value is None:
        return "as recorded"
    if setting == "bandwidth":
        return f"{value / (1e9 / 8):g} Gbit"
    if setting == "latency":
        return f"{value / 1e3:g} us"
    if setting == "bucket_size":
        return f"{value / 2**20:g} MiB"
    return str(value).replace("_", " ")
