"""`analyze`, `stragglers`, `critical-path`, `what-if`, `memory`, `hang` and `summary`."""

from __future__ import annotations

import contextlib
import json

import click

from marey._analysis import table_plots
from marey._analysis.trace import open as open_trace
from marey._cli import options
from marey._cli.help import Command
from marey._cli.printing import drawing, indented, print_warnings, show
from marey._common import outputs
from marey._common.selection import parse_ranks, select
from marey._native import TABLES, Error

_ROWS_IN_TEXT = 20


@click.command("analyze", cls=Command)
@options.trace
@click.option("--all", "shows_all", is_flag=True, help="Show every bottleneck, and not only the largest.")
@click.option("--tokens", type=int, metavar="N", help="The tokens of one rank in a step.")
@options.attempt
@options.ranks
@options.steps
@options.engine
@options.as_json
def analyze(
    trace: tuple[str, ...],
    shows_all: bool,
    tokens: int | None,
    attempt: int | None,
    ranks: str | None,
    steps: str | None,
    engine: str | None,
    as_json: bool,
) -> None:
    """Say what to change first, where, and for what gain."""
    opened = open_trace(trace, attempt=attempt, engine=engine)
    show(opened.analyze(all=shows_all, tokens=tokens, ranks=parse_ranks(ranks), steps=steps), as_json)


@click.command("stragglers", cls=Command)
@options.trace
@options.attempt
@options.ranks
@options.steps
@options.engine
@options.as_json
def stragglers(
    trace: tuple[str, ...], attempt: int | None, ranks: str | None, steps: str | None, engine: str | None, as_json: bool
) -> None:
    """Say which ranks hold the others up, why, and what a fix would gain."""
    opened = open_trace(trace, attempt=attempt, engine=engine)
    show(opened.stragglers(ranks=parse_ranks(ranks), steps=steps), as_json)


@click.command("critical-path", cls=Command)
@options.trace
@click.option("--step", type=int, metavar="N", help="Only this step.")
@options.attempt
@options.ranks
@options.steps
@options.engine
@options.as_json
def critical_path(
    trace: tuple[str, ...],
    step: int | None,
    attempt: int | None,
    ranks: str | None,
    steps: str | None,
    engine: str | None,
    as_json: bool,
) -> None:
    """Show the chain of work, across ranks, that decided when each step ended."""
    opened = open_trace(trace, attempt=attempt, engine=engine)
    show(opened.critical_path(step=step, ranks=parse_ranks(ranks), steps=steps), as_json)


@click.command("what-if", cls=Command)
@options.trace
@click.option("--fix-rank", multiple=True, metavar="LIST", help="Remove the faults of this rank, or of these.")
@click.option("--fix", multiple=True, metavar="KIND", help="Fix a bottleneck of this kind, as `analyze` would.")
@click.option(
    "--scale", multiple=True, metavar="GLOB=FACTOR", help="Multiply these kernels', spans' or collectives' durations."
)
@click.option(
    "--remove",
    multiple=True,
    metavar="WHAT",
    help="Any of data_loading, gc, synchronisation, recompilation, compilation, checkpoint and evaluation.",
)
@click.option("--transfer-speed", type=float, metavar="FACTOR", help="Make transfers this many times as fast.")
@options.attempt
@options.ranks
@options.steps
@options.engine
@options.as_json
def what_if(
    trace: tuple[str, ...],
    fix_rank: tuple[str, ...],
    fix: tuple[str, ...],
    scale: tuple[str, ...],
    remove: tuple[str, ...],
    transfer_speed: float | None,
    attempt: int | None,
    ranks: str | None,
    steps: str | None,
    engine: str | None,
    as_json: bool,
) -> None:
    """Predict the step time with a rank fixed, or with other changes."""
    fixed_ranks = parse_ranks(",".join(fix_rank)) if fix_rank else None
    factors = dict(map(_parse_scale, scale))
    chosen_ranks = parse_ranks(ranks)
    result = open_trace(trace, attempt=attempt, engine=engine).what_if(
        fix_rank=fixed_ranks,
        fix=",".join(fix),
        scale=factors,
        remove=",".join(remove),
        transfer_speed=transfer_speed,
        ranks=chosen_ranks,
        steps=steps,
    )
    show(result, as_json)


@click.command("memory", cls=Command)
@options.trace
@click.option("--plot", metavar="FILE.html", help="Also draw memory over a step and over the run.")
@options.attempt
@options.ranks
@options.steps
@options.as_json
def memory(
    trace: tuple[str, ...], plot: str | None, attempt: int | None, ranks: str | None, steps: str | None, as_json: bool
) -> None:
    """Say what fills the memory, what leaks, why it ran out, and what would save some."""
    opened = open_trace(trace, attempt=attempt)
    page = None if plot is None else outputs.checked_page_file(plot, opened._inputs())
    result = opened.memory(ranks=parse_ranks(ranks), steps=steps)
    with drawing(page, result.plot):
        show(result, as_json)


@click.command("hang", cls=Command)
@options.trace
@click.option(
    "--attempt", type=int, metavar="N", help="Which run in the folder, from 0. Default: the latest that went badly."
)
@options.as_json
def hang(trace: tuple[str, ...], attempt: int | None, as_json: bool) -> None:
    """Say which ranks a stuck job waits for, from its recording or its Flight Recorder dumps."""
    show(open_trace(trace, attempt=attempt).hang(), as_json)


@click.command("summary", cls=Command)
@options.trace
@click.option("--table", metavar="NAME", help=f"One of: {', '.join(TABLES)}.")
@click.option("--by", metavar="KEYS", help="Sum the table by these, such as rank,step.")
@click.option("--sort", metavar="COLUMN", help="Order it by this, such as device_ns.")
@click.option(
    "--top", type=int, metavar="N", help="The largest N rows of each rank and step. Default: 20; in JSON all."
)
@click.option("--plot", metavar="FILE.html", help="Also draw flops as a roofline, or functions as flames.")
@options.attempt
@options.ranks
@options.steps
@options.engine
@options.as_json
def summary(
    trace: tuple[str, ...],
    table: str | None,
    by: str | None,
    sort: str | None,
    top: int | None,
    plot: str | None,
    attempt: int | None,
    ranks: str | None,
    steps: str | None,
    engine: str | None,
    as_json: bool,
) -> None:
    """List each rank's steps and GPU totals, or one table of where time or memory goes."""
    if table is None and (by, sort, top, plot) != (None, None, None, None):
        raise Error(f"--by, --sort, --top and --plot need --table, with one of: {', '.join(TABLES)}")
    opened = open_trace(trace, attempt=attempt, engine=engine)
    if table is None:
        show(opened.summary(ranks=parse_ranks(ranks), steps=steps), as_json)
        return
    if top is None and not as_json:
        top = _ROWS_IN_TEXT
    page = None if plot is None else outputs.checked_page_file(plot, opened._inputs())
    found = opened._summary_table(table, by, sort, top, parse_ranks(ranks), steps)
    print_warnings(found.warnings())
    with drawing(page, lambda: table_plots.draw(opened._opened, select(parse_ranks(ranks), steps), table)[0]):
        print(indented(json.loads(found.json())) if as_json else found.text().rstrip("\n"))


def _parse_scale(text: str) -> tuple[str, float]:
    pattern, _, factor = text.rpartition("=")
    with contextlib.suppress(ValueError):
        if pattern:
            return pattern, float(factor)
    raise Error(f"{text!r} is no pattern with a factor; write it like '*gemm*=0.5'")
