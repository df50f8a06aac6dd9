"""Joining a Ray cluster, and running tasks on it. A task is plain bytes, which only the native module reads."""

from __future__ import annotations

import collections
import contextlib
import logging
import socket
import sys
from typing import Any

from marey import _native

_RETRIES = 5
# More than one keeps the workers fed, and shows an autoscaler that there is work for further nodes.
_TASKS_FOR_EACH_CPU = 4
_CONNECT_TIMEOUT_SECONDS = 5


def run(is_import: bool, tasks: list[bytes]) -> list[bytes]:
    """Runs the tasks on the cluster that this process has joined.

    Only a few are submitted ahead of the cluster's CPUs, so that after a failure or an interrupt the rest never start.
    Cancelling them is no way to do that: Ray aborts the whole process if a task ends while it is being cancelled.
    """
    ray = import_ray()
    remote = ray.remote(max_retries=_RETRIES)(_work)
    waiting = collections.deque(enumerate(tasks))
    positions: dict[Any, int] = {}
    outcomes = [b""] * len(tasks)
    try:
        most_submitted = _TASKS_FOR_EACH_CPU * max(1, int(ray.cluster_resources().get("CPU", 1)))
        while waiting or positions:
            while waiting and len(positions) < most_submitted:
                position, task = waiting.popleft()
                positions[remote.remote(_native.VERSION, is_import, task)] = position
            [finished], _ = ray.wait(list(positions))
            outcomes[positions.pop(finished)] = ray.get(finished)
    except Exception as error:
        raise _explain(error) from None
    return outcomes


def has_joined() -> bool:
    ray = sys.modules.get("ray")
    return ray is not None and bool(ray.is_initialized())


def join(address: str) -> None:
    ray = import_ray()
    try:
        _check_reachable(address)
        # Results go to standard output, and Ray's chatter must not.
        with contextlib.redirect_stdout(sys.stderr):
            ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
    except Exception as error:
        raise _native.Error(f"cannot join the Ray cluster at {address}: {error}") from None


def import_ray() -> Any:
    try:
        import ray
    except ImportError:
        raise _native.Error("the Ray engine needs Ray: pip install ray") from None
    return ray


def _check_reachable(address: str) -> None:
    """Ray itself would go on trying for minutes."""
    host, _, port = address.removeprefix("ray://").rpartition(":")
    if host and port.isdecimal():
        socket.create_connection((host.strip("[]"), int(port)), _CONNECT_TIMEOUT_SECONDS).close()


def _explain(error: Exception) -> _native.Error:
    # Ray wraps what a task raises.
    cause = getattr(error, "cause", None) or error
    if isinstance(cause, _native.Error):
        return cause
    last_line = str(cause).strip().rpartition("\n")[2]
    return _native.Error(f"a Ray task failed, and each node needs marey ({type(cause).__name__}: {last_line})")


def _work(version: str, is_import: bool, task: bytes) -> bytes:
    """Runs in Ray's workers."""
    if version != _native.VERSION:
        raise _native.Error(
            f"{socket.gethostname()} has marey {_native.VERSION}, and this is {version}; all nodes need the same"
        )
    return _native.run_task(is_import, task)
