"""`explain`."""

from __future__ import annotations

from typing import Annotated

import typer

from marey._analysis.explain import explain as explain_kinds
from marey._cli.options import Json
from marey._cli.printing import show


def explain(
    kinds: Annotated[
        list[str] | None,
        typer.Argument(metavar="KIND", help="As `analyze` names it, such as input_pipeline. Default: list them all."),
    ] = None,
    as_json: Json = False,
) -> None:
    """Explain a bottleneck or a straggler's cause, with code before and after the fix."""
    show(explain_kinds(*kinds or []), as_json)
