"""The `marey` command. Each command reads its options, calls the Python API and prints; nothing is computed here."""

from __future__ import annotations

import gc
import io
import os
import sys
from collections.abc import Callable
from typing import Annotated

import typer

from marey import _native
from marey._cli import analysing, comparing, converting, demo, explaining, planning, querying, recording, running
from marey._cli.help import GroupedCommands, PlainCommand


def _show_version(is_asked: bool) -> None:
    if is_asked:
        print(f"marey {_native.VERSION}")
        raise typer.Exit


app = typer.Typer(
    help="Record a distributed PyTorch job, and find out why its steps are slow.",
    epilog="New to marey? Run `marey demo`. `marey COMMAND --help` describes a command's options and results.",
    cls=GroupedCommands,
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


def _add(heading: str, *commands: Callable[..., None]) -> None:
    for command in commands:
        app.command(
            command.__name__.rstrip("_").replace("_", "-"),
            cls=PlainCommand,
            # The list of commands would otherwise cut each sentence off.
            short_help=(command.__doc__ or "").partition("\n")[0],
            rich_help_panel=heading,
            # What follows the job's program is that program's options.
            context_settings={"allow_interspersed_args": False} if command is recording.record else None,
        )(command)


_add("Everyday", recording.record, analysing.analyze, converting.report)
_add("Get started", demo.demo, recording.doctor, explaining.explain)
_add("Check a fix", analysing.what_if, comparing.diff)
_add(
    "Look closer",
    analysing.stragglers,
    analysing.critical_path,
    analysing.memory,
    analysing.summary,
    querying.sql,
)
_add("Follow a running or stuck job", running.watch, running.capture, analysing.hang)
_add("Plan a job", planning.predict, planning.layouts, planning.elastic, planning.place, planning.colocate)
_add("Convert and validate traces", converting.import_, converting.export, recording.check)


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
    finally:
        gc.freeze()  # or Python's exit would search all that was imported for garbage


def _fail(message: str) -> int:
    print(f"marey: {message}", file=sys.stderr)
    return 2
