"""How commands print: results to standard output, and warnings to standard error."""

from __future__ import annotations

import contextlib
import json
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING

from marey._analysis.results import Result
from marey._common import outputs

if TYPE_CHECKING:
    from plotly.graph_objects import Figure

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


@contextlib.contextmanager
def drawing(page: str | None, draw: Callable[[], Figure]) -> Iterator[None]:
    """Writes the figure into `page`, if any. Where that is standard output, the block prints to standard error."""
    if page is not None:
        # Plotly's own default has a button that uploads the chart's data.
        content = draw().to_html(config={"displaylogo": False, "showSendToCloud": False}).encode()
        with outputs.replacing(page) as out:
            out.write(content)
    is_output_taken = page is not None and outputs.is_standard_output(page)
    with contextlib.redirect_stdout(sys.stderr if is_output_taken else sys.stdout):
        yield
