"""`import`."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Annotated

import typer

from marey import _importing, _trace
from marey._cli.recording import Json, print_warnings


def add_commands(app: typer.Typer) -> None:
    app.command("import")(import_)


def import_(
    sources: Annotated[
        list[str], typer.Argument(metavar="SOURCE...", help="Another profiler's files, folders or patterns.")
    ],
    output: Annotated[Path, typer.Option("--output", "-o", metavar="DIR", help="A new or empty folder.")],
    as_json: Json = False,
) -> None:
    """Store another profiler's trace in marey's format, which is smaller and opens at once."""
    folder = output.absolute()  # the import replaces it, and it may be the working directory
    _importing.import_into(sources, str(folder))
    opened = _trace.open(folder)._opened
    ranks, warnings = opened.ranks(), opened.warnings()
    print_warnings(warnings)
    if as_json:
        print(json.dumps({"ranks": ranks, "warnings": warnings}, indent=2))
    else:
        print(f"Imported {len(ranks)} rank{'s' * (len(ranks) != 1)} into {output}.")
