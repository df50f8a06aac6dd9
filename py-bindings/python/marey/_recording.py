"""`record`, `span` and `step`."""

from __future__ import annotations

import contextlib
import operator
import os
import sys
from types import TracebackType
from typing import Literal

from marey import _autostart, _native
from marey._session import Session, tell
from marey._settings import DEFAULT_FULL_BUDGET_BYTES, DEFAULT_FULL_EVERY, Settings, is_disabled

SpanKind = Literal["annotation", "data_loading", "compilation", "checkpoint"]
_SPAN_KINDS = ("annotation", "data_loading", "compilation", "checkpoint")


def record(
    folder: str | os.PathLike[str],
    *,
    detail: Literal["full", "light"] = "full",
    steps: str | range | tuple[int, int] | None = None,
    batch_size: int | None = None,
    full_every: int = DEFAULT_FULL_EVERY,
    full_budget_bytes: int = DEFAULT_FULL_BUDGET_BYTES,
) -> Recording:
    """Record this process into `folder`, which all ranks share, for the length of a `with` block.

    `full` has every operator. `light` has steps, collectives, loading, garbage collection and annotations, and a
    full step once in `full_every`. `steps="10:20"` records only steps 10 to 19; without it, `full` drops to `light`
    once this rank has written `full_budget_bytes`. `batch_size` is samples per rank and step.

    Bad arguments raise `marey.Error` here. Nothing is raised later: a folder that cannot be written gives a warning.
    """
    if is_disabled():
        return Recording(None)
    return Recording(Settings.checked(folder, detail, steps, batch_size, full_every, full_budget_bytes))


class Recording:
    """What `marey.record` returns."""

    def __init__(self, settings: Settings | None) -> None:
        self._settings = settings
        self._session: Session | None = None
        self._is_owner = False

    def __enter__(self) -> Recording:
        if self._settings is None:
            return self
        if (running := Session.current) is not None:
            tell(f"already recording into {running.settings.folder}; that recording goes on instead")
            self._session = running
            return self
        try:
            self._session, self._is_owner = Session(self._settings), True
        except _native.Error as error:
            tell(f"the job runs unrecorded: {error}")
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if self._session is not None and self._is_owner:
            self._session.close()
        self._session, self._is_owner = None, False


def step(number: int | None = None) -> None:
    """End the current step and begin the next, which gets `number` if it is given.

    Once this has been called, optimizers no longer end steps. It does nothing while nothing is recording.
    """
    if _is_compiling():
        return
    if (session := Session.current) is None:
        _autostart.start()
        if (session := Session.current) is not None:
            session.is_stepped_by_hand = True
            session.step_by_hand(session.step if number is None else number)
    else:
        try:
            number = None if number is None else operator.index(number)
        except TypeError:
            session.warn("marey.step() was given a number that is not whole; it counts on instead")
            number = None
        session.step_by_hand(number)


class span(contextlib.ContextDecorator):
    """Name a stretch of host work, as a `with` block or a decorator. It does nothing while nothing is recording."""

    def __init__(self, name: str, kind: SpanKind = "annotation") -> None:
        self._name, self._kind = name, kind
        self._keys: list[int | None] = []

    def _recreate_cm(self) -> span:
        # A decorated function may run on several threads at once.
        return span(self._name, self._kind)

    def __enter__(self) -> None:
        if _is_compiling():
            return
        session = Session.current
        if session is not None and self._kind not in _SPAN_KINDS:
            session.warn(f"a span's kind is {self._kind!r}, not one of {', '.join(_SPAN_KINDS)}; it is an annotation")
            self._kind = "annotation"
        self._keys.append(None if session is None else _native.begin_span(str(self._name), self._kind))

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if not _is_compiling() and self._keys and (key := self._keys.pop()) is not None:
            _native.end_span(key, self._kind)


def _is_compiling() -> bool:
    """Inside compiled code marey's calls vanish, rather than break the graph."""
    return "torch.compiler" in sys.modules and bool(sys.modules["torch.compiler"].is_compiling())
