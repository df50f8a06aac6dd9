"""`capture`: asking a running job for full steps."""

from __future__ import annotations

import os
from typing import NamedTuple

from marey import _native
from marey._common.bucket_urls import Address, bucket_address
from marey._common.paths import local_path
from marey._common.scratch import scratch_folder

_MOST_STEPS = 100_000


def capture(folder: str | os.PathLike[str], count: int = 10) -> range:
    """Ask the job that is recording into `folder` for its next `count` steps in full, on all ranks.

    It returns at once, with the steps' numbers. They begin a few seconds from now.
    """
    return request_capture(folder, count).steps


class Request(NamedTuple):
    steps: range
    # Until those steps are over.
    wait_ns: int
    wait_in_words: str


def request_capture(folder: str | os.PathLike[str], count: int) -> Request:
    if not isinstance(count, int) or not 0 < count <= _MOST_STEPS:
        raise _native.Error(f"count is {count!r}; it must be a whole number of steps, from 1 to {_MOST_STEPS:,}")
    address = bucket_address(folder)
    return _request_in(local_path(folder), count) if address is None else _request_through(address, count)


def _request_in(folder: str, count: int) -> Request:
    first, end, wait_ns, wait_in_words = _native.capture(folder, count)
    return Request(range(first, end), wait_ns, wait_in_words)


def _request_through(address: Address, count: int) -> Request:
    from marey._buckets.mirror import Mirror

    with scratch_folder() as scratch:
        mirror = Mirror(address, scratch)
        mirror.fetch_processes()
        request = _request_in(str(mirror.path), count)
        mirror.send_capture_request()
    return request
