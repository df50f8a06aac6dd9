"""`analyze`, `stragglers`, `critical-path`, `what-if`, `memory`, `hang` and `summary`."""

from __future__ import annotations

import contextlib
import json
from typing import Annotated

import typer

from marey._analysis import table_plots
from marey._analysis.report import checked_page_file
from marey._analysis.trace import open as open_trace
from marey._cli.options import Attempt, Engine, Json, Ranks, Sources, Steps
from marey._cli.printing import drawing, indented, print_warnings, show
from marey._common.selection import parse_ranks, select
from marey._native import TABLES, Error

_ROWS_IN_TEXT = 20


def analyze(
    trace: Sources,
    shows_all: Annotated[bool, typer.Option("--all", help="Show every bottleneck, and not only the largest.")] = False,
    tokens: Annotated[int | None, typer.Option(metavar="N", help="The tokens of one rank in a step.")] = None,
    attempt: Attempt = None,
    ranks: Ranks = None,
    steps: Steps = None,
    engine: Engine = None,
    as_json: Json = False,
) -> None:
    """Say what to change first, where, and for what gain."""
    opened = open_trace(trace, attempt=attempt, engine=engine)
    show(opened.analyze(all=shows_all, tokens=tokens, ranks=parse_ranks(ranks), steps=steps), as_json)


def stragglers(
    trace: Sources,
    attempt: Attempt = None,
    ranks: Ranks = None,
    steps: Steps = None,
    engine: Engine = None,
    as_json: Json = False,
) -> None:
    """Say which ranks hold the others up, why, and what a fix would gain."""
    opened = open_trace(trace, attempt=attempt, engine=engine)
    show(opened.stragglers(ranks=parse_ranks(ranks), steps=steps), as_json)


def critical_path(
    trace: Sources,
    step: Annotated[int | None, typer.Option(metavar="N", help="Only this step.")] = None,
    attempt: Attempt = None,
    ranks: Ranks = None,
    steps: Steps = None,
    engine: Engine = None,
    as_json: Json = False,
) -> None:
    """Show the chain of work, across ranks, that decided when each step ended."""
    opened = open_trace(trace, attempt=attempt, engine=engine)
    show(opened.critical_path(step=step, ranks=parse_ranks(ranks), steps=steps), as_json)


def what_if(
    trace: Sources,
    fix_rank: Annotated[
        list[str] | None, typer.Option(metavar="LIST", help="Remove the faults of this rank, or of these.")
    ] = None,
    fix: Annotated[
        list[str] | None, typer.Option(metavar="KIND", help="Fix a bottleneck of this kind, as `analyze` would.")
    ] = None,
    scale: Annotated[
        list[str] | None,
        typer.Option(metavar="GLOB=FACTOR", help="Multiply these kernels', spans' or collectives' durations."),
    ] = None,
    remove: Annotated[
        list[str] | None,
        typer.Option(
            metavar="WHAT",
            help="Any of data_loading, gc, synchronisation, recompilation, compilation, checkpoint and evaluation.",
        ),
    ] = None,
    transfer_speed: Annotated[
        float | None, typer.Option(metavar="FACTOR", help="Make transfers this many times as fast.")
    ] = None,
    attempt: Attempt = None,
    ranks: Ranks = None,
    steps: Steps = None,
    engine: Engine = None,
    as_json: Json = False,
) -> None:
    """Predict the step time with a rank fixed, or with other changes."""
    fixed_ranks = parse_ranks(",".join(fix_rank)) if fix_rank else None
    factors = dict(map(_parse_scale, scale or []))
    chosen_ranks = parse_ranks(ranks)
    result = open_trace(trace, attempt=attempt, engine=engine).what_if(
        fix_rank=fixed_ranks,
        fix=",".join(fix or []),
        scale=factors,
        remove=",".join(remove or []),
        transfer_speed=transfer_speed,
        ranks=chosen_ranks,
        steps=steps,
    )
    show(result, as_json)


def memory(
    trace: Sources,
    plot: Annotated[
        str | None, typer.Option(metavar="FILE.html", help="Also draw memory over a step and over the run.")
    ] = None,
    attempt: Attempt = None,
    ranks: Ranks = None,
    steps: Steps = None,
    as_json: Json = False,
) -> None:
    """Say what fills the memory, what leaks, why it ran out, and what would save some."""
    opened = open_trace(trace, attempt=attempt)
    page = None if plot is None else checked_page_file(plot, opened._inputs())
    result = opened.memory(ranks=parse_ranks(ranks), steps=steps)
    with drawing(page, result.plot):
        show(result, as_json)


def hang(
    trace: Sources,
    attempt: Annotated[
        int | None,
        typer.Option(metavar="N", help="Which run in the folder, from 0. Default: the latest that went badly."),
    ] = None,
    as_json: Json = False,
) -> None:
    """Say which ranks a stuck job waits for, from its recording or its Flight Recorder dumps."""
    show(open_trace(trace, attempt=attempt).hang(), as_json)


def summary(
    trace: Sources,
    table: Annotated[str | None, typer.Option(metavar="NAME", help=f"One of: {', '.join(TABLES)}.")] = None,
    by: Annotated[str | None, typer.Option(metavar="KEYS", help="Sum the table by these, such as rank,step.")] = None,
    sort: Annotated[str | None, typer.Option(metavar="COLUMN", help="Order it by this, such as device_ns.")] = None,
    top: Annotated[
        int | None,
        typer.Option(metavar="N", help="The largest N rows of each rank and step. Default: 20; in JSON all."),
    ] = None,
    plot: Annotated[
        str | None, typer.Option(metavar="FILE.html", help="Also draw flops as a roofline, or functions as flames.")
    ] = None,
    attempt: Attempt = None,
    ranks: Ranks = None,
    steps: Steps = None,
    engine: Engine = None,
    as_json: Json = False,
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
    page = None if plot is None else checked_page_file(plot, opened._inputs())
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
