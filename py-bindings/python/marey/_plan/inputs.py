"""The traces and the tables that a planner is given."""

from __future__ import annotations

import dataclasses
import itertools
import json
import math
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypedDict

from marey import _native
from marey._analysis.importing import Sources
from marey._analysis.trace import Trace, open_unless_open
from marey._common.paths import local_path
from marey._common.words import clean_word
from marey._plan.quantities import Setting
from marey._plan.schemas import Schema

# A file, or rows by their columns' names. A table of pandas, Polars or pyarrow will do too.
Table = str | os.PathLike[str] | Iterable[Mapping[str, Any]]
Traces = Trace | Sources | Sequence[Trace | Sources]
Row = dict[str, Any]

_TABLE_NAME = re.compile(r".*\.(csv|tsv|tab|txt|xlsx?|ods)(\.gz|\.zst)?", re.IGNORECASE | re.DOTALL)
_MOST_CELLS = 2_000_000
# Enough for the reader to see that a cell is over its limit.
_MOST_CELL_CHARS = 257


def open_traces(sources: Traces, attempt: int | None = None) -> list[Trace]:
    """Each folder or pattern is a trace. Loose files are the ranks of one."""
    listed = list(sources) if isinstance(sources, Iterable) and not isinstance(sources, str | bytes) else [sources]
    files = [source for source in listed if isinstance(source, str | os.PathLike) and os.path.isfile(source)]
    if len(files) == len(listed):
        return [open_unless_open(files, attempt)]
    return [open_unless_open(source, attempt) for source in listed]


def is_table(source: object) -> bool:
    if isinstance(source, str | os.PathLike):
        return _TABLE_NAME.fullmatch(os.fsdecode(source)) is not None and not os.path.isdir(source)
    if isinstance(source, Sequence) and source:
        return isinstance(source[0], Mapping)
    return hasattr(source, "__arrow_c_stream__")


def read_table(name: str, table: Table | None, schema: Schema, warnings: list[str]) -> list[Row]:
    """Each row also has its `origin`, for messages. No table gives no rows."""
    if table is None:
        return []
    wanted = json.dumps(dataclasses.asdict(schema))
    if isinstance(table, str | os.PathLike):
        sheet = json.loads(_native.read_sheet(local_path(table), wanted))
    else:
        # One row past the limit shows the reader that the limit is passed.
        to_records = _records_of_frame if hasattr(table, "__arrow_c_stream__") else _records_of_dictionaries
        records = json.dumps(to_records(name, table, schema.most_rows + 1), ensure_ascii=False)
        sheet = json.loads(_native.read_records(name, records, wanted))
    warnings.extend(sheet["warnings"])
    return list(sheet["rows"])


def read_tables(name: str, tables: Iterable[Table], schema: Schema, warnings: list[str]) -> list[Row]:
    """The rows of all the tables, which share one limit."""
    rows: list[Row] = []
    for table in tables:
        rows += read_table(name, table, schema, warnings)
        if len(rows) > schema.most_rows:
            raise _native.Error(f"together, the tables are over the limit of {schema.most_rows} rows")
    return rows


def read_settings(row: Row, settings: Mapping[str, Setting], origin: str | None) -> Row:
    """The values of those settings that the row gives, by their keys."""
    given = {name: setting for name, setting in settings.items() if name in row}
    return {setting.key: setting.read(f"{origin}: {name}", row[name]) for name, setting in given.items()}


class _Records(TypedDict):
    """A run of rows that have the same titles, with their cells as text."""

    titles: list[str]
    rows: list[Sequence[str]]


def _records_of_frame(name: str, table: Any, most_rows: int) -> list[_Records]:
    import pyarrow

    frame = pyarrow.table(table).slice(0, most_rows)
    _check_cell_count(name, frame.num_rows * frame.num_columns)
    if not frame.num_rows:
        raise _native.Error(f"{name} has no rows")
    columns = [_cells(column.to_pylist()) for column in frame.columns]
    return [{"titles": _cells(frame.column_names), "rows": list(zip(*columns, strict=True))}]


def _records_of_dictionaries(name: str, table: Any, most_rows: int) -> list[_Records]:
    no_table = f"{name} must be a CSV file, a data frame or a list of dictionaries"
    if not isinstance(table, Iterable):
        raise _native.Error(no_table)
    runs: list[_Records] = []
    cell_count = 0
    for row in itertools.islice(table, most_rows):
        if not isinstance(row, Mapping):
            raise _native.Error(no_table)
        cell_count += len(row)
        _check_cell_count(name, cell_count)
        titles = _cells(row.keys())
        if not runs or runs[-1]["titles"] != titles:
            runs.append({"titles": titles, "rows": []})
        runs[-1]["rows"].append(_cells(row.values()))
    if not runs:
        raise _native.Error(no_table)
    return runs


def _check_cell_count(name: str, count: int) -> None:
    if count > _MOST_CELLS:
        raise _native.Error(
            f"{name} is over the limit of {_MOST_CELLS} cells; leave out the columns that marey does not read"
        )


def _cells(values: Iterable[object]) -> list[str]:
    return ["" if _is_missing(value) else clean_word(value)[:_MOST_CELL_CHARS] for value in values]


def _is_missing(value: object) -> bool:
    return value is None or (isinstance(value, float) and math.isnan(value))
