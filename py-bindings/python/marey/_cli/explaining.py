"""`explain`."""

from __future__ import annotations

import click

from marey._analysis.explain import explain as explain_kinds
from marey._cli import options
from marey._cli.help import Argument, Command
from marey._cli.printing import show


@click.command("explain", cls=Command)
@click.argument(
    "kinds",
    cls=Argument,
    nargs=-1,
    metavar="[KIND...]",
    help="As `analyze` names it, such as input_pipeline. Default: list them all.",
)
@options.as_json
def explain(kinds: tuple[str, ...], as_json: bool) -> None:
    """Explain a bottleneck or a straggler's cause, with code before and after the fix."""
    show(explain_kinds(*kinds), as_json)
