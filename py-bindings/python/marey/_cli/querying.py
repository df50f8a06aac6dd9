"""`sql`."""

from __future__ import annotations

import decimal
import json
import math
import sys
from typing import TYPE_CHECKING

import click

from marey import _native
from marey._analysis.sql import run_query
from marey._analysis.trace import open as open_trace
from marey._cli import options
from marey._cli.help import Argument, Command
from marey._cli.printing import print_warnings

if TYPE_CHECKING:
    import pyarrow

_ROWS_IN_TEXT = 100
_WIDEST_CELL = 60


@click.command("sql", cls=Command)
@options.trace
@click.argument("query", cls=Argument, metavar="QUERY", help="In DuckDB's SQL.")
@options.attempt
@options.as_json
def sql(trace: tuple[str, ...], query: str, attempt: int | None, as_json: bool) -> None:
    """Query a trace's tables, its critical path and its findings."""
    opened = open_trace(trace, attempt=attempt)
    rows, warnings = run_query(opened._opened, query)
    print_warnings(warnings)
    if as_json:
        print(json.dumps({"rows": _plain(rows.to_pylist()), "warnings": warnings}, default=str))
    elif rows.num_columns:
        _print_table(rows)


def _plain(value: object) -> object:
    """A sum of integers comes as a decimal, and JSON has no infinities."""
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_plain(item) for item in value]
    if isinstance(value, decimal.Decimal):
        return int(value) if value == value.to_integral_value() else float(value)
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _print_table(rows: pyarrow.Table) -> None:
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    columns = [_plain(column.to_pylist()) for column in rows.slice(0, _ROWS_IN_TEXT).columns]
    table = Table(box=None)
    cells = []
    for name, values in zip(rows.column_names, columns, strict=True):
        assert isinstance(values, list)
        is_numeric = any(isinstance(value, int | float) for value in values)
        table.add_column(Text(_native.printable(name)), justify="right" if is_numeric else "left")
        cells.append([Text(_cell(value)) for value in values])
    for row in zip(*cells, strict=True):
        table.add_row(*row)
    # A figure must never be cut or folded to fit a terminal.
    Console(width=sys.maxsize, soft_wrap=True).print(table)
    if rows.num_rows > _ROWS_IN_TEXT:
        print(f"{rows.num_rows - _ROWS_IN_TEXT:,} more rows; --json gives all")


def _cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.0f}" if abs(value) >= 1e6 else f"{value:.6g}"
    text = "-" if value is None else _native.printable(str(value))
    return text if len(text) <= _WIDEST_CELL else f"{text[: _WIDEST_CELL - 3]}..."
