"""`import`, `export` and `report`."""

from __future__ import annotations

import json
import sys
from typing import Annotated

import typer

from marey._analysis import exporting as _exporting
from marey._analysis import importing as _importing
from marey._analysis import ray_engine as _ray
from marey._analysis import report as _report
from marey._analysis import trace as _trace
from marey._cli.shared import Attempt, Engine, Json, Ranks, Sources, Steps, parse_ranks, print_warnings
from marey._common import files as _files


def add_commands(app: typer.Typer) -> None:
    app.command("import")(import_)
    app.command()(export)
    app.command()(report)


def import_(
    sources: Annotated[
        list[str], typer.Argument(metavar="SOURCE...", help="Another profiler's files, folders or patterns.")
    ],
    output: Annotated[str, typer.Option("--output", "-o", metavar="DIR", help="A new or empty folder.")],
    engine: Engine = None,
    as_json: Json = False,
) -> None:
    """Store another profiler's trace in marey's format, which is smaller and opens at once."""
    _importing.import_into(sources, output, _ray.engine_named(engine))
    opened = _trace.open(output)._opened
    ranks, warnings = opened.ranks(), opened.warnings()
    print_warnings(warnings)
    if as_json:
        print(json.dumps({"ranks": ranks, "warnings": warnings}, indent=2))
    else:
        print(f"Imported {len(ranks)} rank{'s' * (len(ranks) != 1)} into {output}.")


def export(
    trace: Sources,
    output: Annotated[
        str,
        typer.Option(
            "--output", "-o", metavar="FILE", help="Ending in .pftrace or .json, perhaps with .gz, or .parquet."
        ),
    ],
    table: Annotated[
        str | None, typer.Option(metavar="NAME", help="For .parquet: collectives or critical-path.")
    ] = None,
    as_recorded: Annotated[
        bool, typer.Option("--as-recorded", help="For .pftrace: no aligned clocks, path or flows between ranks.")
    ] = False,
    attempt: Attempt = None,
    ranks: Ranks = None,
    steps: Steps = None,
    engine: Engine = None,
    as_json: Json = False,
) -> None:
    """Write one file of the whole job, to open in Perfetto, or a table of the analysis's results."""
    # Opening may be a long import, so the output is checked first.
    file = _exporting.check(output, table, _files.Inputs(_importing.paths_of(trace)))
    chosen = parse_ranks(ranks)
    opened = _trace.open(trace, attempt=attempt, engine=engine)
    written, damage = opened._export(output, table, as_recorded, chosen, steps)
    warnings = opened.warnings + damage
    print_warnings(warnings)
    if as_json:
        _conclude(json.dumps({"ranks": written, "warnings": warnings}, indent=2), file)
    else:
        hint = " Open it at ui.perfetto.dev." if table is None else ""
        _conclude(f"Exported {len(written)} rank{'s' * (len(written) != 1)} to {output}.{hint}", file)


def report(
    trace: Sources,
    output: Annotated[str, typer.Option("--output", "-o", metavar="FILE", help="Ending in .html.")],
    attempt: Attempt = None,
    ranks: Ranks = None,
    steps: Steps = None,
    engine: Engine = None,
    as_json: Json = False,
) -> None:
    """Write one page that shows the diagnosis and the steps, and opens offline."""
    # Opening may be a long import, so the output is checked first.
    file = _report.check_name(output, _files.Inputs(_importing.paths_of(trace)))
    chosen = parse_ranks(ranks)
    written = _trace.open(trace, attempt=attempt, engine=engine).report(output, ranks=chosen, steps=steps)
    print_warnings(written.warnings)
    if as_json:
        _conclude(json.dumps({"left_out": written._left_out, "warnings": written.warnings}, indent=2), file)
    else:
        _conclude("\n".join([*written._left_out, f"Wrote {output}."]), file)


def _conclude(text: str, file: str) -> None:
    """Prints a command's last words where they cannot end up in the file that it wrote."""
    print(text, file=sys.stderr if _files.is_standard_output(file) else sys.stdout)
