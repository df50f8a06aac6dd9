"""`place`."""

from __future__ import annotations

import html
import json
import os
import re
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, Literal

from marey import _native
from marey._analysis import trace as _trace
from marey._analysis.palette import colour
from marey._analysis.results import _NS_PER_MS, Result
from marey._analysis.trace import Trace
from marey._plan import tables, units
from marey._plan.inputs import Row, Table, is_table, read_table
from marey._plan.predict import Quantities
from marey._plan.units import Quantity

if TYPE_CHECKING:
    from plotly.graph_objects import Figure
    from torch.distributed.pipelining import SplitPoint

# By argument: its key in a device, and how it is read.
_TRAITS = {
    "speed": ("speed", units.number),
    "memory": ("memory_bytes", units.size_bytes),
    "bandwidth": ("bandwidth_bytes_per_second", units.bytes_per_second),
    "latency": ("latency_ns", units.nanoseconds),
}


def place(
    source: Trace | str | os.PathLike[str],
    *,
    devices: int | str | Iterable[str] | Table | None = None,
    speed: Quantities = None,
    memory: Quantities = None,
    bandwidth: Quantities = None,
    latency: Quantities = None,
    objective: Literal["throughput", "latency"] = "throughput",
    microbatches: int | None = None,
    method: Literal["search", "learned"] = "search",
    seed: int = 0,
    time_budget: Quantity | None = None,
    gpu_table: Table | None = None,
    steps: _trace.Steps = None,
) -> Placement:
    """Split a model over devices, from a trace that was recorded with `graph=True` or from a benchmark's graph.

    `devices` is a count of devices like the recorded one, names such as `"2xH100,cpu"`, or a table. `speed`, `memory`,
    `bandwidth` and `latency` take one value for all of them, or one for each. The learned method needs PyTorch, and
    trains for `time_budget` seconds.
    """
    for name, word, words in ("objective", objective, "throughput latency"), ("method", method, "search learned"):
        if word not in words.split():
            raise _native.Error(f"the {name} is {word!r}; it must be {' or '.join(words.split())}")
    if time_budget is not None and method != "learned":
        raise _native.Error("only the learned method has a time budget; the search takes a fixed number of steps")
    if not isinstance(seed, int) or not 0 <= seed < 2**63:
        raise _native.Error(f"the seed is {seed!r}; it must be a whole number from 0")
    seconds = 10.0 if time_budget is None else units.nanoseconds("the time budget", time_budget) / 1e9
    warnings: list[str] = []
    request = {
        "devices": _describe(devices, dict(zip(_TRAITS, (speed, memory, bandwidth, latency), strict=True)), warnings),
        "objective": objective,
        "microbatches": None if microbatches is None else units.whole("the microbatch count", microbatches),
        "gpus": [] if gpu_table is None else read_table("gpu_table", gpu_table, tables.GPUS, warnings),
        "warnings": warnings,
    }
    if isinstance(source, str | os.PathLike) and os.path.isfile(path := os.path.expanduser(source)):
        placer = _native.Placer.of_file(path, json.dumps(request))
    else:
        chosen, trace = _trace._steps(steps), source if isinstance(source, Trace) else _trace.open(source)
        placer = _native.Placer.of_trace(trace._opened, chosen, json.dumps(request))
    if method == "search":
        return Placement(*placer.finish(placer.search(seed), method))
    try:
        from marey._plan.learned import learn
    except ModuleNotFoundError:
        raise _native.Error("the learned placer needs PyTorch: pip install 'marey[torch]'") from None
    return Placement(*placer.finish(learn(placer, seed, seconds), method))


def _describe(devices: Any, arguments: dict[str, object], warnings: list[str]) -> list[Row]:
    rows = (
        read_table("devices", devices, tables.DEVICES, warnings)
        if is_table(devices)
        else units.several("devices", devices, _item)
    )
    if len(rows) > 1 and any("device" not in row for row in rows):
        raise _native.Error("a number in --devices is a count, and stands alone; list devices like 2xgpu,cpu")
    described: list[Row] = []
    for row in rows:
        place = row.get("origin", "devices")
        count, most = row.get("count", 1), tables.DEVICES.most_rows
        if count < 1:
            raise _native.Error(f"{place}: there cannot be {count} of a device")
        if len(described) + count > most:
            raise _native.Error(f"{place}: that makes {len(described) + count} devices; give from 1 to {most}")
        own = {key: read(f"{place}: {name}", row[name]) for name, (key, read) in _TRAITS.items() if name in row}
        described += [{**row, **own} for _ in range(count)]
    for name, (key, read) in _TRAITS.items():
        values = units.several(f"the {name}", arguments[name], read)
        if values and not described:
            raise _native.Error(f"--{name} describes the devices, so it needs --devices")
        if len(values) not in (0, 1, len(described)):
            raise _native.Error(
                f"--{name} has {len(values)} values for {len(described)} devices; give one, or one for each"
            )
        for device, value in zip(described, values * len(described) if len(values) == 1 else values, strict=False):
            if device.setdefault(key, value) != value:
                raise _native.Error(f"{device['origin']} gives {name}, and so does --{name}; keep one")
    return described


