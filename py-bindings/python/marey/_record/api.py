"""`marey.record` and `marey.step`."""

from __future__ import annotations

import operator
import os
from collections.abc import Iterable, Mapping
from types import TracebackType
from typing import TYPE_CHECKING

from marey import _native
from marey._common.selection import Steps
from marey._record import autostart
from marey._record.failures import tell
from marey._record.session import Session
from marey._record.settings import DEFAULT_FULL_EVERY, Level, Settings, SpanKind, checked_settings, is_disabled
from marey._record.sources import start_session
from marey._record.spans import span
from marey._record.targets import Targets
from marey._record.tracers import is_tracing, scripted_as

if TYPE_CHECKING:
    from marey._analysis.results import Stragglers

_LONGEST_TIMEOUT_SECONDS = 24 * 60 * 60


def record(
    folder: str | os.PathLike[str],
    *,
    detail: Level = "auto",
    steps: Steps = None,
    batch_size: int | None = None,
    full_every: int = DEFAULT_FULL_EVERY,
    graph: bool = False,
    full_budget: int | str | None = None,
    max_size: int | str | None = None,
    spool: str | os.PathLike[str] | None = None,
    step_on: str | None = None,
    span: Mapping[SpanKind, str | Iterable[str]] | None = None,
    first_step: int = 0,
) -> Recording:
    """Record this process into `folder`, which all ranks share, for the length of a `with` block.

    `full` has every operator and kernel. `light` has steps, collectives, loading, garbage collection and annotations,
    and the operators of one step in `full_every`. `auto` is full for 64 steps, and then light but for a few full steps
    when the job slows down. `off` records nothing until `marey.capture` asks.

    `steps="10:20"` records only steps 10 to 19; without it, full steps give way to light ones once this rank has
    written `full_budget`, 1 GiB unless given. `batch_size` is samples per rank and step. `graph` also captures the
    model's graph in the first step, for `marey.place`.

    `max_size`, such as `"2GB"`, bounds this process's files, and `spool` is a local folder for its journals. `step_on`
    and the values of `span` are annotations, or functions as `"module:function"`. Steps count from `first_step`.

    Bad arguments raise `marey.Error` here. Nothing is raised later: a folder that cannot be written gives a warning.
    """
    if is_disabled():
        return Recording(None)
    settings = checked_settings(
        folder,
        detail=detail,
        steps=steps,
        batch_size=batch_size,
        full_every=full_every,
        full_budget=full_budget,
        graph=graph,
        max_size=max_size,
        spool=spool,
        step_on=step_on,
        spans=span,
        first_step=first_step,
    )
    return Recording(settings)


class Recording:
    """What `marey.record` returns."""

    def __init__(self, settings: Settings | None) -> None:
        self._settings = settings
        self._session: Session | None = None
        self._is_owner = False

    def __enter__(self) -> Recording:
        if self._settings is None:
            return self
        autostart.give_way_to(self._settings.folder)
        running = Session.current
        if running is not None:
            tell(f"already recording into {running.settings.folder}; that recording goes on instead")
            self._session = running
            return self
        self._session = start_session(self._settings, _attach_targets, is_automatic=False)
        self._is_owner = True
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if self._session is not None and self._is_owner:
            self._session.close()
        self._session = None
        self._is_owner = False

    def metrics(self) -> dict[str, float]:
        """Figures of this rank's last 20 steps, such as `marey/step_seconds`, for `wandb.log` and the like.

        It never waits, and needs no other rank. It is empty until about half a second after the first step.
        """
        return {} if self._session is None else self._session.latest.metrics()

    def stragglers(self, last: int = 20, *, timeout: float = 30.0) -> Stragglers:
        """The verdict on the last steps of the running job. Call it on every rank, and each gets the same result.

        It goes through the rendezvous store, and so needs no shared folder and none of the job's groups. It returns
        within `timeout` seconds; the verdict is `inconclusive` if a rank did not take part.
        """
        if self._settings is not None:
            if not isinstance(last, int) or not 0 < last < 2**31:
                raise _native.Error(f"last is {last!r}; it must be a whole number of steps, at least 1")
            if not isinstance(timeout, int | float) or not 0 < timeout <= _LONGEST_TIMEOUT_SECONDS:
                raise _native.Error(f"timeout is {timeout!r}; it must be a number of seconds, above 0 and up to a day")
        # Only a job that asks for a verdict loads the analysis.
        from marey._live import verdict

        with span("marey.stragglers"):
            session = None if self._session is None else self._session.latest
            if session is None or not session.is_recording:
                return verdict.inconclusive(
                    "nothing is being recorded; after the recording, use marey.open(folder).stragglers()"
                )
            with session.sparing_the_job("the latest work"):
                for action in [*session.before_mark, session.native.flush_gpu]:
                    action()
            return verdict.stragglers(session.native, last, timeout)


def _attach_targets(session: Session) -> None:
    with session.sparing_the_job("the targets of step_on and span"):
        targets = Targets(session.settings)
        targets.report_to(session)
        session.undo_at_end(targets.remove)


def _no_step(number: int | None = None) -> None:
    """What `step` is in TorchScript."""


@scripted_as(_no_step)
def step(number: int | None = None) -> None:
    """End the current step and begin the next, which gets `number` if it is given.

    Once this has been called, optimizers no longer end steps. It does nothing while nothing is recording.
    """
    if is_tracing():
        return
    session = Session.current
    is_start = session is None
    if session is None:
        autostart.start()
        session = Session.current
        if session is None:
            return
    if number is not None:
        try:
            number = operator.index(number)
        except TypeError:
            session.warn("marey.step() was given a number that is not whole; it counts on instead")
            number = None
    if is_start and number is None:
        # The recording has begun with this call, so there is no step to end.
        session.steps.is_stepped_by_hand = True
    else:
        session.step_by_hand(number)
