"""The help of `marey` and of each command.

A command's help ends with its file in `reference/`, if it has one. That is the place for what a user looks up and
need not read: the keys of the JSON, the columns of tables, and the limits on inputs.

Newer versions of typer put arguments in braces and show their Python types, which mean nothing in a shell, and have no
option against either. So `PlainCommand` shows each argument as its metavar alone.
"""

from __future__ import annotations

from pathlib import Path
from typing import Any

from typer.core import TyperCommand, TyperGroup

REFERENCE = Path(__file__).parent / "reference"


class GroupedCommands(TyperGroup):
    """Lists the commands under their headings, in the order in which they were added."""

    def format_commands(self, ctx: Any, formatter: Any) -> None:
        commands: dict[str, Any] = dict(self.commands)
        widest = max(map(len, commands))
        by_heading: dict[str, list[tuple[str, str]]] = {}
        for name, command in commands.items():
            by_heading.setdefault(command.rich_help_panel, []).append((name.ljust(widest), command.short_help))
        for heading, rows in by_heading.items():
            with formatter.section(heading):
                formatter.write_dl(rows)


class PlainCommand(TyperCommand):
    """Every argument must have a metavar."""

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        pieces = ["[OPTIONS]"]
        for argument in self._parameters(ctx, "argument"):
            needs_dots = argument.nargs != 1 and not argument.metavar.endswith("...")
            piece = f"{argument.metavar}..." if needs_dots else argument.metavar
            pieces.append(piece if argument.required else f"[{piece}]")
        return pieces

    def format_options(self, ctx: Any, formatter: Any) -> None:
        arguments = self._parameters(ctx, "argument")
        if arguments:
            with formatter.section("Arguments"):
                formatter.write_dl(
                    [(it.metavar, f"{it.help}  [required]" if it.required else it.help) for it in arguments]
                )
        with formatter.section("Options"):
            formatter.write_dl([option.get_help_record(ctx) for option in self._parameters(ctx, "option")])

    def format_epilog(self, ctx: Any, formatter: Any) -> None:
        reference = REFERENCE / f"{self.name}.txt"
        if reference.exists():
            formatter.write_paragraph()
            formatter.write(reference.read_text(encoding="utf-8"))

    def _parameters(self, ctx: Any, kind: str) -> list[Any]:
        return [parameter for parameter in self.get_params(ctx) if parameter.param_type_name == kind]
