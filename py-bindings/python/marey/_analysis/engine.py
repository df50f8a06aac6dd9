"""Where an import's files and an analysis's ranks are worked on: this machine's threads, or a Ray cluster."""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Callable

from marey._native import Error

# Takes whether the tasks are an import's, and the tasks. Returns their outcomes.
Engine = Callable[[bool, list[bytes]], list[bytes]]


def engine_named(name: str | None) -> Engine | None:
    """None stands for this machine's threads. A cluster is joined or started at the first task."""
    if name is None or name == "threads":
        return None
    match = re.fullmatch(r"ray(?::(\S+))?", name) if isinstance(name, str) else None
    if match is None:
        raise Error(f"there is no engine {name!r}; choose threads, ray or ray:HOST:PORT")
    # Ray's own client takes addresses that start with ray://.
    address = name if name.startswith("ray://") else match[1]
    return functools.partial(_run_on_ray, address)


def _run_on_ray(address: str | None, is_import: bool, tasks: list[bytes]) -> list[bytes]:
    from marey._analysis import ray_local, ray_tasks

    if not ray_tasks.has_joined():
        address = address or os.environ.get("RAY_ADDRESS")
        if not address or address == "local":
            return ray_local.run(is_import, tasks)
        ray_tasks.join(address)
    return ray_tasks.run(is_import, tasks)
