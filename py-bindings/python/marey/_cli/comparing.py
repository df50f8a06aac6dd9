"""`diff`."""

from __future__ import annotations

import click

from marey._analysis.diff import diff as diff_runs
from marey._analysis.trace import Trace
from marey._analysis.trace import open as open_trace
from marey._cli import options
from marey._cli.help import Argument, Command
from marey._cli.printing import show
from marey._common.selection import parse_ranks
from marey._native import Error


@click.command("diff", cls=Command)
@click.argument("before", cls=Argument, metavar="BEFORE", help="A trace: a folder, a file or a quoted pattern.")
@click.argument("after", cls=Argument, metavar="AFTER", help="The trace to compare with it.")
@click.option(
    "--fail-over",
    type=float,
    metavar="PERCENT",
    help="Exit with 1 if the code made the median or the mean step slower by more than this, "
    "and with 2 if that cannot be told.",
)
@click.option("--also-before", multiple=True, metavar="TRACE", help="Another run of that job. May be repeated.")
@click.option("--also-after", multiple=True, metavar="TRACE", help="Another run of that job. May be repeated.")
@options.ranks
@options.steps
@click.option("--before-steps", metavar="A:B", help="--steps for that side alone.")
@click.option("--after-steps", metavar="A:B", help="--steps for that side alone.")
@options.attempt
@click.option("--before-attempt", type=int, metavar="N", help="--attempt for that side alone.")
@click.option("--after-attempt", type=int, metavar="N", help="--attempt for that side alone.")
@options.engine
@options.as_json
def diff(
    before: str,
    after: str,
    fail_over: float | None,
    also_before: tuple[str, ...],
    also_after: tuple[str, ...],
    ranks: str | None,
    steps: str | None,
    before_steps: str | None,
    after_steps: str | None,
    attempt: int | None,
    before_attempt: int | None,
    after_attempt: int | None,
    engine: str | None,
    as_json: bool,
) -> None:
    """Say what changed between two runs, and whether it is more than noise."""

    def open_side(sources: list[str], sides_attempt: int | None) -> list[Trace]:
        chosen = attempt if sides_attempt is None else sides_attempt
        return [open_trace(source, attempt=chosen, engine=engine) for source in sources]

    runs_before = open_side([before, *also_before], before_attempt)
    runs_after = open_side([after, *also_after], after_attempt)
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
        click.get_current_context().exit(1)
