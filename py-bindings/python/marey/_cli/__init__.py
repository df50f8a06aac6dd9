"""The `marey` command. Each command reads its options, calls the Python API and prints; nothing is computed here."""

from __future__ import annotations

import io
import os
import sys
from collections.abc import Callable
from typing import Annotated, Any

import typer

from marey import _native
from marey._cli import analysing, comparing, converting, demo, planning, querying, recording, running
from marey._cli.help import PlainCommand


def _show_version(is_asked: bool) -> None:
    if is_asked:
        print(f"marey {_native.VERSION}")
        raise typer.Exit


app = typer.Typer(
    help="Record a distributed PyTorch job, and find out why its steps are slow.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    # Plain help is narrower, reads the same through a pipe, and spares loading rich.
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", help="Show the version and exit.", callback=_show_version, is_eager=True)
    ] = False,
) -> None:
    pass


def _add(command: Callable[..., None], **context_settings: Any) -> None:
    name = command.__name__.rstrip("_").replace("_", "-")
    # The list of commands would otherwise cut each sentence off.
    summary = (command.__doc__ or "").partition("\n")[0]
    app.command(name, cls=PlainCommand, short_help=summary, context_settings=context_settings or None)(command)


# What follows the job's program is that program's options.
_add(recording.record, allow_interspersed_args=False)
_add(recording.doctor)
_add(recording.check)
_add(analysing.analyze)
_add(analysing.stragglers)
_add(analysing.critical_path)
_add(analysing.what_if)
_add(analysing.memory)
_add(analysing.hang)
_add(analysing.summary)
_add(querying.sql)
_add(demo.demo)
_add(running.watch)
_add(running.capture)
_add(comparing.diff)
_add(planning.predict)
_add(planning.layouts)
_add(planning.elastic)
_add(planning.place)
_add(planning.colocate)
_add(converting.import_)
_add(converting.export)
_add(converting.report)


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # names may hold what the locale lacks
    try:
        app()
    except _native.Error as error:
        sys.exit(_fail(str(error)))
    except BrokenPipeError:
        # The reader has had enough. Python would fail again when it flushes standard output at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except (SystemExit, KeyboardInterrupt):
        raise
    except BaseException as error:  # a panic in Rust is no Exception
        if os.environ.get("MAREY_TRACEBACK"):
            raise
        sys.exit(_fail(f"internal error, please report it: {type(error).__name__}: {error!r}"))


def _fail(message: str) -> int:
    print(f"marey: {message}", file=sys.stderr)
    return 2
