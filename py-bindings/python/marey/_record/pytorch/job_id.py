"""An id that the ranks of one job share through their store, and that no other job has.

Two jobs on different hosts may have the same port, the same launcher's id and even the same name for their first host.
"""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from marey._record.pytorch.groups import innermost_store
from marey._record.session import Session

_KEY = "marey/job"
_TIMEOUT_SECONDS = 1


def attach(session: Session) -> None:
    def after_new_default_group(update: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        update(*args, **kwargs)
        with session.sparing_the_job("the job's id"):
            _learn_id(session)

    if dist.is_available():
        session.wrap(dist.distributed_c10d, "_update_default_pg", after_new_default_group)
        _learn_id(session)


def _learn_id(session: Session) -> None:
    if session.has_joined_group or not dist.is_initialized():
        return
    session.has_joined_group = True
    store: Any = dist.distributed_c10d._get_default_store()
    # Other stores, such as the placeholders of MPI and of fake groups, may be each rank's own.
    if type(innermost_store(store)).__name__ not in ("TCPStore", "FileStore"):
        return

    def ask() -> None:
        # The first rank's proposal stays, and no rank waits for another. Without an id, hosts and times must do.
        with contextlib.suppress(Exception):
            session.native.set_store_id(store.compare_set(_KEY, "", os.urandom(8).hex()).decode())

    # A store can block for good, so it is left to a thread that can be abandoned.
    thread = threading.Thread(target=ask, name="marey-store", daemon=True)
    thread.start()
    thread.join(_TIMEOUT_SECONDS)
