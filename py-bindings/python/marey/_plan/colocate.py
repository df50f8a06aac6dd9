"""`colocate`."""

from __future__ import annotations

import html
import json
import os
import unicodedata
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from marey import _native
from marey._analysis import trace as _trace
from marey._analysis.results import Result
from marey._analysis.trace import Trace
from marey._plan import tables, units
from marey._plan.inputs import Table, is_table, read_table, read_tables
from marey._plan.units import Quantity

if TYPE_CHECKING:
    from plotly.graph_objects import Figure

Source = Trace | str | os.PathLike[str]


def colocate(
    sources: Source | Table | Mapping[str, Source] | list[Any],
    *,
    shared: Mapping[tuple[str, str], Source] | None = None,
    jobs: Table | None = None,
    nodes: int | None = None,
    gpus_per_node: int | None = None,
    memory: Quantity | None = None,
    bandwidth: Quantity | None = None,
    max_slowdown: float | None = None,
    steps: _trace.Steps = None,
) -> Colocation:
    """Each job's speed beside each other job, and with `gpus_per_node` the best way to share the GPUs.

    `sources` are tables with the columns `job`, `partner` and `speed`, and traces of jobs alone: paths, which give the
    jobs their names, or a dictionary by name. `shared` has, by job and partner, a trace of the job beside that partner.
    `jobs` lists those to assign, with any of the columns `gpus`, `memory` and `network_slowdown`.
    """
    warnings: list[str] = []
    measured: list[Table] = []
    solo: list[tuple[object, Source]] = []
    listed: list[Any] = list(sources) if isinstance(sources, list | tuple) and not _is_rows(sources) else [sources]
    for source in listed:
        if isinstance(source, Mapping):
            solo += source.items()
        elif is_table(source):
            measured.append(source)
        elif isinstance(source, str | os.PathLike):
            solo.append((os.path.basename(os.path.abspath(source)).removesuffix(".gz").removesuffix(".json"), source))
        else:
            raise _native.Error("give tables, paths of traces, or a dictionary of traces by their jobs' names")
    shared = shared or {}
    if not isinstance(shared, Mapping) or not all(isinstance(key, tuple) and len(key) == 2 for key in shared):
        raise _native.Error("shared must be a dictionary of traces by job and partner")
    pairs = read_tables("speeds", measured, tables.PAIRS, warnings)
    wanted = [] if jobs is None else read_table("jobs", jobs, tables.JOBS, warnings)
    for row in pairs:
        row.update(job=_job_name(row["job"]), partner=_job_name(row["partner"]))
    for row in wanted:
        row["job"] = _job_name(row["job"])
        if "memory_bytes" in row:
            row["memory_bytes"] = units.size_bytes(f"{row['origin']}: memory", row["memory_bytes"])
    optional = {
        "nodes": ("the node count", nodes, units.whole),
        "gpus_per_node": ("the number of GPUs in a node", gpus_per_node, units.whole),
        "memory_bytes": ("the memory", memory, units.size_bytes),
        "bandwidth_bytes_per_second": ("the bandwidth", bandwidth, units.bytes_per_second),
        "max_slowdown": ("the largest slowdown", max_slowdown, units.number),
    }
    request = {
        **{key: read(name, value) for key, (name, value, read) in optional.items() if value is not None},
        "solo": [_job_name(name) for name, _ in solo],
        "shared": [list(map(_job_name, pair)) for pair in shared],
        "pairs": pairs,
        "jobs": wanted,
        "warnings": warnings,
    }
    runs = [*(run for _, run in solo), *shared.values()]
    chosen, traces = _trace._steps(steps), [run if isinstance(run, Trace) else _trace.open(run) for run in runs]
    return Colocation(*_native.colocate([trace._opened for trace in traces], chosen, json.dumps(request)))


def _job_name(name: object) -> str:
    """macOS keeps accents as characters of their own, so a folder's name may differ from the same name in a table."""
    return unicodedata.normalize("NFC", _trace._word(name))


def _is_rows(sources: Any) -> bool:
    """Rows have a partner, and dictionaries of traces have the names of jobs."""
    return is_table(sources) and any("partner" in str(title).lower() for title in sources[0])


class Colocation(Result):
    """How jobs slow each other on one GPU, and which should share."""

    def _draw(self, figure: Figure, content: dict[str, Any]) -> None:
        names, pairs = [html.escape(job["job"]) for job in content["jobs"]], content["pairs"]
        rows = [pairs[start : start + len(names)] for start in range(0, len(pairs), len(names))]
        figure.add_heatmap(
            x=names,
            y=names,
            z=[[None if pair["fits"] is False else pair["speed"] for pair in row] for row in rows],
            text=[[f"{pair['source']}, {pair['low']:.2f} to {pair['high']:.2f}" for pair in row] for row in rows],
            hovertemplate="%{y} beside %{x}: %{z:.2f}<br>%{text}<extra></extra>",
            colorscale="Cividis",
            zmin=0,
            zmax=1,
            colorbar_title="speed",
        )
        marks = {
            "measured": (
                [(pair["job"], pair["partner"]) for pair in pairs if pair["source"] == "measured"],
                "circle",
                4,
            ),
            "assigned": (
                [(it["job"], other) for it in content["assignment"] for other in it["partners"]],
                "square-open",
                13,
            ),
        }
        for name, (cells, symbol, size) in marks.items():
            x, y = ([html.escape(cell[side]) for cell in cells] for side in (1, 0))
            marker = {"symbol": symbol, "size": size, "color": "#d55e00", "line_width": 2 if name == "assigned" else 0}
            figure.add_scatter(name=name, x=x, y=y, mode="markers", marker=marker, hoverinfo="skip")
        axis = {"type": "category", "dtick": 1, "tickfont_size": 10, "showgrid": False}
        figure.update_layout(
            xaxis={"title": "partner", "range": [-0.5, len(names) - 0.5], **axis},
            yaxis={"title": "job", "range": [len(names) - 0.5, -0.5], **axis},
            legend={"orientation": "h", "y": 1.0, "yanchor": "bottom"},
            height=max(450, 16 * len(names) + 320),
        )
