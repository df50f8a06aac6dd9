"""Queries with DuckDB, over a trace's stored tables and over what the analysis finds."""

from __future__ import annotations

import json
import re
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

from marey import _native
from marey._common.extras import import_extra

if TYPE_CHECKING:
    import pyarrow

# A table's rows, and the warnings that were met on the way to them.
_Loaded = tuple[Any, list[str]]


class Answer(NamedTuple):
    rows: pyarrow.Table
    warnings: list[str]


def run_query(trace: _native.Trace, query: str) -> Answer:
    import pyarrow

    if not isinstance(query, str) or not query.strip():
        raise _native.Error(f"the query is {query!r}; give one such as 'select count(*) from steps'")
    duckdb = import_extra("duckdb", "sql", "a query")
    loaders = _loaders(trace)
    warnings = trace.warnings()
    # A query must not make DuckDB download an extension.
    with duckdb.connect(
        config={"autoinstall_known_extensions": False, "python_enable_replacements": False}
    ) as database:
        # Reading or analysing a large trace takes long, so only the tables that the query names are made.
        for name in loaders.keys() & set(re.findall(r"\w+", query.lower())):
            rows, met = loaders[name]()
            database.register(name, pyarrow.table(rows))
            warnings += met
        try:
            result = database.sql(query)
            rows = pyarrow.table({}) if result is None else pyarrow.table(result)
        except duckdb.InterruptException:
            raise KeyboardInterrupt from None
        # An error that comes while rows are fetched reaches Arrow first.
        except (duckdb.Error, pyarrow.ArrowException, OSError) as error:
            reason = str(error).partition("\n\n")[0]
            if "Table with name" in reason:
                reason = f"{reason.splitlines()[0]} The tables are {', '.join(loaders)}"
            raise _native.Error(f"the query failed: {_native.printable(' '.join(reason.split()))}") from None
    return Answer(rows, list(dict.fromkeys(warnings)))


def _loaders(trace: _native.Trace) -> dict[str, Callable[[], _Loaded]]:
    def stored(name: str) -> Callable[[], _Loaded]:
        return lambda: trace.table(name)

    return {name: stored(name) for name in _native.STORED_TABLES} | {
        "aligned_collectives": lambda: _native.result_table(trace, True, None, None),
        "critical_path": lambda: _native.result_table(trace, False, None, None),
        "findings": lambda: _findings(trace),
    }


def _findings(trace: _native.Trace) -> _Loaded:
    """The stragglers and the bottlenecks, each with its costliest place."""
    import pyarrow

    analysis = json.loads(_native.analyze(trace, None, None, True, None)[0])
    found = [{"topic": "straggler", "kind": it["cause"], **it} for it in analysis["findings"]]
    found += [{"topic": "bottleneck", **it} for it in analysis["bottlenecks"]]
    for finding in found:
        place: dict[str, object] = next(iter(finding["where"]), {})
        finding.update(place=place.get("name"), file=place.get("file"), line=place.get("line"))
    texts = dict.fromkeys(["text", "advice", "place", "file"], pyarrow.string())
    columns = {"topic": pyarrow.string(), "kind": pyarrow.string(), "ranks": pyarrow.list_(pyarrow.int32())}
    schema = pyarrow.schema(columns | {"gain_ns": pyarrow.int64()} | texts | {"line": pyarrow.int64()})
    found.sort(key=lambda finding: -finding["gain_ns"])
    return pyarrow.Table.from_pylist(found, schema), analysis["warnings"]
