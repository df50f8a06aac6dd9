"""The ways in which a process ends or becomes another program, and what becomes of its recording in each."""

from __future__ import annotations

import atexit
import contextlib
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any

from marey._record.lineage import SERIES_VARIABLE
from marey._record.session import Session


def attach(session: Session) -> None:
    def around_exit(leave: Callable[[int], None], status: int) -> None:
        # A child of multiprocessing leaves this way, once its last thread has ended. Any other caller that reports a
        # failure may be a watchdog, which nothing must hold up. The frame in between is the wrapper's.
        caller = sys._getframe(2).f_globals.get("__name__", "")
        try:
            if status == 0 or caller.startswith("multiprocessing."):
                session.close()
        finally:
            leave(status)

    def around_execv(execute: Callable[..., None], path: Any, argv: Any) -> None:
        with _handing_over(session, path) as variables:
            os.environ.update(variables)
            execute(path, argv)

    def around_execve(execute: Callable[..., None], path: Any, argv: Any, env: Any) -> None:
        with _handing_over(session, path) as variables:
            execute(path, argv, {**env, **variables})

    atexit.register(session.close)
    session.undo_at_end(lambda: atexit.unregister(session.close))
    session.wrap(os, "_exit", around_exit)
    # The other forms of `exec` call these two.
    session.wrap(os, "execv", around_execv)
    session.wrap(os, "execve", around_execve)


@contextlib.contextmanager
def _handing_over(session: Session, program: Any) -> Iterator[dict[str, str]]:
    """Suspends the recording, since an `exec` ends its threads. Yields the variables by which steps count on."""
    # `execvp` tries each folder of PATH in turn, and most of those calls are bound to fail.
    if not isinstance(program, int) and not os.access(program, os.X_OK):
        yield {}
        return
    session.suspend(discard=session.is_automatic and not session.steps.has_finished_step)
    try:
        if session.has_joined_group:
            # Ranks that begin again make new groups, and need not have stopped in one step. That is a new attempt.
            yield {}
        else:
            yield {SERIES_VARIABLE: session.series.for_next_program()}
    finally:
        # Only an `exec` that has failed comes back.
        os.environ.pop(SERIES_VARIABLE, None)
        session.reopen(session.settings)
