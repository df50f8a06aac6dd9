"""The traces and the tables that a planner is given."""

from __future__ import annotations

import dataclasses
import json
import math
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from numbers import Real
from typing import Any, Literal

from marey import _native, _trace
from marey._importing import Sources
from marey._trace import Trace

# A file, or rows by their columns' names. A table of pandas, Polars or pyarrow will do too.
Table = str | os.PathLike[str] | Iterable[Mapping[str, Any]]
Traces = Trace | Sources | Sequence[Trace | Sources]
Row = dict[str, Any]

_TABLE_NAME = re.compile(r".*\.(csv|tsv|tab|txt|xlsx?|ods)(\.gz|\.zst)?", re.IGNORECASE | re.DOTALL)


@dataclasses.dataclass(frozen=True)
class Field:
    name: str
    kind: Literal["text", "whole", "number"]
    is_needed: bool = False
    # Other headings, each with the factor that brings its unit to the field's.
    aliases: Mapping[str, float] = dataclasses.field(default_factory=dict)


def also(*names: str) -> dict[str, float]:
    return dict.fromkeys(names, 1.0)


def is_table(source: object) -> bool:
    if isinstance(source, str | os.PathLike):
        return _TABLE_NAME.fullmatch(os.fsdecode(source)) is not None and not os.path.isdir(source)
    if isinstance(source, Sequence) and source:
        return isinstance(source[0], Mapping)
    return hasattr(source, "__arrow_c_stream__")


def read_table(name: str, table: Table, fields: Sequence[Field], warnings: list[str]) -> list[Row]:
    """Each row also has its `origin`, for messages."""
    if isinstance(table, str | os.PathLike):
        wanted = json.dumps([dataclasses.asdict(field) for field in fields])
        sheet = json.loads(_native.read_sheet(os.path.expanduser(table), wanted))
        warnings += sheet["warnings"]
        return list(sheet["rows"])
    if hasattr(table, "__arrow_c_stream__"):
        import pyarrow

        table = pyarrow.table(table).to_pylist()
    rows: list[Any] = list(table) if isinstance(table, Iterable) else []
    if not rows or not all(isinstance(row, Mapping) for row in rows):
        raise _native.Error(f"{name} must be a CSV file, a data frame or a list of dictionaries")
    return [_checked(f"{name}[{index}]", row, fields) for index, row in enumerate(rows)]


def _checked(origin: str, given: Mapping[str, Any], fields: Sequence[Field]) -> Row:
    row: Row = {"origin": origin}
    for field in fields:
        names = {field.name: 1.0, **field.aliases}
        found = [(given[name], factor) for name, factor in names.items() if given.get(name) is not None]
        value, factor = found[0] if found else (None, 1.0)
        if value is None or (isinstance(value, float) and math.isnan(value)):
            if field.is_needed:
                raise _native.Error(f"{origin} has no {field.name}")
        elif field.kind == "text":
            row[field.name] = _trace._word(value)
        elif not isinstance(value, Real) or not abs(float(value)) < 2**62:
            raise _native.Error(f"{origin}: {field.name} is {value!r}, which is no number")
        elif field.kind == "whole" and float(value) % 1:
            raise _native.Error(f"{origin}: {field.name} is {value!r}, which is not whole")
        else:
            row[field.name] = int(float(value)) if field.kind == "whole" else float(value) * factor
    return row


def open_traces(sources: Traces, attempt: int | None = None) -> list[Trace]:
    """Each folder or pattern is a trace. Loose files are the ranks of one."""
    listed = list(sources) if isinstance(sources, Iterable) and not isinstance(sources, str | bytes) else [sources]
    files = [source for source in listed if isinstance(source, str | os.PathLike) and os.path.isfile(source)]
    runs = [files] if len(files) == len(listed) else listed
    return [run if isinstance(run, Trace) else _trace.open(run, attempt=attempt) for run in runs]
