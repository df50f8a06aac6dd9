"""The options that commands have in common, as decorators."""

from __future__ import annotations

import click

from marey._cli.help import Argument

trace = click.argument(
    "trace",
    cls=Argument,
    nargs=-1,
    required=True,
    metavar="TRACE...",
    help="A folder of marey's, or another profiler's files, folder or pattern.",
)
attempt = click.option("--attempt", type=int, metavar="N", help="Which run in the folder, from 0. Default: the latest.")
ranks = click.option("--ranks", metavar="LIST", help="Only these ranks, such as 0,4-7.")
steps = click.option("--steps", metavar="A:B", help="Only steps A to B-1.")
engine = click.option("--engine", metavar="NAME", help="threads, ray or ray:HOST:PORT. Default: threads.")
as_json = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
