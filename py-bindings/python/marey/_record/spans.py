"""`marey.span`."""

from __future__ import annotations

import contextlib
from types import TracebackType
from typing import Any, cast

from marey import _native
from marey._record.session import Session
from marey._record.settings import SPAN_KINDS, SpanKind
from marey._record.tracers import Function, disguise, is_compiling, scripted_as


class _NoSpan:
    """What a span is in TorchScript, which compiles this class."""

    def __init__(self) -> None:
        pass

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: Any, error: Any, traceback: Any) -> None:
        pass


def _no_span(name: str, kind: str = "annotation") -> _NoSpan:
    return _NoSpan()


@scripted_as(_no_span)
def span(name: str, kind: SpanKind = "annotation") -> Span:
    """Name a stretch of host work, as a `with` block or a decorator. It does nothing while nothing is recording."""
    if is_compiling():
        # Inside any context manager that it does not know, a graph break makes torch.compile give up the function.
        return cast(Span, contextlib.nullcontext())
    return Span(name, kind)


class Span:
    def __init__(self, name: str, kind: SpanKind) -> None:
        self.name = name
        self._kind = kind
        # The recorder's key for each entry that has not ended, or None where nothing was recording.
        self._keys: list[int | None] = []

    def __call__(self, function: Function) -> Function:
        # TorchScript would take the next two names for the function's own, so they are unlike any.
        marey_function = function

        def marey_scope() -> Span:
            return span(self.name, self._kind)

        def wrapper(*args: Any, **kwargs: Any) -> Any:
            with marey_scope():
                return marey_function(*args, **kwargs)

        return disguise(wrapper, function)

    def __enter__(self) -> None:
        if not is_compiling():
            self.begin()

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if not is_compiling():
            self.end()

    def begin(self) -> None:
        session = Session.current
        if session is not None and self._kind not in SPAN_KINDS:
            session.warn(f"a span's kind is {self._kind!r}, not one of {', '.join(SPAN_KINDS)}; it is an annotation")
            self._kind = "annotation"
        self._keys.append(None if session is None else _native.begin_span(str(self.name), self._kind))

    def end(self) -> None:
        key = self._keys.pop() if self._keys else None
        if key is not None:
            _native.end_span(key, self._kind)
