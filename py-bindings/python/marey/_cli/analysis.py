"""`analyze`, `stragglers`, `critical-path`, `what-if`, `hang`, `summary` and `demo`."""

from __future__ import annotations

import contextlib
import importlib.util
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Annotated

import typer

from marey._analysis import trace as _trace
from marey._cli.shared import Attempt, Engine, Json, Ranks, Sources, Steps, parse_ranks, print_warnings, show
from marey._common import files as _files
from marey._native import TABLES, Error


def add_commands(app: typer.Typer) -> None:
    for command in analyze, stragglers, critical_path, what_if, hang, summary, demo:
        app.command()(command)


def analyze(
    trace: Sources,
    attempt: Attempt = None,
    ranks: Ranks = None,
    steps: Steps = None,
    engine: Engine = None,
    as_json: Json = False,
) -> None:
    """Give the whole diagnosis on one screen."""
    show(_trace.open(trace, attempt=attempt, engine=engine).analyze(ranks=parse_ranks(ranks), steps=steps), as_json)


def stragglers(
    trace: Sources,
    attempt: Attempt = None,
    ranks: Ranks = None,
    steps: Steps = None,
    engine: Engine = None,
    as_json: Json = False,
) -> None:
    """Say which ranks hold the others up, why, and what a fix would gain."""
    show(_trace.open(trace, attempt=attempt, engine=engine).stragglers(ranks=parse_ranks(ranks), steps=steps), as_json)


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
    show(
        _trace.open(trace, attempt=attempt, engine=engine).critical_path(
            step=step, ranks=parse_ranks(ranks), steps=steps
        ),
        as_json,
    )


def what_if(
    trace: Sources,
    fix_rank: Annotated[
        list[str] | None, typer.Option(metavar="LIST", help="Remove the faults of this rank, or of these.")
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
    fixed = parse_ranks(",".join(fix_rank)) if fix_rank else None
    factors, removed, chosen = dict(map(_parse_scale, scale or [])), ",".join(remove or []), parse_ranks(ranks)
    result = _trace.open(trace, attempt=attempt, engine=engine).what_if(
        fix_rank=fixed, scale=factors, remove=removed, transfer_speed=transfer_speed, ranks=chosen, steps=steps
    )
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
    show(_trace.open(trace, attempt=attempt).hang(), as_json)


def summary(
    trace: Sources,
    table: Annotated[str | None, typer.Option(metavar="NAME", help=f"One of: {', '.join(TABLES)}.")] = None,
    by: Annotated[str | None, typer.Option(metavar="KEYS", help="Sum the table by these, such as rank,step.")] = None,
    sort: Annotated[str | None, typer.Option(metavar="COLUMN", help="Order it by this, such as device_ns.")] = None,
    top: Annotated[
        int | None,
        typer.Option(metavar="N", help="The largest N rows of each rank and step. Default: 20; in JSON all."),
    ] = None,
    attempt: Attempt = None,
    ranks: Ranks = None,
    steps: Steps = None,
    engine: Engine = None,
    as_json: Json = False,
) -> None:
    """List each rank's steps and GPU totals, or one table of where time or memory goes."""
    if table is None:
        if (by, sort, top) != (None, None, None):
            raise Error(f"--by, --sort and --top need --table, with one of: {', '.join(TABLES)}")
        show(_trace.open(trace, attempt=attempt, engine=engine).summary(ranks=parse_ranks(ranks), steps=steps), as_json)
        return
    top = 20 if top is None and not as_json else top
    found = _trace.open(trace, attempt=attempt, engine=engine)._summary_table(
        table, by, sort, top, parse_ranks(ranks), steps
    )
    print_warnings(found.warnings())
    print(json.dumps(json.loads(found.json()), indent=2) if as_json else found.text().rstrip("\n"))


def demo(
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="DIR", help="Keep the trace and its report here.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Record a small two-rank training with a planted straggler, and diagnose it."""
    output = None if output is None else Path(_files.local_path(output))
    if importlib.util.find_spec("torch") is None:
        raise Error("the demo trains a model, so it needs PyTorch: pip install torch numpy")
    print("Training a small transformer on two ranks. Rank 1's loader sleeps 50 ms a batch.\n", file=sys.stderr)
    with tempfile.TemporaryDirectory(prefix="marey-demo-") as scratch:
        folder = Path(scratch, "trace") if output is None else output
        job = [sys.executable, "-m", "marey._cli.demo_job", os.path.join(scratch, "rendezvous")]
        environment = {name: value for name, value in os.environ.items() if name != "MAREY_DISABLE"}
        command = [sys.executable, "-m", "marey", "record", f"--output={folder}", "--", *job]
        run = subprocess.run(command, env=environment, stderr=subprocess.PIPE, text=True, errors="replace")
        if run.returncode != 0:
            last_words = run.stderr.strip().rpartition("\n")[2].removeprefix("marey: ")
            raise Error(f"the demo's training failed with exit code {run.returncode}: {last_words}")
        recorded = _trace.open(folder)
        show(recorded.analyze(), as_json)
        report = Path(output or tempfile.mkdtemp(prefix="marey-demo-"), "report.html").absolute()
        recorded.report(report)
        print(f"\nSee it in a browser: {report}", file=sys.stderr if as_json else sys.stdout)


def _parse_scale(text: str) -> tuple[str, float]:
    pattern, _, factor = text.rpartition("=")
    with contextlib.suppress(ValueError):
        if pattern:
            return pattern, float(factor)
    raise Error(f"{text!r} is no pattern with a factor; write it like '*gemm*=0.5'")
