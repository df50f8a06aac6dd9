"""One file for other tools: the whole job for Perfetto, or a table of the analysis's results."""

from __future__ import annotations

import contextlib
import os
import re

from marey import _native
from marey._analysis import importing as _importing
from marey._common import files as _files

_TABLES = "collectives", "critical-path"
_ENDING = re.compile(r"\.[a-z-]+(\.gz)?\Z", re.IGNORECASE)


def check(path: str | os.PathLike[str], table: str | None, inputs: _files.Inputs) -> str:
    """Returns the file's name, if it and the table go together and it may be written."""
    file = _files.local_path(path)
    name = _name_for_format(file, table)
    if not name.lower().endswith(".parquet"):
        if table is not None:
            raise _native.Error(f"a table of results needs a file that ends in .parquet, not {file!r}")
        _native.check_export_name(name)
    elif str(table).replace("_", "-") not in _TABLES:
        raise _native.Error(f"a Parquet export needs a table, one of: {', '.join(_TABLES)}")
    return _files.check_file(file, inputs)


def _name_for_format(file: str, table: str | None) -> str:
    """A name like /dev/stdout has no ending to choose the format by."""
    if _ENDING.search(file) is None and _files.is_stream(file):
        return file + (".json" if table is None else ".parquet")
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
        ending = _ENDING.search(_name_for_format(file, table))
        with (
            _files.drafting_file(file, ending[0] if ending else "") as draft,
            contextlib.closing(_importing.ProgressBar("Exporting")) as bar,
        ):
            written, warnings = _native.export_trace(trace, draft, (ranks, steps), as_recorded, bar.show)
    else:
        rows, warnings = _native.result_table(trace, table == "collectives", ranks, steps)
        import pyarrow.parquet

        with _files.replacing(file) as out:
            pyarrow.parquet.write_table(pyarrow.table(rows), out, compression="zstd", write_page_checksum=True)
        written = sorted(set(ranks or trace.ranks()))
    return written, [warning for warning in dict.fromkeys(warnings) if warning not in trace.warnings()]
