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

from marey import _native
from marey._cli.shared import Attempt, Json, print_warnings
from marey._live import watch as _running

Folder = Annotated[Path, typer.Argument(metavar="DIR", help="The folder that the job records into.")]


def add_commands(app: typer.Typer) -> None:
    app.command()(watch)
    app.command()(capture)


def watch(
    folder: Folder,
    wait: Annotated[float, typer.Option(metavar="SECONDS", help="How long to wait for a start or a restart.")] = 60,
    attempt: Attempt = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print each event as a line of JSON.")] = False,
) -> None:
    """Follow a running job, and report a change, a straggler or a hang."""
    warned: set[str] = set()
    erase = "\r\x1b[K" if sys.stderr.isatty() else ""
    events = _running.watch(folder, attempt=attempt, wait=wait)
    if not (folder / "processes").is_dir() and wait > 0:
        print(f"Waiting up to {wait:g} s for a job to record there.", file=sys.stderr)
    with contextlib.suppress(KeyboardInterrupt):
        for event in events:
            print(end=erase, file=sys.stderr, flush=True)
            # The same warning comes back with other numbers.
            lines = [it["text"] for it in event["warning_details"] if it["kind"] != "still_recording"]
            fresh = {"".join(filter(str.isalpha, line)): line for line in lines}
            print_warnings([line for key, line in fresh.items() if key not in warned])
            warned.update(fresh)
            if as_json:
                print(json.dumps(event), flush=True)
            elif event["kind"] != "progress":
                text = f"{time.strftime('%H:%M:%S')} {event['text']}"
                text = "".join(char if char.isprintable() or char == "\n" else ascii(char)[1:-1] for char in text)
                print(text if "\n" in text else textwrap.fill(text, 80, subsequent_indent=" " * 9), flush=True)
            elif erase:
                print(end=event["text"], file=sys.stderr, flush=True)
    print(end=erase, file=sys.stderr)


def capture(
    folder: Folder,
    count: Annotated[int, typer.Option("--count", "-n", metavar="N", help="How many steps.")] = 10,
    as_json: Json = False,
) -> None:
    """Have a running job record its next steps in full, on all ranks."""
    steps, wait_ns = _running.request_capture(folder, count)
    if as_json:
        print(
            json.dumps(
                {"first_step": steps.start, "end_step": steps.stop, "wait_ns": wait_ns, "warnings": []}, indent=2
            )
        )
    else:
        print(
            f"Steps {steps.start} to {steps.stop - 1} will be full, and over in about {_native.time_in_words(wait_ns)}."
        )
        print(f"Then analyse them with --steps {steps.start}:{steps.stop}")
