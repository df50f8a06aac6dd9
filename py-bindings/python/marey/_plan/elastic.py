"""`elastic`."""

from __future__ import annotations

import json
from typing import TYPE_CHECKING, Any

from marey import _native
from marey._analysis.palette import colour
from marey._analysis.results import Result
from marey._common.selection import Steps, checked_steps
from marey._plan import quantities, schemas
from marey._plan.inputs import Table, Traces, open_traces, read_table
from marey._plan.quantities import Counts, Quantities, Quantity

if TYPE_CHECKING:
    from plotly.graph_objects import Figure


def elastic(
    traces: Traces,
    *,
    global_batch: int,
    memory: Quantities = None,
    max_batch_size: Counts = None,
    schedule: Table | None = None,
    steps_left: int | None = None,
    restart_cost: Quantity | None = None,
    bandwidth: Quantity | None = None,
    recorded_batch_size: Counts = None,
    steps: Steps = None,
) -> ElasticPlan:
    """Share a global batch among unequal ranks so that a step ends soonest. Traces at two batch sizes are best.

    `memory` and `max_batch_size` limit one pass, with a value for all ranks or one for each. A `schedule` has the
    columns `time_s`, `event` (join or leave), `rank` and perhaps `like`, `memory` and `max_batch_size`. It needs
    `steps_left` and `restart_cost`. `bandwidth` is that between nodes, for ranks that join on a second one.
    """
    warnings: list[str] = []
    request = {
        "global_batch": quantities.whole("the global batch", global_batch),
        "memory_bytes": quantities.several("the memory", memory, quantities.size_bytes),
        "max_batch_sizes": quantities.several("the largest batch size", max_batch_size, quantities.whole),
        "recorded_batch_sizes": quantities.several("the recorded batch size", recorded_batch_size, quantities.whole),
        "schedule": read_table("schedule", schedule, schemas.EVENTS, warnings),
        "steps_left": quantities.optional("the number of steps left", steps_left, quantities.whole),
        "restart_ns": quantities.optional("the restart cost", restart_cost, quantities.nanoseconds),
        "bandwidth_bytes_per_second": quantities.optional("the bandwidth", bandwidth, quantities.bytes_per_second),
        "warnings": warnings,
    }
    step_range = checked_steps(steps)
    runs = open_traces(traces)
    return ElasticPlan(*_native.elastic([run._opened for run in runs], step_range, json.dumps(request)))


class ElasticPlan(Result):
    """Each rank's share of the global batch. `marey.ElasticSampler` carries it out."""

    @property
    def batch_sizes(self) -> list[int]:
        """By rank, its samples in a step. Zero for a rank that is better left out."""
        return list(self.to_dict()["batch_sizes"])

    @property
    def accumulation(self) -> list[int]:
        """By rank, the passes that those samples are spread over."""
        return list(self.to_dict()["accumulation"])

    def _draw(self, figure: Figure, content: dict[str, Any]) -> None:
        if not content["resizes"]:
            figure.add_bar(y=content["batch_sizes"], marker_color=colour("compute"))
            figure.update_layout(xaxis={"title": "rank", "type": "category"}, yaxis_title="samples a step")
            return
        # Each period adds a point where its steps begin, after any restart, and one where they end.
        seconds = [0.0]
        done = [0]
        for period in content["periods"]:
            start_ns = period["end_ns"] - period["steps"] * period["predicted_step_ns"]
            seconds += [start_ns / 1e9, period["end_ns"] / 1e9]
            done += [done[-1], done[-1] + period["steps"]]
        figure.add_scatter(x=seconds, y=done, line_color=colour("compute"))
        for resize in content["resizes"]:
            words = "restart" if resize["pays"] else "no restart"
            figure.add_vline(x=resize["time_ns"] / 1e9, line_dash="dot", annotation_text=words)
        figure.update_layout(xaxis_title="seconds from now", yaxis_title="steps done")