def _item(name: str, item: object) -> Row:
    """`4`, `H100` or `2xH100`."""
    text = _trace._word(item)
    if text.isascii() and text.isdigit() and len(text) < 100:
        return {"count": int(text)}
    match = re.fullmatch(r"([0-9]{1,9})\s*[x*]\s*(.+)", text, re.IGNORECASE)
    return {"count": int(match[1]), "device": match[2]} if match else {"device": text}


class Placement(Result):
    """A device for each part of a model, beside the even split."""

    @property
    def split_spec(self) -> dict[str, SplitPoint]:
        """For `torch.distributed.pipelining.pipeline`. `to_dict()["stages"]` has each stage's device."""
        spec = self._of_a_model("split_spec", "its devices do not take one run of layers each; ask for throughput")
        from torch.distributed.pipelining import SplitPoint

        return {path: SplitPoint[point] for path, point in spec.items()}

    @property
    def device_map(self) -> dict[str, int | str]:
        """For accelerate's `dispatch_model`, or `from_pretrained`."""
        return self._of_a_model("device_map", "it cuts where one process cannot move tensors; ask for latency")

    def _of_a_model(self, key: str, reason: str) -> dict[str, Any]:
        if (found := self.to_dict()[key]) is None:
            raise _native.Error(f"this placement has no {key}: it is not of a trace, or {reason}")
        return dict(found)

    def _draw(self, figure: Figure, content: dict[str, Any]) -> None:
        figure.set_subplots(
            2, 2, shared_xaxes=True, shared_yaxes=True, column_widths=[0.72, 0.28], horizontal_spacing=0.04
        )
        devices, layers = content["devices"], content["layers"]
        names = [device["device"] for device in devices]
        for row, (prefix, title) in enumerate([("", "plan"), ("even_", "even split")], 1):
            computing = dict.fromkeys(names, 0)
            for layer in layers:
                computing[layer[f"{prefix}device"]] += layer[f"{prefix}time_ns"]
            common = {"orientation": "h", "showlegend": row == 1, "row": row}
            figure.add_bar(
                name="compute",
                y=[layer[f"{prefix}device"] for layer in layers],
                x=[layer[f"{prefix}time_ns"] / _NS_PER_MS for layer in layers],
                text=[html.escape(layer["id"]) for layer in layers],
                textposition="inside",
                insidetextanchor="middle",
                marker={"color": colour("compute"), "line_width": 1 if len(layers) < 200 else 0},
                col=1,
                **common,
            )
            moving = [(device[f"{prefix}load_ns"] - computing[device["device"]]) / _NS_PER_MS for device in devices]
            figure.add_bar(name="transfers", y=names, x=moving, marker_color=colour("transfer"), col=1, **common)
            held = [device[f"{prefix}memory_bytes"] / 1e9 for device in devices]
            figure.add_bar(name="memory", y=names, x=held, marker_color=colour("memory"), col=2, **common)
            limits = [device["capacity_bytes"] and device["capacity_bytes"] / 1e9 for device in devices]
            mark = {"symbol": "line-ns", "size": 22, "line": {"width": 2, "color": colour("blame")}}
            figure.add_scatter(name="limit", y=names, x=limits, mode="markers", marker=mark, col=2, **common)
            step = content["even_step_ns" if prefix else "predicted_step_ns"] / _NS_PER_MS
            figure.update_yaxes(categoryorder="array", categoryarray=names[::-1], row=row)
            figure.update_yaxes(title=f"{title}: {step:.4g} ms", row=row, col=1)
        figure.update_xaxes(title="ms a step", row=2, col=1)
        figure.update_xaxes(title="GB", row=2, col=2)
        legend = {"orientation": "h", "y": 1.1, "traceorder": "normal"}
        figure.update_layout(barmode="stack", uniformtext={"minsize": 9, "mode": "hide"}, legend=legend)
