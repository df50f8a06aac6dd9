"""What the analyses return. The figures and the words are computed in Rust; these classes only present them."""

from __future__ import annotations

import html
import json
from typing import TYPE_CHECKING, Any, NamedTuple

from marey._analysis.palette import KINDS, colour

if TYPE_CHECKING:
    from plotly.graph_objects import Figure

    from marey import _native

NS_PER_MS = 1e6


class Result:
    """An analysis of a trace. `print` gives the command's text, and `to_dict` its JSON."""

    def __init__(self, as_json: str, text: str) -> None:
        self._json = as_json
        self._text = text

    def to_dict(self) -> dict[str, Any]:
        """What the command prints with `--json`."""
        content: dict[str, Any] = json.loads(self._json)
        return content

    @property
    def warnings(self) -> list[str]:
        """What to know before trusting the result: missing ranks, dropped events, a recording cut short."""
        warnings: list[str] = self.to_dict()["warnings"]
        return warnings

    def plot(self) -> Figure:
        """The result as a plotly figure."""
        from plotly.graph_objects import Figure

        figure = Figure(layout={"template": "plotly_white"})
        self._draw(figure, self.to_dict())
        return figure

    def _draw(self, figure: Figure, content: dict[str, Any]) -> None:
        raise NotImplementedError

    def __str__(self) -> str:
        return "\n".join([self._text.rstrip("\n"), *(f"warning: {warning}" for warning in self.warnings)])

    __repr__ = __str__

    def _repr_html_(self) -> str:
        return f'<pre style="white-space: pre-wrap">{html.escape(str(self))}</pre>'


class Summary(Result):
    """Each rank's steps and device totals."""

    def _draw(self, figure: Figure, content: dict[str, Any]) -> None:
        if any(rank["kernel_count"] for rank in content["ranks"]):
            series = [
                _Series("compute_ns", "compute", colour("compute")),
                _Series("comm_ns", "communication", colour("transfer")),
                _Series("overlap_ns", "overlap", colour("launch")),
            ]
        else:
            series = [_Series("median_step_ns", "median step", colour("launch"))]
        _bars_by_rank(figure, content["ranks"], series, "ms")


class CriticalPath(Result):
    """The chain of work that decided when each step ended."""

    def __init__(self, path: _native.CriticalPath) -> None:
        # The JSON may take far longer to make than the text, so it waits until it is asked for.
        self._path = path
        self._text = path.text()

    def to_dict(self) -> dict[str, Any]:
        content: dict[str, Any] = json.loads(self._path.json())
        return content

    @property
    def warnings(self) -> list[str]:
        return self._path.warnings()

    def _draw(self, figure: Figure, content: dict[str, Any]) -> None:
        steps = [step for step in content["steps"] if not step["warm_up"]]
        by_kind: dict[str, list[dict[str, Any]]] = {}
        for step in steps:
            for segment in step["segments"]:
                by_kind.setdefault(segment["kind"], []).append(segment)
        for kind, segments in sorted(by_kind.items()):
            figure.add_bar(
                name=KINDS[kind].words,
                marker_color=colour(kind),
                orientation="h",
                y=[f"rank {segment['rank']}" for segment in segments],
                base=[segment["start_ns"] / NS_PER_MS for segment in segments],
                x=[(segment["end_ns"] - segment["start_ns"]) / NS_PER_MS for segment in segments],
                # plotly reads tags in hover text.
                hovertext=[html.escape(segment["name"]) for segment in segments],
                marker_line_width=0,
            )
        figure.update_layout(title="Critical path", barmode="overlay", xaxis_title="ms since the first step began")


class Stragglers(Result):
    """Whether some ranks hold the others up, why, and what fixing them would gain."""

    def _draw(self, figure: Figure, content: dict[str, Any]) -> None:
        series = [
            _Series("wait_ns", "waits for others", colour("waiting")),
            _Series("blame_ns", "keeps others waiting, summed over them", colour("blame")),
        ]
        _bars_by_rank(figure, content["ranks"], series, "ms a step")
        figure.update_layout(title=f"Verdict: {content['verdict']}")


class Analysis(Stragglers):
    """The verdict on stragglers, and where a step's time goes."""


class WhatIf(Result):
    """The step time that a replay with some changes predicts."""

    def _draw(self, figure: Figure, content: dict[str, Any]) -> None:
        cases = ["measured", "predicted"]
        step_ms = [content[f"{case}_step_ns"] / NS_PER_MS for case in cases]
        figure.add_bar(x=cases, y=step_ms, marker_color=colour("launch"))
        figure.update_layout(yaxis_title="median step, ms")


class Hang(Result):
    """Whether the job hung, and the ranks at the root of the waiting."""

    def _draw(self, figure: Figure, content: dict[str, Any]) -> None:
        roles = dict.fromkeys(content["suspects"], "suspect") | dict.fromkeys(content["culprits"], "culprit")
        for role, kind in ("culprit", "blame"), ("suspect", "stall"), ("other", "host"):
            ranks = [rank for rank in content["ranks"] if roles.get(rank["rank"], "other") == role]
            figure.add_scatter(
                name=role,
                mode="markers",
                marker_color=colour(kind),
                x=[rank["rank"] for rank in ranks],
                y=[rank["state"] for rank in ranks],
                hovertext=[html.escape(rank["text"]) for rank in ranks],
            )
        figure.update_layout(title=f"Verdict: {content['verdict']}", xaxis_title="rank")


class _Series(NamedTuple):
    # Of a time in each rank's JSON.
    key: str
    name: str
    colour: str


def _bars_by_rank(figure: Figure, ranks: list[dict[str, Any]], all_series: list[_Series], unit: str) -> None:
    for series in all_series:
        heights = [None if rank[series.key] is None else rank[series.key] / NS_PER_MS for rank in ranks]
        figure.add_bar(name=series.name, x=[rank["rank"] for rank in ranks], y=heights, marker_color=series.colour)
    figure.update_layout(xaxis={"title": "rank", "type": "category"}, yaxis_title=unit, showlegend=True)
