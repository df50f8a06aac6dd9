"""`import`, `export` and `report`."""

from __future__ import annotations

import sys

import click

from marey._analysis.engine import engine_named
from marey._analysis.exporting import checked_export_file
from marey._analysis.importing import import_into, source_paths
from marey._analysis.trace import open as open_trace
from marey._cli import options
from marey._cli.help import Argument, Command
from marey._cli.printing import indented, print_warnings
from marey._common import outputs
from marey._common.selection import parse_ranks


@click.command("import", cls=Command)
@click.argument(
    "sources",
    cls=Argument,
    nargs=-1,
    required=True,
    metavar="SOURCE...",
    help="Another profiler's files, folders or patterns.",
)
@click.option("--output", "-o", required=True, metavar="DIR", help="A new or empty folder.")
@options.engine
@options.as_json
def import_(sources: tuple[str, ...], output: str, engine: str | None, as_json: bool) -> None:
    """Store another profiler's trace in marey's format, which is smaller and opens at once."""
    import_into(sources, output, engine_named(engine))
    opened = open_trace(output)._opened
    ranks = opened.ranks()
    warnings = opened.warnings()
    print_warnings(warnings)
    if as_json:
        print(indented({"ranks": ranks, "warnings": warnings}))
    else:
        print(f"Imported {_count_ranks(ranks)} into {output}.")


@click.command("export", cls=Command)
@options.trace
@click.option(
    "--output", "-o", required=True, metavar="FILE", help="Ending in .pftrace or .json, perhaps with .gz, or .parquet."
)
@click.option("--table", metavar="NAME", help="For .parquet: collectives or critical-path.")
@click.option("--as-recorded", is_flag=True, help="For .pftrace: no aligned clocks, path or flows between ranks.")
@options.attempt
@options.ranks
@options.steps
@options.engine
@options.as_json
def export(
    trace: tuple[str, ...],
    output: str,
    table: str | None,
    as_recorded: bool,
    attempt: int | None,
    ranks: str | None,
    steps: str | None,
    engine: str | None,
    as_json: bool,
) -> None:
    """Write one file of the whole job, to open in Perfetto, or a table of the analysis's results."""
    # Opening may be a long import, so the output is checked first.
    file = checked_export_file(output, table, outputs.Inputs(source_paths(trace)))
    chosen_ranks = parse_ranks(ranks)
    opened = open_trace(trace, attempt=attempt, engine=engine)
    exported = opened._export(output, table, as_recorded, chosen_ranks, steps)
    warnings = opened.warnings + exported.warnings
    print_warnings(warnings)
    if as_json:
        _conclude(indented({"ranks": exported.ranks, "warnings": warnings}), file)
    else:
        hint = " Open it at ui.perfetto.dev." if table is None else ""
        _conclude(f"Exported {_count_ranks(exported.ranks)} to {output}.{hint}", file)


@click.command("report", cls=Command)
@options.trace
@click.option("--output", "-o", required=True, metavar="FILE", help="Ending in .html.")
@options.attempt
@options.ranks
@options.steps
@options.engine
@options.as_json
def report(
    trace: tuple[str, ...],
    output: str,
    attempt: int | None,
    ranks: str | None,
    steps: str | None,
    engine: str | None,
    as_json: bool,
) -> None:
    """Write one page that shows the diagnosis and the steps, and opens offline."""
    # Opening may be a long import, so the output is checked first.
    file = outputs.checked_page_file(output, outputs.Inputs(source_paths(trace)))
    chosen_ranks = parse_ranks(ranks)
    written = open_trace(trace, attempt=attempt, engine=engine).report(output, ranks=chosen_ranks, steps=steps)
    print_warnings(written.warnings)
    if as_json:
        _conclude(indented({"left_out": written._left_out, "warnings": written.warnings}), file)
    else:
        _conclude("\n".join([*written._left_out, f"Wrote {output}."]), file)


def _count_ranks(ranks: list[int]) -> str:
    return "1 rank" if len(ranks) == 1 else f"{len(ranks)} ranks"


def _conclude(text: str, file: str) -> None:
    """Prints a command's last words where they cannot end up in the file that it wrote."""
    print(text, file=sys.stderr if outputs.is_standard_output(file) else sys.stdout)
