"""`record`, `span` and `step`."""

from __future__ import annotations

import operator
import os
from collections.abc import Iterable, Mapping
from types import TracebackType
from typing import Literal

from marey import _native
from marey._analysis.results import Stragglers
from marey._live import verdict as _live
from marey._record import autostart as _autostart
from marey._record.failures import reraise_if_the_jobs, tell
from marey._record.session import Session
from marey._record.settings import (
    DEFAULT_FULL_BUDGET_BYTES,
    DEFAULT_FULL_EVERY,
    Settings,
    SpanKind,
    is_disabled,
    parse_size,
)
from marey._record.spans import span
from marey._record.targets import Targets
from marey._record.tracers import is_tracing, scripted_as


def record(
    folder: str | os.PathLike[str],
    *,
    detail: Literal["full", "light"] = "full",
    steps: str | range | tuple[int, int] | None = None,
    batch_size: int | None = None,
    full_every: int = DEFAULT_FULL_EVERY,
    full_budget_bytes: int = DEFAULT_FULL_BUDGET_BYTES,
    graph: bool = False,
    full_budget: int | str | None = None,
    max_size: int | str | None = None,
    spool: str | os.PathLike[str] | None = None,
    step_on: str | None = None,
    span: Mapping[SpanKind, str | Iterable[str]] | None = None,
    first_step: int = 0,
) -> Recording:
    """Record this process into `folder`, which all ranks share, for the length of a `with` block.

    `full` has every operator. `light` has steps, collectives, loading, garbage collection and annotations, and a
    full step once in `full_every`. `steps="10:20"` records only steps 10 to 19; without it, `full` drops to `light`
    once this rank has written `full_budget`. `batch_size` is samples per rank and step. `graph` also
    captures the model's graph in the first step, for `marey.place`.

    `max_size`, such as `"2GB"`, bounds this process's files, and `spool` is a local folder for its journals. `step_on`
    and the values of `span` are annotations, or functions as `"module:function"`. Steps count from `first_step`.

    Bad arguments raise `marey.Error` here. Nothing is raised later: a folder that cannot be written gives a warning.
    """
    if is_disabled():
        return Recording(None)
    if full_budget is not None:
        full_budget_bytes = parse_size(full_budget) if isinstance(full_budget, str) else full_budget
    settings = Settings.checked(folder, detail, steps, batch_size, full_every, full_budget_bytes, graph)
    return Recording(settings.with_storage(max_size, spool).with_steps_and_spans(step_on, span, first_step))


class Recording:
    """What `marey.record` returns."""

    def __init__(self, settings: Settings | None) -> None:
        self._settings = settings
        self._session: Session | None = None
        self._is_owner = False

    def __enter__(self) -> Recording:
        if self._settings is None:
            return self
        _autostart.give_way_to(self._settings.folder)
        if (running := Session.current) is not None:
            tell(f"already recording into {running.settings.folder}; that recording goes on instead")
            self._session = running
            return self
        try:
            self._session, self._is_owner = Session(self._settings, _follow_targets), True
        except Exception as error:
            reraise_if_the_jobs(error)
            tell(f"the job runs unrecorded: {error}")
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if self._session is not None and self._is_owner:
            self._session.close()
        self._session, self._is_owner = None, False

    def stragglers(self, last: int = 20, *, timeout: float = 30.0) -> Stragglers:
        """The verdict on the last steps of the running job. Call it on every rank, and each gets the same result.

        It goes through the rendezvous store, and so needs no shared folder and none of the job's groups. It returns
        within `timeout` seconds; the verdict is `inconclusive` if a rank did not take part.
        """
        if self._settings is not None:
            if not isinstance(last, int) or not 0 < last < 2**31:
                raise _native.Error(f"last is {last!r}; it must be a whole number of steps, at least 1")
            if not isinstance(timeout, int | float) or not 0 < timeout <= 86_400:
                raise _native.Error(f"timeout is {timeout!r}; it must be a number of seconds, above 0 and up to a day")
        with span("marey.stragglers"):
            return _live.stragglers(self._session and self._session.latest, last, timeout)


def _follow_targets(session: Session) -> None:
    with session.sparing_the_job("the targets of step_on and span"):
        targets = Targets(session.settings)
        targets.report_to(session)
        session.undo_at_end(targets.remove)


def _no_step(number: int | None = None) -> None:
    pass


@scripted_as(_no_step)
def step(number: int | None = None) -> None:
    """End the current step and begin the next, which gets `number` if it is given.

    Once this has been called, optimizers no longer end steps. It does nothing while nothing is recording.
    """
    if is_tracing():
        return
    is_start = Session.current is None
    if is_start:
        _autostart.start()
    if (session := Session.current) is None:
        return
    try:
        number = None if number is None else operator.index(number)
    except TypeError:
        session.warn("marey.step() was given a number that is not whole; it counts on instead")
        number = None
    if is_start and number is None:
        session.is_stepped_by_hand = True
    else:
        session.step_by_hand(number)
