"""The `marey` command. Each command reads its options, calls the Python API and prints; nothing is computed here."""

from __future__ import annotations

import gc
import io
import os
import sys

import click

from marey import _native
from marey._cli.commands import Commands


@click.group(
    cls=Commands,
    epilog="New to marey? Run `marey demo`. `marey COMMAND --help` describes a command's options and results.",
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(_native.VERSION, message="marey %(version)s")
def app() -> None:
    """Record a distributed PyTorch job, and find out why its steps are slow."""


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # names may hold what the locale lacks
    try:
        app()
    except _native.Error as error:
        sys.exit(_fail(str(error)))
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
