"""`diff`."""

from __future__ import annotations

from typing import Annotated

import typer

from marey._analysis import diff as _diff
from marey._analysis import trace as _trace
from marey._cli.shared import Attempt, Engine, Json, Ranks, Steps, parse_ranks, show
from marey._native import Error

Also = Annotated[list[str] | None, typer.Option(metavar="TRACE", help="Another run of that job. May be repeated.")]
OwnSteps = Annotated[str | None, typer.Option(metavar="A:B", help="--steps for that side alone.")]
OwnAttempt = Annotated[int | None, typer.Option(metavar="N", help="--attempt for that side alone.")]


def add_commands(app: typer.Typer) -> None:
    app.command()(diff)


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
    before_steps: OwnSteps = None,
    after_steps: OwnSteps = None,
    attempt: Attempt = None,
    before_attempt: OwnAttempt = None,
    after_attempt: OwnAttempt = None,
    engine: Engine = None,
    as_json: Json = False,
) -> None:
    """Say what changed between two runs, and whether it is more than noise."""
    first, second = (
        [_trace.open(run, attempt=attempt if own is None else own, engine=engine) for run in (trace, *(others or []))]
        for trace, others, own in ((before, also_before, before_attempt), (after, also_after, after_attempt))
    )
    result = _diff.diff(
        first[0],
        second[0],
        also_before=first[1:],
        also_after=second[1:],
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
