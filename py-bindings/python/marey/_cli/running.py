"""`watch` and `capture`."""

from __future__ import annotations

import contextlib
import json
import sys
import textwrap
import time
from pathlib import Path
from typing import Annotated

import typer

from marey._cli.options import Attempt, Json
from marey._cli.printing import indented, print_warnings
from marey._common.bucket_urls import bucket_address
from marey._live.capture import request_capture
from marey._live.watch import watch as watch_folder

Folder = Annotated[Path, typer.Argument(metavar="DIR", help="The folder that the job records into.")]


def watch(
    folder: Folder,
    wait: Annotated[float, typer.Option(metavar="SECONDS", help="How long to wait for a start or a restart.")] = 60,
    metrics_port: Annotated[
        str | None, typer.Option(metavar="[HOST:]PORT", help="Serve metrics for Prometheus. Default host: loopback.")
    ] = None,
    metrics_file: Annotated[
        str | None, typer.Option(metavar="FILE.prom", help="Keep them in a file for its node exporter.")
    ] = None,
    otlp: Annotated[str | None, typer.Option(metavar="URL", help="Push them to an OpenTelemetry collector.")] = None,
    attempt: Attempt = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print each event as a line of JSON.")] = False,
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


def capture(
    folder: Folder,
    count: Annotated[int, typer.Option("--count", "-n", metavar="N", help="How many steps.")] = 10,
    as_json: Json = False,
) -> None:
    """Have a running job record its next steps in full, on all ranks."""
    steps, wait_ns, wait = request_capture(folder, count)
    if as_json:
        print(indented({"first_step": steps.start, "end_step": steps.stop, "wait_ns": wait_ns, "warnings": []}))
        return
    print(f"Steps {steps.start} to {steps.stop - 1} will be full, and over in about {wait}.")
    print(f"Then analyse them with --steps {steps.start}:{steps.stop}")
