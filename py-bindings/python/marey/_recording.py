"""`record`, `span` and `step`."""

from __future__ import annotations

import contextlib
import functools
import operator
import os
import sys
from collections.abc import Callable
from types import TracebackType
from typing import Any, Literal, TypeVar, cast

from marey import _autostart, _live, _native
from marey._failures import reraise_if_the_jobs, tell
from marey._results import Stragglers
from marey._session import Session
from marey._settings import DEFAULT_FULL_BUDGET_BYTES, DEFAULT_FULL_EVERY, Settings, is_disabled

Function = TypeVar("Function", bound=Callable[..., Any])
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
    graph: bool = False,
) -> Recording:
    """Record this process into `folder`, which all ranks share, for the length of a `with` block.

    `full` has every operator. `light` has steps, collectives, loading, garbage collection and annotations, and a
    full step once in `full_every`. `steps="10:20"` records only steps 10 to 19; without it, `full` drops to `light`
    once this rank has written `full_budget_bytes`. `batch_size` is samples per rank and step. `graph` also
    captures the model's graph in the first step, for `marey.place`.

    Bad arguments raise `marey.Error` here. Nothing is raised later: a folder that cannot be written gives a warning.
    """
    if is_disabled():
        return Recording(None)
    return Recording(Settings.checked(folder, detail, steps, batch_size, full_every, full_budget_bytes, graph))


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
            self._session, self._is_owner = Session(self._settings), True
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
            return _live.stragglers(self._session, last, timeout)


def step(number: int | None = None) -> None:
    """End the current step and begin the next, which gets `number` if it is given.

    Once this has been called, optimizers no longer end steps. It does nothing while nothing is recording.
    """
    if _is_compiling():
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


def span(name: str, kind: SpanKind = "annotation") -> _Span:
    """Name a stretch of host work, as a `with` block or a decorator. It does nothing while nothing is recording."""
    if _is_compiling():
        # Inside any context manager that it does not know, a graph break makes torch.compile give up the function.
        return cast(_Span, contextlib.nullcontext())
    return _Span(name, kind)


class _Span:
    def __init__(self, name: str, kind: SpanKind) -> None:
        self._name, self._kind = name, kind
        self._keys: list[int | None] = []

    def __call__(self, function: Function) -> Function:
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            with span(self._name, self._kind):
                return function(*args, **kwargs)

        # torch.compile keeps its graphs by code object, and would take each decorated function for a recompilation.
        wrapper.__code__ = wrapper.__code__.replace()
        return cast(Function, functools.wraps(function)(wrapper))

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
    compiler: Any = sys.modules.get("torch.compiler")
    # Another thread may be halfway through importing it.
    return hasattr(compiler, "is_dynamo_compiling") and bool(compiler.is_dynamo_compiling())
