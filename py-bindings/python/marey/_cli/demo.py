"""`demo`."""

from __future__ import annotations

import importlib.util
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import click

from marey._analysis.trace import open as open_trace
from marey._cli import options
from marey._cli.help import Command
from marey._cli.printing import show
from marey._common.paths import local_path
from marey._native import Error


@click.command("demo", cls=Command)
@click.option(
    "--output", "-o", type=click.Path(path_type=Path), metavar="DIR", help="Keep the trace and its report here."
)
@options.as_json
def demo(output: Path | None, as_json: bool) -> None:
    """Record a small two-rank training with a planted straggler, and diagnose it."""
    output = None if output is None else Path(local_path(output))
    if importlib.util.find_spec("torch") is None:
        raise Error("the demo trains a model, so it needs PyTorch: pip install torch numpy")
    print("Training a small transformer on two ranks. Rank 1's loader sleeps 50 ms a batch.\n", file=sys.stderr)
    with tempfile.TemporaryDirectory(prefix="marey-demo-") as scratch:
        folder = Path(scratch, "trace") if output is None else output
        _record_job(folder, rendezvous=Path(scratch, "rendezvous"))
        recorded = open_trace(folder)
        show(recorded.analyze(), as_json)
        report = Path(output or tempfile.mkdtemp(prefix="marey-demo-"), "report.html").absolute()
        recorded.report(report)
        print(f"\nSee it in a browser: {report}", file=sys.stderr if as_json else sys.stdout)


def _record_job(folder: Path, rendezvous: Path) -> None:
    job = [sys.executable, "-m", "marey._demo_job", str(rendezvous)]
    command = [sys.executable, "-m", "marey", "record", f"--output={folder}", "--", *job]
    environment = {name: value for name, value in os.environ.items() if name != "MAREY_DISABLE"}
    run = subprocess.run(command, env=environment, stderr=subprocess.PIPE, text=True, errors="replace")
    if run.returncode != 0:
        last_line = run.stderr.strip().rpartition("\n")[2].removeprefix("marey: ")
        raise Error(f"the demo's training failed with exit code {run.returncode}: {last_line}")
