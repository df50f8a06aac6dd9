"""The result of `marey memory`, and its plot."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from marey._analysis.palette import MEMORY, colour
from marey._analysis.results import NS_PER_MS, Result

if TYPE_CHECKING:
    from plotly.graph_objects import Figure


class Memory(Result):
    """What fills each rank's memory, what grows, why it ran out, and what would save some."""

    def _draw(self, figure: Figure, content: dict[str, Any]) -> None:
        over_step, over_run = content["over_step"], content["over_run"]
        titles = ["The step of the peak"] * bool(over_step) + ["At the end of each step"] * bool(over_run)
        figure.set_subplots(rows=max(len(titles), 1), subplot_titles=titles, vertical_spacing=0.18)
        if over_step:
            for category, sizes in over_step["bytes"].items():
                name, kind = MEMORY[category]
                line = {"color": colour(kind), "width": 0, "shape": "hv"}
                times = [time / NS_PER_MS for time in over_step["times_ns"]]
                figure.add_scatter(
                    name=name, x=times, y=sizes, stackgroup="held", line=line, fillcolor=colour(kind), row=1, col=1
                )
            figure.update_xaxes(title="ms", row=1, col=1)
        if over_run:
            for pool, points in over_run["bytes"].items():
                name, kind = MEMORY[pool]
                steps, sizes = zip(*points, strict=True)
                figure.add_scatter(name=name, x=steps, y=sizes, line_color=colour(kind), row=len(titles), col=1)
            figure.update_xaxes(title="step", row=len(titles), col=1)
        figure.update_yaxes(tickformat="~s", ticksuffix="B", rangemode="tozero")
        figure.update_layout(title=f"Memory of rank {content['shown_rank']}", height=150 + 300 * len(titles))
