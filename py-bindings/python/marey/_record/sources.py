"""Starts a session, with everything that feeds it."""

from __future__ import annotations

import gc
from collections.abc import Callable

from marey import _native
from marey._record import endings, injection
from marey._record.failures import reraise_if_the_jobs, tell
from marey._record.session import Session
from marey._record.settings import Settings, hang_seconds
from marey._record.source_folders import source_folders


def start_session(
    settings: Settings, attach_targets: Callable[[Session], None], *, is_automatic: bool
) -> Session | None:
    """None, after a message, if the job must run unrecorded."""

    def attach(session: Session) -> None:
        _attach_sources(session)
        if has_other_framework:
            with session.sparing_the_job("GPU work"):
                session.native.attach_gpu([], "free", hang_seconds(), False)
        attach_targets(session)

    try:
        has_other_framework = injection.take_over()
        return Session(settings, attach, is_automatic=is_automatic)
    except Exception as error:
        reraise_if_the_jobs(error)
        tell(f"the job runs unrecorded: {error}")
        return None


def _attach_sources(session: Session) -> None:
    # The callback is native, because Python drops what a callback raises, and one in Python would run pending signal
    # handlers.
    gc.callbacks.append(_native.observe_collection)
    session.undo_at_end(lambda: gc.callbacks.remove(_native.observe_collection))
    endings.attach(session)
    with session.sparing_the_job("the folders of source files"):
        session.native.set_source_folders(source_folders())
    with session.sparing_the_job("Python's stacks"):
        session.native.take_python_stacks()
    session.when_imported("torch", lambda: _attach_pytorch(session))


def _attach_pytorch(session: Session) -> None:
    # That folder imports torch, which a job need not have.
    from marey._record import pytorch

    pytorch.attach(session)
