"""`place`."""

from __future__ import annotations

import html
import json
import os
import re
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, Literal

from marey import _native
from marey._analysis.palette import colour
from marey._analysis.results import NS_PER_MS, Result
from marey._analysis.trace import Trace, open_unless_open
from marey._common.selection import Steps, checked_steps
from marey._common.words import clean_word
from marey._plan import quantities, schemas
from marey._plan.inputs import Row, Table, is_table, read_settings, read_table
from marey._plan.quantities import Quantities, Quantity, Setting

if TYPE_CHECKING:
    from plotly.graph_objects import Figure
    from torch.distributed.pipelining import SplitPoint

# What may be said of a device, by the name of its argument and of its column.
_DEVICE_SETTINGS = {
    "speed": Setting("speed", quantities.number),
    "memory": Setting("memory_bytes", quantities.size_bytes),
    "bandwidth": Setting("bandwidth_bytes_per_second", quantities.bytes_per_second),
    "latency": Setting("latency_ns", quantities.nanoseconds),
}
_DEFAULT_TIME_BUDGET_SECONDS = 10.0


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
    steps: Steps = None,
) -> Placement:
    """Split a model over devices, from a trace that was recorded with `graph=True` or from a benchmark's graph.

    `devices` is a count of devices like the recorded one, names such as `"2xH100,cpu"`, or a table. `speed`, `memory`,
    `bandwidth` and `latency` take one value for all of them, or one for each. The learned method needs PyTorch, and
    trains for `time_budget` seconds.
    """
    if objective not in ("throughput", "latency"):
        raise _native.Error(f"the objective is {objective!r}; it must be throughput or latency")
    if method not in ("search", "learned"):
        raise _native.Error(f"the method is {method!r}; it must be search or learned")
    if time_budget is not None and method != "learned":
        raise _native.Error("only the learned method has a time budget; the search takes a fixed number of steps")
    if not isinstance(seed, int) or not 0 <= seed < 2**63:
        raise _native.Error(f"the seed is {seed!r}; it must be a whole number from 0")
    seconds = _DEFAULT_TIME_BUDGET_SECONDS
    if time_budget is not None:
        seconds = quantities.nanoseconds("the time budget", time_budget) / 1e9
    warnings: list[str] = []
    described = _list_devices(devices, warnings)
    for name, values in {"speed": speed, "memory": memory, "bandwidth": bandwidth, "latency": latency}.items():
        _set_on_devices(described, name, values)
    request = {
        "devices": described,
        "objective": objective,
        "microbatches": quantities.optional("the microbatch count", microbatches, quantities.whole),
        "gpus": read_table("gpu_table", gpu_table, schemas.GPUS, warnings),
        "warnings": warnings,
    }
    if isinstance(source, str | os.PathLike) and os.path.isfile(path := os.path.expanduser(source)):
        placer = _native.Placer.from_file(path, json.dumps(request))
    else:
        step_range = checked_steps(steps)
        trace = open_unless_open(source)
        placer = _native.Placer.from_trace(trace._opened, step_range, json.dumps(request))
    if method == "search":
        return Placement(*placer.finish(placer.search(seed), method))
    try:
        from marey._plan.learned import learn
    except ModuleNotFoundError:
        raise _native.Error("the learned placer needs PyTorch: pip install 'marey[torch]'") from None
    return Placement(*placer.finish(learn(placer, seed, seconds), method))


def _list_devices(devices: Any, warnings: list[str]) -> list[Row]:
    """A row for each single device."""
    if is_table(devices):
        rows = read_table("devices", devices, schemas.DEVICES, warnings)
    else:
        rows = quantities.several("devices", devices, _read_device)
    if len(rows) > 1 and any("device" not in row for row in rows):
        raise _native.Error("a number in --devices is a count, and stands alone; list devices like 2xgpu,cpu")
    most = schemas.DEVICES.most_rows
    listed: list[Row] = []
    for row in rows:
        origin = row.get("origin", "devices")
        count = row.get("count", 1)
        if count < 1:
            raise _native.Error(f"{origin}: there cannot be {count} of a device")
        if len(listed) + count > most:
            raise _native.Error(f"{origin}: that makes {len(listed) + count} devices; give from 1 to {most}")
        settings = read_settings(row, _DEVICE_SETTINGS, origin)
        listed += [{**row, **settings} for _ in range(count)]
    return listed


def _read_device(name: str, item: object) -> Row:
    """Reads `4`, `H100` or `2xH100`."""
    text = clean_word(item)
    if text.isascii() and text.isdigit() and len(text) < 100:
        return {"count": int(text)}
    match = re.fullmatch(r"([0-9]{1,9})\s*[x*]\s*(.+)", text, re.IGNORECASE)
    return {"count": int(match[1]), "device": match[2]} if match else {"device": text}


