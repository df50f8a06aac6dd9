"""One file for other tools: the whole job for Perfetto, or a table of the analysis's results."""

from __future__ import annotations

import contextlib
import os

from marey import _files, _importing, _native

_TABLES = "collectives", "critical-path"


def check(path: str | os.PathLike[str], table: str | None) -> str:
    """Returns the file's name, if it and the table go together."""
    file = os.path.expanduser(os.fsdecode(path))
    if not file.lower().endswith(".parquet"):
        if table is not None:
            raise _native.Error(f"a table of results needs a file that ends in .parquet, not {file!r}")
        _native.check_export_name(file)
    elif str(table).replace("_", "-") not in _TABLES:
        raise _native.Error(f"a Parquet export needs a table, one of: {', '.join(_TABLES)}")
    elif os.path.isdir(os.path.join(os.path.dirname(os.path.dirname(os.path.realpath(file))), "processes")):
        raise _native.Error(f"{file!r} would be inside a trace's table; choose another folder")
    return file


def export(
    trace: _native.Trace,
    file: str,
    table: str | None,
    as_recorded: bool,
    ranks: list[int] | None,
    steps: tuple[int, int] | None,
) -> tuple[list[int], list[str]]:
    """Returns the ranks that were chosen, and the warnings beyond the trace's own."""
    if table is None:
        with contextlib.closing(_importing.ProgressBar("Exporting")) as bar:
            written, warnings = _native.export_trace(trace, file, (ranks, steps), as_recorded, bar.show)
    else:
        rows, warnings = _native.result_table(trace, table == "collectives", ranks, steps)
        import pyarrow.parquet

        with _files.replacing(file) as out:
            pyarrow.parquet.write_table(pyarrow.table(rows), out, compression="zstd")
        written = sorted(set(ranks or trace.ranks()))
    return written, [warning for warning in dict.fromkeys(warnings) if warning not in trace.warnings()]
