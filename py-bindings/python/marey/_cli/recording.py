"""`record`, `doctor` and `check`."""

from __future__ import annotations

import os
import shutil
import signal
import sys
import tempfile
import textwrap
from pathlib import Path

import click

from marey._analysis.check import check as check_trace
from marey._cli import options
from marey._cli.empty_run import warn_if_nothing_is_recorded
from marey._cli.help import Argument, Command
from marey._cli.printing import indented, print_warnings
from marey._common.bucket_urls import bucket_address
from marey._native import Error
from marey._record import autostart
from marey._record.doctor import doctor as probe_sources
from marey._record.settings import DEFAULT_FULL_BUDGET, DEFAULT_FULL_EVERY, checked_settings, is_disabled, parse_spans


# What follows the job's program is that program's options.
@click.command("record", cls=Command, context_settings={"allow_interspersed_args": False})
@click.argument("command", cls=Argument, nargs=-1, required=True, metavar="-- COMMAND...", help="What starts the job.")
@click.option("--output", "-o", required=True, metavar="DIR", help="The trace's folder, or a bucket's URL.")
@click.option(
    "--detail",
    default="auto",
    show_default=True,
    metavar="auto|full|light|off",
    help="Auto is full for 64 steps and when the job slows down, else light.",
)
@click.option("--steps", metavar="A:B", help="Only steps A to B-1.")
@click.option("--batch-size", type=int, metavar="N", help="Samples per rank and step.")
@click.option(
    "--full-every",
    type=int,
    default=DEFAULT_FULL_EVERY,
    show_default=True,
    metavar="N",
    help="One light step in N also has operators; 0 for none.",
)
@click.option(
    "--full-budget",
    default=DEFAULT_FULL_BUDGET,
    show_default=True,
    metavar="SIZE",
    help="Size per rank at which full drops to light.",
)
@click.option("--graph", is_flag=True, help="Also capture the model's graph, for planning.")
@click.option("--max-size", metavar="SIZE", help="Size per rank past which its oldest detail is deleted.")
@click.option("--spool", metavar="DIR", help="A local folder for the files that are still being written.")
@click.option("--step-on", metavar="TARGET", help="End a step after this annotation or MODULE:FUNCTION.")
@click.option(
    "--span", multiple=True, metavar="KIND=TARGET", help="Count that as data_loading, checkpoint or evaluation."
)
@click.option(
    "--first-step", type=int, default=0, show_default=True, metavar="N", help="Count steps from N, as after a resume."
)
def record(
    command: tuple[str, ...],
    output: str,
    detail: str,
    steps: str | None,
    batch_size: int | None,
    full_every: int,
    full_budget: str,
    graph: bool,
    max_size: str | None,
    spool: str | None,
    step_on: str | None,
    span: tuple[str, ...],
    first_step: int,
) -> None:
    """Run a command and record its ranks, with no change to the script."""
    settings = checked_settings(
        output,
        detail=detail,
        steps=steps,
        batch_size=batch_size,
        full_every=full_every,
        full_budget=full_budget,
        graph=graph,
        max_size=max_size,
        spool=spool,
        step_on=step_on,
        spans=parse_spans(span),
        first_step=first_step,
    )
    environment = dict(os.environ)
    if not is_disabled():
        is_on_disk = bucket_address(settings.folder) is None
        if is_on_disk:
            _require_writable(Path(settings.folder), "-o")
        if settings.spool is not None:
            _require_writable(Path(settings.spool), "--spool")
        environment = autostart.environment_for(settings)
        if is_on_disk and shutil.which(command[0]):
            warn_if_nothing_is_recorded(Path(settings.folder), settings.step_on)
    # Python ignores these two, and the command would inherit that.
    for number in signal.SIGPIPE, signal.SIGXFSZ:
        signal.signal(number, signal.SIG_DFL)
    try:
        # The command takes this process's place, so its signals and its exit code are its own.
        os.execvpe(command[0], command, environment)
    except (OSError, ValueError) as error:
        raise Error(f"cannot run {command[0]!r}: {getattr(error, 'strerror', error)}") from None


def _require_writable(folder: Path, option: str) -> None:
    if sys.platform != "linux":
        raise Error("recording needs Linux")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise Error(f"cannot record into {folder}: {error.strerror}; choose another folder with {option}") from None


@click.command("doctor", cls=Command)
@options.as_json
def doctor(as_json: bool) -> None:
    """Say what can be recorded on this machine, and for the rest why not."""
    report = probe_sources()
    if as_json:
        print(indented(report))
        return
    for name, source in report["sources"].items():
        head = f"{name:<12} {'yes' if source['available'] else 'no':<4}"
        print(textwrap.fill(source["reason"], 80, initial_indent=head, subsequent_indent=" " * len(head)))
    print(textwrap.fill(f"Tested only against a stand-in for the GPU: {'; '.join(report['not_run_on_a_gpu'])}.", 80))
    print_warnings(report["warnings"])


@click.command("check", cls=Command)
@options.trace
@click.option("--repair", is_flag=True, help="First seal what killed processes left behind.")
@options.as_json
def check(trace: tuple[str, ...], repair: bool, as_json: bool) -> None:
    """Validate a trace, and exit with 1 if it is invalid."""
    report = check_trace(trace, repair=repair)
    print_warnings(report["warnings"])
    if as_json:
        print(indented(report))
    else:
        if report["repaired"]:
            print(f"sealed the journals of {len(report['repaired'])} process(es)")
        verdict = "valid" if report["valid"] else "invalid"
        print(f"{verdict}: {report['rows']:,} rows, {report['processes']} process(es), {report['attempts']} attempt(s)")
        for problem in report["problems"]:
            print(f"  {problem}")
    click.get_current_context().exit(0 if report["valid"] else 1)