def _set_on_devices(devices: list[Row], name: str, argument: Quantities) -> None:
    """The argument has one value for all the devices, or one for each."""
    setting = _DEVICE_SETTINGS[name]
    values = quantities.several(f"the {name}", argument, setting.read)
    if not values:
        return
    if not devices:
        raise _native.Error(f"--{name} describes the devices, so it needs --devices")
    if len(values) == 1:
        values *= len(devices)
    if len(values) != len(devices):
        raise _native.Error(f"--{name} has {len(values)} values for {len(devices)} devices; give one, or one for each")
    for device, value in zip(devices, values, strict=True):
        if device.setdefault(setting.key, value) != value:
            raise _native.Error(f"{device['origin']} gives {name}, and so does --{name}; keep one")


class Placement(Result):
    """A device for each part of a model, beside the even split."""

    @property
    def split_spec(self) -> dict[str, SplitPoint]:
        """For `torch.distributed.pipelining.pipeline`. `to_dict()["stages"]` has each stage's device."""
        spec = self._model_mapping("split_spec", "its devices do not take one run of layers each; ask for throughput")
        from torch.distributed.pipelining import SplitPoint

        return {path: SplitPoint[point] for path, point in spec.items()}

    @property
    def device_map(self) -> dict[str, int | str]:
        """For accelerate's `dispatch_model`, or `from_pretrained`."""
        return self._model_mapping("device_map", "it cuts where one process cannot move tensors; ask for latency")

    def _model_mapping(self, key: str, reason: str) -> dict[str, Any]:
        found = self.to_dict()[key]
        if found is None:
            raise _native.Error(f"this placement has no {key}: it is not of a trace, or {reason}")
        return dict(found)

    def _draw(self, figure: Figure, content: dict[str, Any]) -> None:
        figure.set_subplots(
            2, 2, shared_xaxes=True, shared_yaxes=True, column_widths=[0.72, 0.28], horizontal_spacing=0.04
        )
        _draw_split(figure, content, row=1, prefix="", title="plan", step_ns=content["predicted_step_ns"])
        _draw_split(figure, content, row=2, prefix="even_", title="even split", step_ns=content["even_step_ns"])
        figure.update_xaxes(title="ms a step", row=2, col=1)
        figure.update_xaxes(title="GB", row=2, col=2)
        legend = {"orientation": "h", "y": 1.1, "traceorder": "normal"}
        figure.update_layout(barmode="stack", uniformtext={"minsize": 9, "mode": "hide"}, legend=legend)


def _draw_split(figure: Figure, content: dict[str, Any], *, row: int, prefix: str, title: str, step_ns: int) -> None:
    """One row of the figure: each device's time, and beside it its memory. The split's keys start with `prefix`."""
    devices = content["devices"]
    layers = content["layers"]
    names = [device["device"] for device in devices]
    in_row = {"orientation": "h", "showlegend": row == 1, "row": row}

    figure.add_bar(
        name="compute",
        y=[layer[f"{prefix}device"] for layer in layers],
        x=[layer[f"{prefix}time_ns"] / NS_PER_MS for layer in layers],
        text=[html.escape(layer["id"]) for layer in layers],
        textposition="inside",
        insidetextanchor="middle",
        marker={"color": colour("compute"), "line_width": 1 if len(layers) < 200 else 0},
        col=1,
        **in_row,
    )
    compute_ns = dict.fromkeys(names, 0)
    for layer in layers:
        compute_ns[layer[f"{prefix}device"]] += layer[f"{prefix}time_ns"]
    transfer_ms = [(device[f"{prefix}load_ns"] - compute_ns[device["device"]]) / NS_PER_MS for device in devices]
    figure.add_bar(name="transfers", y=names, x=transfer_ms, marker_color=colour("transfer"), col=1, **in_row)

    held_gb = [device[f"{prefix}memory_bytes"] / 1e9 for device in devices]
    figure.add_bar(name="memory", y=names, x=held_gb, marker_color=colour("memory"), col=2, **in_row)
    limits_gb = [device["capacity_bytes"] and device["capacity_bytes"] / 1e9 for device in devices]
    marker = {"symbol": "line-ns", "size": 22, "line": {"width": 2, "color": colour("blame")}}
    figure.add_scatter(name="limit", y=names, x=limits_gb, mode="markers", marker=marker, col=2, **in_row)

    figure.update_yaxes(categoryorder="array", categoryarray=names[::-1], row=row)
    figure.update_yaxes(title=f"{title}: {step_ns / NS_PER_MS:.4g} ms", row=row, col=1)
