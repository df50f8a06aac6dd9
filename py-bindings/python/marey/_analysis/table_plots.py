"""The summary's tables that can be drawn: `flops` as a roofline, and `functions` as a flame graph."""

from __future__ import annotations

import html
import json
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

from marey import _native
from marey._analysis.palette import colour
from marey._common.selection import Selection

if TYPE_CHECKING:
    from plotly.graph_objects import Figure

_Rows = list[dict[str, Any]]

_MOST_OPERATORS = 30
# A narrower frame of a flame graph could not be seen.
_LEAST_SHARE = 0.001


def draw(trace: _native.Trace, selection: Selection, name: str) -> tuple[Figure, list[str]]:
    """The figure, and the table's warnings."""
    from plotly.graph_objects import Figure

    plot = _PLOTS.get(name)
    if plot is None:
        raise _native.Error(f"the table {name!r} has no plot; those that have one are {' and '.join(_PLOTS)}")
    table = _native.SummaryTable(trace, selection, name, plot.keys, None, None)
    figure = Figure(layout={"template": "plotly_white"})
    plot.draw(figure, json.loads(table.json())["rows"])
    return figure, table.warnings()


def _draw_roofline(figure: Figure, rows: _Rows) -> None:
    rows = [row for row in rows if row["roof_share"] and row["flops_per_byte"]][:_MOST_OPERATORS]
    if not rows:
        raise _native.Error("a roofline needs operators with shapes that ran on a GPU whose ratings marey knows")
    intensities = [row["flops_per_byte"] for row in rows]
    bandwidth = max(row["peak_bytes_per_second"] for row in rows)
    # There is one roof for each precision.
    for peak in sorted({float(f"{row['peak_flops_per_second']:.3g}") for row in rows}, reverse=True):
        ridge = peak / bandwidth
        corners = [min(*intensities, ridge) / 2, ridge, max(*intensities, ridge) * 2]
        figure.add_scatter(
            name=f"roof at {peak / 1e12:g} TFLOP/s",
            mode="lines",
            line_color=colour("launch"),
            x=corners,
            y=[min(peak, intensity * bandwidth) / 1e12 for intensity in corners],
        )
    longest = max(row["total_ns"] for row in rows)
    figure.add_scatter(
        name="operators, sized by their time",
        mode="markers",
        marker={"color": colour("compute"), "size": [6 + 24 * (row["total_ns"] / longest) ** 0.5 for row in rows]},
        x=intensities,
        y=[row["flops_per_second"] / 1e12 for row in rows],
        # plotly reads tags in hover text.
        hovertext=[html.escape(f"{row['name']} {row['shapes']}: {row['roof_share']:.0%} of its roof") for row in rows],
    )
    figure.update_layout(
        title="Roofline", xaxis={"title": "FLOPs a byte", "type": "log"}, yaxis={"title": "TFLOP/s", "type": "log"}
    )


def _draw_flame_graph(figure: Figure, rows: _Rows) -> None:
    whole = sum(row["self_ns"] for row in rows)
    if not whole:
        raise _native.Error("a flame graph needs Python's stacks; record with marey, or profile with with_stack=True")
    rows = [row for row in rows if row["total_ns"] >= whole * _LEAST_SHARE]
    ids = {tuple(row["stack"]): str(position) for position, row in enumerate(rows)}
    figure.add_icicle(
        ids=list(ids.values()),
        parents=[ids.get(stack[:-1], "") for stack in ids],
        labels=[html.escape(stack[-1]) for stack in ids],
        values=[row["total_ns"] for row in rows],
        hovertext=[f"{row['total_ns'] / 1e6:,.1f} ms, {row['total_ns'] / whole:.1%}" for row in rows],
        hoverinfo="label+text",
        branchvalues="total",
        tiling={"orientation": "v"},
    )
    figure.update_layout(title="Python's stacks, outermost first", height=200 + 18 * max(map(len, ids)))


class _Plot(NamedTuple):
    keys: list[str]
    draw: Callable[[Figure, _Rows], None]


_PLOTS = {"flops": _Plot(["name", "shapes", "dtype"], _draw_roofline), "functions": _Plot(["stack"], _draw_flame_graph)}
