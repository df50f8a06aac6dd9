"""The `marey` command."""

from __future__ import annotations

import io
import os
import re
import sys
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from marey import _native
from marey._cli import analysis, comparing, converting, planning, recording, running


class _Command(TyperCommand):
    """Newer versions of typer put arguments in braces and show their Python types, which mean nothing in a shell."""

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        return [re.sub(r"[{}]|(?<=\.\.\.[}\]])\.\.\.$", "", piece) for piece in super().collect_usage_pieces(ctx)]

    def format_options(self, ctx: Any, formatter: Any) -> None:
        write = formatter.write_dl
        formatter.write_dl = lambda rows: write([(re.sub(r"(?<=[A-Z.]) <.*>$", "", it), text) for it, text in rows])
        super().format_options(ctx, formatter)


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


recording.add_commands(app)
analysis.add_commands(app)
running.add_commands(app)
comparing.add_commands(app)
planning.add_commands(app)
converting.add_commands(app)
for _registered in app.registered_commands:
    _registered.cls = _Command
    # The list of commands would otherwise cut each sentence off.
    _registered.short_help = (_registered.callback.__doc__ or "").partition("\n")[0]


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # names may hold what the locale lacks
    try:
        app()
    except _native.Error as error:
        sys.exit(_fail(str(error)))
    except BrokenPipeError:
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
