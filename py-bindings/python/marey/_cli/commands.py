"""The list of commands. A command's module is imported only when it runs, or when the help lists it."""

from __future__ import annotations

import contextlib
import importlib
import os
import sys
from collections.abc import Iterator
from typing import Any

import click

# Each command's name, and its function in this package.
_COMMANDS_BY_HEADING = {
    "Everyday": {
        "record": "recording.record",
        "analyze": "analysing.analyze",
        "report": "converting.report",
    },
    "Get started": {
        "demo": "demo.demo",
        "doctor": "recording.doctor",
        "explain": "explaining.explain",
    },
    "Check a fix": {
        "what-if": "analysing.what_if",
        "diff": "comparing.diff",
    },
    "Look closer": {
        "stragglers": "analysing.stragglers",
        "critical-path": "analysing.critical_path",
        "memory": "analysing.memory",
        "summary": "analysing.summary",
        "sql": "querying.sql",
    },
    "Follow a running or stuck job": {
        "watch": "running.watch",
        "capture": "running.capture",
        "hang": "analysing.hang",
    },
    "Plan a job": {
        "predict": "planning.predict",
        "layouts": "planning.layouts",
        "elastic": "planning.elastic",
        "place": "planning.place",
        "colocate": "planning.colocate",
    },
    "Convert and validate traces": {
        "import": "converting.import_",
        "export": "converting.export",
        "check": "recording.check",
    },
}
_COMMANDS = {name: place for commands in _COMMANDS_BY_HEADING.values() for name, place in commands.items()}


class Commands(click.Group):
    """Finds marey's commands, and lists them under their headings."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        return _load(cmd_name) if cmd_name in _COMMANDS else None

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        # click suggests only commands that are loaded.
        name = args[0]
        if name not in _COMMANDS and not name.startswith("-") and not ctx.resilient_parsing:
            import difflib

            alike = ", ".join(map(repr, difflib.get_close_matches(name, _COMMANDS)))
            guess = f" Did you mean {alike}?" if alike else ""
            ctx.fail(f"No such command {name!r}.{guess}")
        return super().resolve_command(ctx, args)

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        widest = max(map(len, _COMMANDS))
        for heading, names in _COMMANDS_BY_HEADING.items():
            with formatter.section(heading):
                formatter.write_dl([(name.ljust(widest), _load(name).help or "") for name in names])

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        with _exiting_as_if_signalled():
            return super().parse_args(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        with _exiting_as_if_signalled():
            return super().invoke(ctx)


def _load(name: str) -> click.Command:
    module, _, function = _COMMANDS[name].partition(".")
    command: click.Command = getattr(importlib.import_module(f"marey._cli.{module}"), function)
    return command


@contextlib.contextmanager
def _exiting_as_if_signalled() -> Iterator[None]:
    """Ctrl-C and a closed pipe get a shell's codes. click would exit with 1, which here means a failed gate."""
    try:
        yield
    except KeyboardInterrupt:
        raise click.exceptions.Exit(130) from None
    except BrokenPipeError:
        # The reader has had enough. Python would fail again when it flushes standard output at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        raise click.exceptions.Exit(141) from None
