"""The help of a command.

Newer versions of typer put arguments in braces and show their Python types, which mean nothing in a shell, and have no
option against either. So this command class shows each argument as its metavar alone.
"""

from __future__ import annotations

from typing import Any

from typer.core import TyperCommand


class PlainCommand(TyperCommand):
    """Every argument must be required, and have a metavar."""

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        pieces = ["[OPTIONS]"]
        for argument in self._parameters(ctx, "argument"):
            needs_dots = argument.nargs != 1 and not argument.metavar.endswith("...")
            pieces.append(f"{argument.metavar}..." if needs_dots else argument.metavar)
        return pieces

    def format_options(self, ctx: Any, formatter: Any) -> None:
        arguments = self._parameters(ctx, "argument")
        if arguments:
            with formatter.section("Arguments"):
                formatter.write_dl([(argument.metavar, f"{argument.help}  [required]") for argument in arguments])
        with formatter.section("Options"):
            formatter.write_dl([option.get_help_record(ctx) for option in self._parameters(ctx, "option")])

    def _parameters(self, ctx: Any, kind: str) -> list[Any]:
        return [parameter for parameter in self.get_params(ctx) if parameter.param_type_name == kind]
