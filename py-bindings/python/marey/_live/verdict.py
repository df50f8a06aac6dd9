"""The verdict on stragglers, from inside the running job."""

from __future__ import annotations

import json
import sys
import threading
import time
import zlib
from typing import Any

from marey import _native
from marey._analysis.results import Stragglers
from marey._live import exchange as _exchange
from marey._record.session import Session

# What one rank may send, and all of them together, compressed. A larger history is cut to fewer steps.
_RANK_BYTES = 16 << 20
_JOB_BYTES = 256 << 20
# The thread's own deadline comes first, so that it has time to say what was missing.
_MARGIN = 0.1


def stragglers(session: Session | None, last: int, timeout: float) -> Stragglers:
    if session is None or not session.is_recording:
        return _inconclusive("nothing is being recorded; after the recording, use marey.open(folder).stragglers()")
    with session.sparing_the_job("the latest work"):
        for action in [*session.before_mark, *session.before_reading]:
            action()
    deadline = time.monotonic() + timeout * (1 - _MARGIN)
    results: list[Stragglers] = []

    def work() -> None:
        try:
            _confer(session, last, deadline, results)
        except BaseException as error:  # a panic in Rust is no Exception
            results.append(_inconclusive(f"the ranks could not compare their steps ({type(error).__name__}: {error})"))

    # The disk and the store can both block for good, so they are left to a thread that can be abandoned.
    thread = threading.Thread(target=work, name="marey-stragglers", daemon=True)
    thread.start()
    thread.join(timeout)
    return results[0] if results else _inconclusive(f"the store or the trace's folder gave no answer in {timeout:g} s")


def _confer(session: Session, last: int, deadline: float, results: list[Stragglers]) -> None:
    dist: Any = sys.modules.get("torch.distributed")
    if dist is None or not dist.is_available() or not dist.is_initialized() or dist.get_world_size() == 1:
        results.append(Stragglers(*_native.stragglers_of_excerpts([session.native.history(last)], [])))
        return
    rank, world_size, store = dist.get_rank(), dist.get_world_size(), dist.distributed_c10d._get_default_store()
    history = _history(session, last, min(_RANK_BYTES, _JOB_BYTES // world_size))
    if rank != 0:
        answer = _exchange.ask(store, rank, history, deadline)
        silence = "rank 0 gave no verdict in time; every rank must call stragglers() at about the same moment"
        results.append(_inconclusive(silence) if answer is None else Stragglers(*json.loads(zlib.decompress(answer))))
        return
    with _exchange.answering(store, world_size, deadline) as (histories, send):
        histories[0] = history
        missing = [rank for rank in range(world_size) if not histories.get(rank)]
        verdict = _native.stragglers_of_excerpts([history for history in histories.values() if history], missing)
        results.append(Stragglers(*verdict))
        send(zlib.compress(json.dumps(verdict).encode()))


def _history(session: Session, steps: int, limit: int) -> bytes:
    """Empty if there is none to send, which spares the others the wait."""
    try:
        while len(history := session.native.history(steps)) > limit and steps > 0:
            steps = steps * limit // len(history)
    except _native.Error:  # the folder has failed, which has been warned of
        return b""
    return history if steps > 0 else b""


def _inconclusive(reason: str) -> Stragglers:
    content = json.loads(_native.stragglers_of_excerpts([], [])[0])
    content["warnings"] = [reason]
    content["warning_details"] = [{"kind": "other", "severity": "caution", "text": reason}]
    return Stragglers(json.dumps(content), "Inconclusive: there are no steps to compare.")
