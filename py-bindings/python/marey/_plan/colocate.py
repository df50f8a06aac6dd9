"""`colocate`."""

from __future__ import annotations

import html
import json
import os
import unicodedata
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from marey import _native
from marey._analysis.palette import colour
from marey._analysis.results import Result
from marey._analysis.trace import Trace, open_unless_open
from marey._common.selection import Steps, checked_steps
from marey._common.words import clean_word
from marey._plan import quantities, schemas
from marey._plan.inputs import Table, is_table, read_table, read_tables
from marey._plan.quantities import Quantity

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
    steps: Steps = None,
) -> Colocation:
    """Each job's speed beside each other job, and with `gpus_per_node` the best way to share the GPUs.

    `sources` are tables with the columns `job`, `partner` and `speed`, and traces of jobs alone: paths, which give the
    jobs their names, or a dictionary by name. `shared` has, by job and partner, a trace of the job beside that partner.
    `jobs` lists those to assign, with any of the columns `gpus`, `memory` and `network_slowdown`.
    """
    speed_tables, solo_runs = _sort_sources(sources)
    shared = shared or {}
    if not isinstance(shared, Mapping) or not all(isinstance(key, tuple) and len(key) == 2 for key in shared):
        raise _native.Error("shared must be a dictionary of traces by job and partner")
    warnings: list[str] = []
    pairs = read_tables("speeds", speed_tables, schemas.PAIRS, warnings)
    for pair in pairs:
        pair["job"] = _job_name(pair["job"])
        pair["partner"] = _job_name(pair["partner"])
    jobs_to_assign = read_table("jobs", jobs, schemas.JOBS, warnings)
    for job in jobs_to_assign:
        job["job"] = _job_name(job["job"])
        if "memory_bytes" in job:
            job["memory_bytes"] = quantities.size_bytes(f"{job['origin']}: memory", job["memory_bytes"])
    limits = {
        "nodes": quantities.optional("the node count", nodes, quantities.whole),
        "gpus_per_node": quantities.optional("the number of GPUs in a node", gpus_per_node, quantities.whole),
        "memory_bytes": quantities.optional("the memory", memory, quantities.size_bytes),
        "bandwidth_bytes_per_second": quantities.optional("the bandwidth", bandwidth, quantities.bytes_per_second),
        "max_slowdown": quantities.optional("the largest slowdown", max_slowdown, quantities.number),
    }
    request = {
        **{key: value for key, value in limits.items() if value is not None},
        "solo": [run.job for run in solo_runs],
        "shared": [[_job_name(job), _job_name(partner)] for job, partner in shared],
        "pairs": pairs,
        "jobs": jobs_to_assign,
        "warnings": warnings,
    }
    step_range = checked_steps(steps)
    traces = [open_unless_open(run.source) for run in solo_runs]
    traces += [open_unless_open(source) for source in shared.values()]
    return Colocation(*_native.colocate([trace._opened for trace in traces], step_range, json.dumps(request)))


class _SoloRun(NamedTuple):
    job: str
    source: Source


def _sort_sources(sources: Any) -> tuple[list[Table], list[_SoloRun]]:
    speed_tables = []
    solo_runs = []
    is_list_of_sources = isinstance(sources, list | tuple) and not _is_rows(sources)
    for source in sources if is_list_of_sources else [sources]:
        if isinstance(source, Mapping):
            solo_runs += [_SoloRun(_job_name(name), run) for name, run in source.items()]
        elif is_table(source):
            speed_tables.append(source)
        elif isinstance(source, str | os.PathLike):
            name = os.path.basename(os.path.abspath(source)).removesuffix(".gz").removesuffix(".json")
            solo_runs.append(_SoloRun(_job_name(name), source))
        else:
            raise _native.Error("give tables, paths of traces, or a dictionary of traces by their jobs' names")
    return speed_tables, solo_runs


def _job_name(name: object) -> str:
    """macOS keeps accents as characters of their own, so a folder's name may differ from the same name in a table."""
    return unicodedata.normalize("NFC", clean_word(name))


def _is_rows(sources: Any) -> bool:
    """Rows have a partner, and dictionaries of traces have the names of jobs."""
    return is_table(sources) and any("partner" in str(title).lower() for title in sources[0])


class Colocation(Result):
    """How jobs slow each other on one GPU, and which should share."""

    def _draw(self, figure: Figure, content: dict[str, Any]) -> None:
        names = [html.escape(job["job"]) for job in content["jobs"]]
        pairs = content["pairs"]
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
        measured = [(pair["job"], pair["partner"]) for pair in pairs if pair["source"] == "measured"]
        assigned = [(job["job"], partner) for job in content["assignment"] for partner in job["partners"]]
        _mark_cells(figure, "measured", measured, symbol="circle", size=4, line_width=0)
        _mark_cells(figure, "assigned", assigned, symbol="square-open", size=13, line_width=2)
        axis = {"type": "category", "dtick": 1, "tickfont_size": 10, "showgrid": False}
        figure.update_layout(
            xaxis={"title": "partner", "range": [-0.5, len(names) - 0.5], **axis},
            yaxis={"title": "job", "range": [len(names) - 0.5, -0.5], **axis},
            legend={"orientation": "h", "y": 1.0, "yanchor": "bottom"},
            height=max(450, 16 * len(names) + 320),
        )


def _mark_cells(figure: Figure, name: str, cells: list[tuple[str, str]], **marker: object) -> None:
    """Each cell is a job and its partner."""
    figure.add_scatter(
        name=name,
        x=[html.escape(partner) for _, partner in cells],
        y=[html.escape(job) for job, _ in cells],
        mode="markers",
        marker={"color": colour("blame"), **marker},
        hoverinfo="skip",
    )
