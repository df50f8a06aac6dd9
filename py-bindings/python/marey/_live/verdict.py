"""The verdict on stragglers, from inside the running job."""

from __future__ import annotations

import json
import sys
import threading
import time
import zlib
from collections.abc import Callable
from typing import Any

from marey import _native
from marey._analysis.results import Stragglers
from marey._live import exchange

# What one rank may send, and all of them together, compressed. A larger history is cut to fewer steps.
_RANK_BYTES = 16 << 20
_JOB_BYTES = 256 << 20
# The share of the timeout that the thread gets. Its deadline comes first, so that it has time to say what was missing.
_THREADS_SHARE = 0.9


def stragglers(recorder: _native.Recorder, last: int, timeout: float) -> Stragglers:
    deadline = time.monotonic() + timeout * _THREADS_SHARE
    results: list[Stragglers] = []

    def work() -> None:
        try:
            _judge(recorder, last, deadline, deliver=results.append)
        except BaseException as error:  # a panic in Rust is no Exception
            results.append(inconclusive(f"the ranks could not compare their steps ({type(error).__name__}: {error})"))

    # The disk and the store can both block for good, so they are left to a thread that can be abandoned.
    thread = threading.Thread(target=work, name="marey-stragglers", daemon=True)
    thread.start()
    thread.join(timeout)
    return results[0] if results else inconclusive(f"the store or the trace's folder gave no answer in {timeout:g} s")


def inconclusive(reason: str) -> Stragglers:
    empty_json, _ = _native.stragglers_of_excerpts([], [])
    content = json.loads(empty_json)
    content["warnings"] = [reason]
    content["warning_details"] = [{"kind": "other", "severity": "caution", "text": reason}]
    return Stragglers(json.dumps(content), "Inconclusive: there are no steps to compare.")


def _judge(recorder: _native.Recorder, last: int, deadline: float, deliver: Callable[[Stragglers], None]) -> None:
    """Rank 0 delivers its verdict before it sends it, so that it has one even if the store then blocks."""
    dist: Any = sys.modules.get("torch.distributed")
    if dist is None or not dist.is_available() or not dist.is_initialized() or dist.get_world_size() == 1:
        deliver(Stragglers(*_native.stragglers_of_excerpts([recorder.history(last)], [])))
        return
    rank = dist.get_rank()
    world_size = dist.get_world_size()
    store = dist.distributed_c10d._get_default_store()
    history = _history(recorder, last, limit_bytes=min(_RANK_BYTES, _JOB_BYTES // world_size))
    if rank != 0:
        deliver(_ask_rank_0(store, rank, history, deadline))
        return
    with exchange.answering(store, world_size, deadline) as (histories, send):
        histories[0] = history
        missing_ranks = [rank for rank in range(world_size) if not histories.get(rank)]
        excerpts = [history for history in histories.values() if history]
        json_and_text = _native.stragglers_of_excerpts(excerpts, missing_ranks)
        deliver(Stragglers(*json_and_text))
        send(zlib.compress(json.dumps(json_and_text).encode()))


def _ask_rank_0(store: exchange.Store, rank: int, history: bytes, deadline: float) -> Stragglers:
    answer = exchange.ask(store, rank, history, deadline)
    if answer is None:
        return inconclusive(
            "rank 0 gave no verdict in time; every rank must call stragglers() at about the same moment"
        )
    return Stragglers(*json.loads(zlib.decompress(answer)))


def _history(recorder: _native.Recorder, steps: int, limit_bytes: int) -> bytes:
    """Empty if there is none to send, which spares the others the wait."""
    try:
        while steps > 0:
            history = recorder.history(steps)
            if len(history) <= limit_bytes:
                return history
            steps = steps * limit_bytes // len(history)
    except _native.Error:  # the folder has failed, which has been warned of
        pass
    return b""
