"""`diff`."""

from __future__ import annotations

from typing import Annotated

import typer

from marey._analysis.diff import diff as diff_runs
from marey._analysis.trace import Trace
from marey._analysis.trace import open as open_trace
from marey._cli.options import Attempt, Engine, Json, Ranks, Steps
from marey._cli.printing import show
from marey._common.selection import parse_ranks
from marey._native import Error

Also = Annotated[list[str] | None, typer.Option(metavar="TRACE", help="Another run of that job. May be repeated.")]
SideSteps = Annotated[str | None, typer.Option(metavar="A:B", help="--steps for that side alone.")]
SideAttempt = Annotated[int | None, typer.Option(metavar="N", help="--attempt for that side alone.")]


def diff(
    before: Annotated[str, typer.Argument(metavar="BEFORE", help="A trace: a folder, a file or a quoted pattern.")],
    after: Annotated[str, typer.Argument(metavar="AFTER", help="The trace to compare with it.")],
    fail_over: Annotated[
        float | None,
        typer.Option(
            metavar="PERCENT",
            help="Exit with 1 if the code made the median or the mean step slower by more than this, "
            "and with 2 if that cannot be told.",
        ),
    ] = None,
    also_before: Also = None,
    also_after: Also = None,
    ranks: Ranks = None,
    steps: Steps = None,
    before_steps: SideSteps = None,
    after_steps: SideSteps = None,
    attempt: Attempt = None,
    before_attempt: SideAttempt = None,
    after_attempt: SideAttempt = None,
    engine: Engine = None,
    as_json: Json = False,
) -> None:
    """Say what changed between two runs, and whether it is more than noise."""

    def open_side(sources: list[str], sides_attempt: int | None) -> list[Trace]:
        chosen = attempt if sides_attempt is None else sides_attempt
        return [open_trace(source, attempt=chosen, engine=engine) for source in sources]

    runs_before = open_side([before, *(also_before or [])], before_attempt)
    runs_after = open_side([after, *(also_after or [])], after_attempt)
    result = diff_runs(
        runs_before[0],
        runs_after[0],
        also_before=runs_before[1:],
        also_after=runs_after[1:],
        fail_over=fail_over,
        ranks=parse_ranks(ranks),
        steps=steps,
        before_steps=before_steps,
        after_steps=after_steps,
    )
    show(result, as_json)
    content = result.to_dict()
    if content["gate"] == "inconclusive":
        raise Error(f"{before} and {after} cannot be gated, because {content['reason']}")
    if content["gate"] == "failed":
        raise typer.Exit(1)
