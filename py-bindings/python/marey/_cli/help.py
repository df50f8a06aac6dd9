"""The help of each command.

A command's help ends with its file in `reference/`, if it has one. That is the place for what a user looks up and
need not read: the keys of the JSON, the columns of tables, and the limits on inputs.
"""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any

import click

REFERENCE = os.path.join(os.path.dirname(__file__), "reference")


class Command(click.Command):
    """A command whose help describes its arguments, and ends with its reference."""

    def format_help(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        self.format_usage(ctx, formatter)
        self.format_help_text(ctx, formatter)
        arguments = [parameter.help_row() for parameter in self.params if isinstance(parameter, Argument)]
        if arguments:
            with formatter.section("Arguments"):
                formatter.write_dl(arguments)
        self.format_options(ctx, formatter)
        reference = os.path.join(REFERENCE, f"{self.name}.txt")
        if os.path.exists(reference):
            formatter.write_paragraph()
            with open(reference, encoding="utf-8") as file:
                formatter.write(file.read())


class Argument(click.Argument):
    """An argument with a help text, which click's own lack before 8.5."""

    def __init__(self, param_decls: Sequence[str], *, help: str, **attrs: Any) -> None:
        super().__init__(param_decls, **attrs)
        self._help = help

    def help_row(self) -> tuple[str, str]:
        return self.human_readable_name, f"{self._help}  [required]" if self.required else self._help
