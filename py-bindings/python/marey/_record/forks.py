"""A forked child records nothing, unless it turns out to be a daemon that has taken the job over."""

from __future__ import annotations

import dataclasses
import os
import sys

from marey._record import lineage
from marey._record.session import Session


@dataclasses.dataclass(frozen=True)
class _Fork:
    """The recording that this process was forked from, and what the process was at that moment."""

    session: Session
    unix_session: int
    multiprocessing_parent: object


_fork: _Fork | None = None


def go_on_in_daemon() -> None:
    """To be called where the job trains and nothing records. A forked child that has called `setsid` is the job now."""
    global _fork
    fork = _fork
    if fork is None or os.getsid(0) == fork.unix_session:
        return
    _fork = None
    if _multiprocessing_parent() is fork.multiprocessing_parent:
        session = fork.session
        session.reopen(dataclasses.replace(session.settings, counts_from=session.steps.current))


def _go_quiet_in_child() -> None:
    global _fork
    lineage.forget_series()
    session = Session.current
    if session is not None:
        session.suspend_in_forked_child()
        _fork = _Fork(session, os.getsid(0), _multiprocessing_parent())


def _multiprocessing_parent() -> object:
    """An object that changes in a child which multiprocessing starts."""
    processes = sys.modules.get("multiprocessing.process")
    return None if processes is None else processes.parent_process()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_go_quiet_in_child)
