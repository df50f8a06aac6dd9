"""How commands print: results to standard output, and warnings to standard error."""

from __future__ import annotations

import json
import sys
from collections.abc import Iterable

from marey._analysis.results import Result

# Indenting JSON is ten times slower, and nobody reads more than this.
_MOST_INDENTED_CHARS = 1 << 20


def show(result: Result, as_json: bool) -> None:
    print_warnings(result.warnings)
    if not as_json:
        print(result._text.rstrip("\n"))
        return
    content = result.to_dict()
    compact = json.dumps(content)
    print(compact if len(compact) > _MOST_INDENTED_CHARS else indented(content))


def indented(content: object) -> str:
    return json.dumps(content, indent=2)


def print_warnings(warnings: Iterable[str]) -> None:
    for warning in warnings:
        print(f"warning: {warning}", file=sys.stderr)
