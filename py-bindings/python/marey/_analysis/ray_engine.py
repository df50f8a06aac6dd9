"""The Ray engine: an import's files and an analysis's ranks as tasks on a cluster."""

from __future__ import annotations

import contextlib
import logging
import os
import re
import socket
import sys
from collections.abc import Callable
from typing import Any

from marey import _native

Engine = Callable[[bool, list[bytes]], list[bytes]]

_RETRIES = 5
_CONNECT_SECONDS = 5
# Ray's defaults are to report its usage, and to listen at the machine's own address.
_LOCAL = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}


def engine_named(name: str | None) -> Engine | None:
    """`None` is this machine's threads. A cluster is joined or started at the first task."""
    if name is None or name == "threads":
        return None
    match = re.fullmatch(r"ray(?::(\S+))?", name) if isinstance(name, str) else None
    if match is None:
        raise _native.Error(f"there is no engine {name!r}; choose threads, ray or ray:HOST:PORT")
    # Ray's own client takes addresses that start with ray://.
    address = name if name.startswith("ray://") else match[1]
    return lambda is_import, tasks: _run(_connected(address), is_import, tasks)


def _connected(address: str | None) -> Any:
    if (loaded := sys.modules.get("ray")) is not None and loaded.is_initialized():
        return loaded
    from unittest import mock

    address = address or os.environ.get("RAY_ADDRESS")
    is_local = address in (None, "", "local")
    with mock.patch.dict(os.environ, _LOCAL if is_local else {}):
        try:
            import ray
        except ImportError:
            raise _native.Error("the Ray engine needs Ray: pip install ray") from None
        try:
            # Results go to standard output, and Ray's chatter must not.
            with contextlib.redirect_stdout(sys.stderr):
                _start(ray) if is_local else _join(ray, str(address))
        except Exception as error:
            place = "start a local Ray cluster" if is_local else f"join the Ray cluster at {address}"
            raise _native.Error(f"cannot {place}: {error}") from None
    return ray


def _start(ray: Any) -> None:
    from unittest import mock

    from ray._private import node, ray_constants

    # With no dashboard Ray still starts its server, only to ask the cloud's metadata address where it is running.
    with (
        mock.patch.object(node.Node, "start_api_server", return_value=None),
        mock.patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False),
    ):
        ray.init(
            "local",
            include_dashboard=False,
            num_gpus=0,
            resources={"TPU": 0},
            _node_ip_address="127.0.0.1",
            logging_level=logging.ERROR,
            log_to_driver=False,
        )


def _join(ray: Any, address: str) -> None:
    # Ray itself would go on trying for minutes.
    host, _, port = address.removeprefix("ray://").rpartition(":")
    if host and port.isdecimal():
        socket.create_connection((host.strip("[]"), int(port)), _CONNECT_SECONDS).close()
    ray.init(address, logging_level=logging.ERROR, log_to_driver=False)


def _run(ray: Any, is_import: bool, tasks: list[bytes]) -> list[bytes]:
    remote = ray.remote(max_retries=_RETRIES)(_work)
    pending = [remote.remote(_native.VERSION, is_import, task) for task in tasks]
    try:
        outcomes: list[bytes] = ray.get(pending)
    except BaseException as error:
        for task in pending:
            ray.cancel(task)
        if not isinstance(error, Exception):
            raise
        cause = getattr(error, "cause", None) or error
        if isinstance(cause, _native.Error):
            raise cause from None
        last_words = str(cause).strip().rpartition("\n")[2]
        raise _native.Error(
            f"a Ray task failed, and each node needs marey ({type(cause).__name__}: {last_words})"
        ) from None
    return outcomes


def _work(version: str, is_import: bool, task: bytes) -> bytes:
    if version != _native.VERSION:
        raise _native.Error(
            f"{socket.gethostname()} has marey {_native.VERSION}, and this is {version}; all nodes need the same"
        )
    return _native.run_task(is_import, task)
