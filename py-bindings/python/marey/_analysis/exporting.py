"""One file for other tools: the whole job for Perfetto, or a table of the analysis's results."""

from __future__ import annotations

import contextlib
import os
import re
from typing import NamedTuple

from marey import _native
from marey._common import outputs
from marey._common.paths import local_path
from marey._common.progress import ProgressBar
from marey._common.selection import Selection

_TABLES = "collectives", "critical-path"
_ENDING = re.compile(r"\.[a-z-]+(\.gz)?\Z", re.IGNORECASE)


class Exported(NamedTuple):
    ranks: list[int]
    # Those beyond the trace's own.
    warnings: list[str]


def export(trace: _native.Trace, file: str, table: str | None, as_recorded: bool, selection: Selection) -> Exported:
    """`file` must come from `checked_export_file`."""
    if table is None:
        ranks, warnings = _write_timeline(trace, file, as_recorded, selection)
    else:
        ranks, warnings = _write_table(trace, file, table, selection)
    traces_warnings = trace.warnings()
    return Exported(ranks, [warning for warning in dict.fromkeys(warnings) if warning not in traces_warnings])


def checked_export_file(path: str | os.PathLike[str], table: str | None, inputs: outputs.Inputs) -> str:
    """Returns the file's name, if it and the table go together and it may be written."""
    file = local_path(path)
    name = _name_for_format(file, table)
    if not name.lower().endswith(".parquet"):
        if table is not None:
            raise _native.Error(f"a table of results needs a file that ends in .parquet, not {file!r}")
        _native.check_export_name(name)
    elif str(table).replace("_", "-") not in _TABLES:
        raise _native.Error(f"a Parquet export needs a table, one of: {', '.join(_TABLES)}")
    return outputs.checked_file(file, inputs)


def _name_for_format(file: str, table: str | None) -> str:
    """A name like /dev/stdout has no ending to choose the format by."""
    if _ENDING.search(file) is None and outputs.is_stream(file):
        return file + (".json" if table is None else ".parquet")
    return file


def _write_timeline(trace: _native.Trace, file: str, as_recorded: bool, selection: Selection) -> Exported:
    ending = _ENDING.search(_name_for_format(file, table=None))
    with (
        outputs.drafting_file(file, ending[0] if ending else "") as draft,
        contextlib.closing(ProgressBar("Exporting")) as bar,
    ):
        return Exported(*_native.export_trace(trace, draft, selection, as_recorded, bar.show))


def _write_table(trace: _native.Trace, file: str, table: str, selection: Selection) -> Exported:
    rows, warnings = _native.result_table(trace, table == "collectives", *selection)
    import pyarrow.parquet

    with outputs.replacing(file) as out:
        pyarrow.parquet.write_table(pyarrow.table(rows), out, compression="zstd", write_page_checksum=True)
    return Exported(sorted(set(selection.ranks or trace.ranks())), warnings)
