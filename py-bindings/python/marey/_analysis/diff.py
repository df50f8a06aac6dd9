"""What changed between two runs."""

from __future__ import annotations

from collections.abc import Sequence
from numbers import Real
from typing import TYPE_CHECKING, Any

from marey import _native
from marey._analysis.importing import Sources
from marey._analysis.palette import colour
from marey._analysis.results import NS_PER_MS, Result
from marey._analysis.trace import Trace, open_unless_open
from marey._common.selection import Ranks, Steps, checked_ranks, checked_steps

if TYPE_CHECKING:
    from plotly.graph_objects import Figure


def diff(
    before: Trace | Sources,
    after: Trace | Sources,
    *,
    fail_over: float | None = None,
    also_before: Sequence[Trace | Sources] = (),
    also_after: Sequence[Trace | Sources] = (),
    ranks: Ranks = None,
    steps: Steps = None,
    before_steps: Steps = None,
    after_steps: Steps = None,
) -> Diff:
    """Compare two runs, each a `Trace` or anything that `marey.open` takes.

    `also_before` and `also_after` list further runs of the same two jobs, which show how runs differ by chance. `steps`
    selects in all, unless a side has its own. With `fail_over`, a percentage, `passed` is a gate on the median and the
    mean step.
    """
    if fail_over is not None and not isinstance(fail_over, Real):
        raise _native.Error(f"the threshold is {fail_over!r}; it must be a percentage, such as 5")
    steps_before = checked_steps(steps if before_steps is None else before_steps)
    steps_after = checked_steps(steps if after_steps is None else after_steps)
    # A temporary import lasts only as long as its `Trace`, so these are held until the end.
    runs_before = _open_runs(before, also_before)
    runs_after = _open_runs(after, also_after)
    opened_before = [run._opened for run in runs_before]
    opened_after = [run._opened for run in runs_after]
    return Diff(*_native.diff(opened_before, opened_after, checked_ranks(ranks), steps_before, steps_after, fail_over))


def _open_runs(first: Trace | Sources, others: Sequence[Trace | Sources]) -> list[Trace]:
    if isinstance(others, str | bytes) or not isinstance(others, Sequence):
        raise _native.Error(f"further runs must be a list of traces, and {others!r} is not")
    return [open_unless_open(run) for run in (first, *others)]


class Diff(Result):
    """The change in the median and the mean step, and in what a step spends its time on."""

    @property
    def passed(self) -> bool:
        """Whether the gate passed. False if it failed or could not decide."""
        gate: str | None = self.to_dict()["gate"]
        if gate is None:
            raise _native.Error("there is no gate to pass; give `fail_over` a percentage, such as 5")
        return gate == "passed"

    def _draw(self, figure: Figure, content: dict[str, Any]) -> None:
        names = ["median step", "mean step", *(kind["name"] for kind in content["kinds"])]
        for side, grey in ("before", colour("untraced")), ("after", colour("launch")):
            lengths = [content[f"{side}_step_ns"], content[f"{side}_mean_step_ns"]]
            lengths += [kind[f"{side}_ns"] for kind in content["kinds"]]
            figure.add_bar(name=side, x=names, y=[length / NS_PER_MS for length in lengths], marker_color=grey)
        figure.update_layout(yaxis_title="ms a step")
