"""The options that commands have in common."""

from __future__ import annotations

from typing import Annotated

import typer

Json = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
Sources = Annotated[
    list[str],
    typer.Argument(
        metavar="TRACE", help="A folder of marey's, or another profiler's files, folder or pattern.", show_default=False
    ),
]
Attempt = Annotated[int | None, typer.Option(metavar="N", help="Which run in the folder, from 0. Default: the latest.")]
Ranks = Annotated[str | None, typer.Option(metavar="LIST", help="Only these ranks, such as 0,4-7.")]
Steps = Annotated[str | None, typer.Option(metavar="A:B", help="Only steps A to B-1.")]
Engine = Annotated[
    str | None,
    typer.Option(metavar="NAME", help="threads, ray or ray:HOST:PORT. Default: threads.", show_default=False),
]
