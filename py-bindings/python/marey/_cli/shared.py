"""The options and the output that commands have in common."""

from __future__ import annotations

import json
import re
import sys
from typing import Annotated

import typer

from marey._analysis.results import Result
from marey._native import Error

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


def parse_ranks(text: str | None) -> list[int] | None:
    if text is None:
        return None
    ranks: set[int] = set()
    for item in text.split(","):
        match = re.fullmatch(r"\s*([0-9]{1,6})(?:-([0-9]{1,6}))?\s*", item)
        if match is None or int(match[2] or match[1]) < int(match[1]):
            raise Error(f"{text!r} is no list of ranks; write it like 0,4-7")
        ranks.update(range(int(match[1]), int(match[2] or match[1]) + 1))
    return sorted(ranks)


def show(result: Result, as_json: bool) -> None:
    print_warnings(result.warnings)
    if not as_json:
        print(result._text.rstrip("\n"))
        return
    content = result.to_dict()
    compact = json.dumps(content)
    # Indenting is ten times slower, and nobody reads that much.
    print(compact if len(compact) > 1 << 20 else json.dumps(content, indent=2))


def print_warnings(warnings: list[str]) -> None:
    for warning in warnings:
        print(f"warning: {warning}", file=sys.stderr)
