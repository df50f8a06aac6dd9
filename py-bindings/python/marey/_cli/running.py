"""`watch` and `capture`."""

from __future__ import annotations

import contextlib
import json
import sys
import textwrap
import time
from pathlib import Path

import click

from marey._cli import options
from marey._cli.help import Argument, Command
from marey._cli.printing import indented, print_warnings
from marey._common.bucket_urls import bucket_address
from marey._live.capture import request_capture
from marey._live.watch import watch as watch_folder

_folder = click.argument(
    "folder", cls=Argument, type=click.Path(path_type=Path), metavar="DIR", help="The folder that the job records into."
)


@click.command("watch", cls=Command)
@_folder
@click.option(
    "--wait",
    type=float,
    default=60,
    show_default=True,
    metavar="SECONDS",
    help="How long to wait for a start or a restart.",
)
@click.option("--metrics-port", metavar="[HOST:]PORT", help="Serve metrics for Prometheus. Default host: loopback.")
@click.option("--metrics-file", metavar="FILE.prom", help="Keep them in a file for its node exporter.")
@click.option("--otlp", metavar="URL", help="Push them to an OpenTelemetry collector.")
@options.attempt
@click.option("--json", "as_json", is_flag=True, help="Print each event as a line of JSON.")
def watch(
    folder: Path,
    wait: float,
    metrics_port: str | None,
    metrics_file: str | None,
    otlp: str | None,
    attempt: int | None,
    as_json: bool,
) -> None:
    """Follow a running job, and report a change, a straggler, a leak or a hang."""
    warned: set[str] = set()
    # On a terminal, progress is one line that is written over.
    erase = "\r\x1b[K" if sys.stderr.isatty() else ""
    events = watch_folder(
        folder, attempt=attempt, wait=wait, metrics_port=metrics_port, metrics_file=metrics_file, otlp=otlp
    )
    if bucket_address(folder) is None and not (folder / "processes").is_dir() and wait > 0:
        print(f"Waiting up to {wait:g} s for a job to record there.", file=sys.stderr)
    with contextlib.suppress(KeyboardInterrupt):
        for event in events:
            print(end=erase, file=sys.stderr, flush=True)
            _print_new_warnings(event["warning_details"], warned)
            if as_json:
                print(json.dumps(event), flush=True)
            elif event["kind"] != "progress":
                print(_timestamped(event["text"]), flush=True)
            elif erase:
                print(end=event["text"], file=sys.stderr, flush=True)
    print(end=erase, file=sys.stderr)


def _print_new_warnings(warnings: list[dict[str, str]], warned: set[str]) -> None:
    """The same warning comes back with other numbers, so `warned` holds only the letters of each."""
    by_letters = {}
    for warning in warnings:
        if warning["kind"] != "still_recording":
            by_letters["".join(filter(str.isalpha, warning["text"]))] = warning["text"]
    print_warnings(text for letters, text in by_letters.items() if letters not in warned)
    warned.update(by_letters)


def _timestamped(text: str) -> str:
    """The text after the time of day, with its control characters spelled out. A single line is wrapped."""
    clock = time.strftime("%H:%M:%S ")
    line = clock + "".join(char if char.isprintable() or char == "\n" else ascii(char)[1:-1] for char in text)
    return line if "\n" in line else textwrap.fill(line, 80, subsequent_indent=" " * len(clock))


@click.command("capture", cls=Command)
@_folder
@click.option("--count", "-n", type=int, default=10, show_default=True, metavar="N", help="How many steps.")
@options.as_json
def capture(folder: Path, count: int, as_json: bool) -> None:
    """Have a running job record its next steps in full, on all ranks."""
    steps, wait_ns, wait = request_capture(folder, count)
    if as_json:
        print(indented({"first_step": steps.start, "end_step": steps.stop, "wait_ns": wait_ns, "warnings": []}))
        return
    print(f"Steps {steps.start} to {steps.stop - 1} will be full, and over in about {wait}.")
    print(f"Then analyse them with --steps {steps.start}:{steps.stop}")
