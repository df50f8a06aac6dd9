"""The traces and the tables that a planner is given."""

from __future__ import annotations

import dataclasses
import itertools
import json
import math
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from marey import _native
from marey._analysis import trace as _trace
from marey._analysis.importing import Sources
from marey._analysis.trace import Trace
from marey._common import files as _files
from marey._plan.tables import Schema

# A file, or rows by their columns' names. A table of pandas, Polars or pyarrow will do too.
Table = str | os.PathLike[str] | Iterable[Mapping[str, Any]]
Traces = Trace | Sources | Sequence[Trace | Sources]
Row = dict[str, Any]

_TABLE_NAME = re.compile(r".*\.(csv|tsv|tab|txt|xlsx?|ods)(\.gz|\.zst)?", re.IGNORECASE | re.DOTALL)
_MOST_CELLS = 2_000_000
# Enough for the reader to see that a cell is over its limit.
_MOST_CELL_CHARS = 257


def is_table(source: object) -> bool:
    if isinstance(source, str | os.PathLike):
        return _TABLE_NAME.fullmatch(os.fsdecode(source)) is not None and not os.path.isdir(source)
    if isinstance(source, Sequence) and source:
        return isinstance(source[0], Mapping)
    return hasattr(source, "__arrow_c_stream__")


def read_table(name: str, table: Table, schema: Schema, warnings: list[str]) -> list[Row]:
    """Each row also has its `origin`, for messages."""
    wanted = json.dumps(dataclasses.asdict(schema))
    if isinstance(table, str | os.PathLike):
        sheet = json.loads(_native.read_sheet(_files.local_path(table), wanted))
    else:
        records = json.dumps(_records(name, table, schema.most_rows), ensure_ascii=False)
        sheet = json.loads(_native.read_records(name, records, wanted))
    warnings += sheet["warnings"]
    return list(sheet["rows"])


def read_tables(name: str, tables: Iterable[Table], schema: Schema, warnings: list[str]) -> list[Row]:
    """The rows of all, which share one limit."""
    rows: list[Row] = []
    for table in tables:
        rows += read_table(name, table, schema, warnings)
        if len(rows) > schema.most_rows:
            raise _native.Error(f"together, the tables are over the limit of {schema.most_rows} rows")
    return rows


def _records(name: str, table: Any, most_rows: int) -> list[Row]:
    """The cells as text, in runs of rows that have the same titles. One row past the limit shows that it is passed."""
    too_large = f"{name} is over the limit of {_MOST_CELLS} cells; leave out the columns that marey does not read"
    no_table = f"{name} must be a CSV file, a data frame or a list of dictionaries"
    if hasattr(table, "__arrow_c_stream__"):
        import pyarrow

        frame = pyarrow.table(table).slice(0, most_rows + 1)
        if frame.num_rows * frame.num_columns > _MOST_CELLS:
            raise _native.Error(too_large)
        by_column = [[_cell(value) for value in column.to_pylist()] for column in frame.columns]
        if not frame.num_rows:
            raise _native.Error(f"{name} has no rows")
        return [{"titles": list(map(_cell, frame.column_names)), "rows": list(zip(*by_column, strict=True))}]
    runs: list[Row] = []
    cells = 0
    for row in itertools.islice(table if isinstance(table, Iterable) else [], most_rows + 1):
        if not isinstance(row, Mapping):
            raise _native.Error(no_table)
        cells += len(row)
        if cells > _MOST_CELLS:
            raise _native.Error(too_large)
        titles = list(map(_cell, row))
        if not runs or runs[-1]["titles"] != titles:
            runs.append({"titles": titles, "rows": []})
        runs[-1]["rows"].append(list(map(_cell, row.values())))
    if not runs:
        raise _native.Error(no_table)
    return runs


def _cell(value: object) -> str:
    is_missing = value is None or (isinstance(value, float) and math.isnan(value))
    return "" if is_missing else _trace._word(value)[:_MOST_CELL_CHARS]


def open_traces(sources: Traces, attempt: int | None = None) -> list[Trace]:
    """Each folder or pattern is a trace. Loose files are the ranks of one."""
    listed = list(sources) if isinstance(sources, Iterable) and not isinstance(sources, str | bytes) else [sources]
    files = [source for source in listed if isinstance(source, str | os.PathLike) and os.path.isfile(source)]
    runs = [files] if len(files) == len(listed) else listed
    return [run if isinstance(run, Trace) else _trace.open(run, attempt=attempt) for run in runs]
