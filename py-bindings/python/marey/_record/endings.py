"""The ways in which a process ends or goes on as another, and what becomes of its recording in each."""

from __future__ import annotations

import atexit
import dataclasses
import os
import sys
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from marey._record.lineage import SERIES_VARIABLE

if TYPE_CHECKING:
    from marey._record.session import Session


def watch(session: Session) -> None:
    def before_exit(leave: Callable[[int], None], status: int) -> None:
        # A child of multiprocessing leaves this way, once its last thread has ended. Any other caller that reports a
        # failure may be a watchdog, which nothing must hold up.
        caller = sys._getframe(2).f_globals.get("__name__", "")
        try:
            if status == 0 or caller.startswith("multiprocessing."):
                session.close()
        finally:
            leave(status)

    def before_execv(execute: Callable[..., None], path: Any, argv: Any) -> None:
        def replace(variables: Mapping[str, str]) -> None:
            os.environ.update(variables)
            execute(path, argv)

        _replace_program(session, path, replace)

    def before_execve(execute: Callable[..., None], path: Any, argv: Any, env: Any) -> None:
        _replace_program(session, path, lambda variables: execute(path, argv, {**env, **variables}))

    atexit.register(session.close)
    session.undo_at_end(lambda: atexit.unregister(session.close))
    session.wrap(os, "_exit", before_exit)
    # The other forms of `exec` call these two.
    session.wrap(os, "execv", before_execv)
    session.wrap(os, "execve", before_execve)


def _replace_program(session: Session, path: Any, replace: Callable[[Mapping[str, str]], None]) -> None:
    """Closes the recording, since an `exec` ends its threads, and lets the next program's steps count on."""
    # `execvp` tries each folder of PATH in turn.
    if not isinstance(path, int) and not os.access(path, os.X_OK):
        return replace({})
    session.suspend(discard=session.is_automatic and not session.has_finished_step)
    try:
        # Ranks that begin again make new groups, and need not have stopped in one step. That is a new attempt.
        replace({} if session.has_joined_group else {SERIES_VARIABLE: session.series.for_next_program()})
    finally:
        # The `exec` has failed.
        os.environ.pop(SERIES_VARIABLE, None)
        session.reopen(session.settings)


@dataclasses.dataclass(frozen=True)
class _Fork:
    """The recording that this process was forked from, and what it was at that moment."""

    session: Session
    unix_session: int
    multiprocessing_parent: object


_fork: _Fork | None = None


def note_fork(session: Session) -> None:
    global _fork
    _fork = _Fork(session, os.getsid(0), _multiprocessing_parent())


def go_on_in_daemon() -> None:
    """For where the job trains and nothing records. A forked child that has called `setsid` is the job now."""
    global _fork
    if _fork is None or os.getsid(0) == _fork.unix_session:
        return
    fork, _fork = _fork, None
    if _multiprocessing_parent() is fork.multiprocessing_parent:
        fork.session.reopen(dataclasses.replace(fork.session.settings, counts_from=fork.session.step))


def _multiprocessing_parent() -> object:
    """It changes in a child that multiprocessing starts."""
    processes = sys.modules.get("multiprocessing.process")
    return None if processes is None else processes.parent_process()
