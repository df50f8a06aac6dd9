"""`watch`: following a running job from outside."""

from __future__ import annotations

import contextlib
import json
import math
import os
import time
from collections.abc import Callable, Iterator
from numbers import Real
from typing import Any

from marey import _native
from marey._common.bucket_urls import bucket_address
from marey._common.paths import local_path
from marey._common.scratch import scratch_folder
from marey._common.selection import check_attempt
from marey._live.metrics import Outlets, Publish, publishing

Event = dict[str, Any]

_PAUSE_SECONDS = 2


def watch(
    folder: str | os.PathLike[str],
    *,
    attempt: int | None = None,
    wait: float = 60.0,
    metrics_port: int | str | None = None,
    metrics_file: str | os.PathLike[str] | None = None,
    otlp: str | None = None,
) -> Iterator[Event]:
    """Follow the job in `folder`, and yield each event as a dict with its `kind`, `attempt`, `step` and `text`.

    It ends once nothing has been recording there for `wait` seconds. Meanwhile it can serve the job's figures to
    Prometheus at `metrics_port`, keep them in `metrics_file` for its node exporter, or push them to the URL `otlp`.
    """
    if not isinstance(wait, Real) or math.isnan(wait) or wait < 0:
        raise _native.Error(f"wait is {wait!r}; it must be a number of seconds, at least 0")
    check_attempt(attempt)
    folder = str(bucket_address(folder) or local_path(folder))
    if os.path.isfile(folder):
        raise _native.Error(f"{folder!r} is a file; give the folder of `marey record -o`")
    outlets = Outlets.checked(folder, metrics_port, metrics_file, otlp)
    return (
        _follow_and_publish(folder, attempt, wait, outlets) if outlets.are_wanted() else _follow(folder, attempt, wait)
    )


def _follow_and_publish(folder: str, attempt: int | None, wait: float, outlets: Outlets) -> Iterator[Event]:
    with publishing(outlets) as publish:
        yield from _follow(folder, attempt, wait, publish)


def _follow(folder: str, attempt: int | None, wait: float, publish: Publish | None = None) -> Iterator[Event]:
    with _on_disk(folder) as (path, refresh):
        yield from _keep_looking(_native.Watcher(path, attempt), refresh, wait, publish)


@contextlib.contextmanager
def _on_disk(folder: str) -> Iterator[tuple[str, Callable[[], None]]]:
    """The folder or a bucket's copy, and what brings that up to date."""
    address = bucket_address(folder)
    if address is None:
        yield folder, lambda: None
        return
    from marey._buckets.mirror import Mirror

    with scratch_folder() as scratch:
        mirror = Mirror(address, scratch)
        yield str(mirror.path), mirror.refresh


def _keep_looking(
    watcher: _native.Watcher, refresh: Callable[[], None], wait: float, publish: Publish | None
) -> Iterator[Event]:
    alive_at = time.monotonic()
    while True:
        began = time.monotonic()
        has_waited = began - alive_at >= wait
        try:
            refresh()
            look = json.loads(watcher.look(publish is not None))
        except _native.Error:
            # The job may not have written anything yet.
            if has_waited:
                raise
        else:
            if look["is_recording"]:
                alive_at = time.monotonic()
            if publish is not None:
                publish(look["gauges"])
            yield from look["events"]
            if has_waited and not look["is_recording"]:
                return
        # A large job is looked at less often, since this may share a machine with it.
        time.sleep(max(_PAUSE_SECONDS, 3 * (time.monotonic() - began)))
