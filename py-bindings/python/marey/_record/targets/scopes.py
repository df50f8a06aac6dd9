"""What happens around a target: a span, or the end of a step."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from marey._record.session import Session
from marey._record.spans import Span
from marey._record.tracers import is_tracing

# Makes the context manager that is entered around one use of a target.
Scope = Callable[[], contextlib.AbstractContextManager[None]]


class TargetSpan(Span):
    """The span of a target. It has the target's name, and must not count as an annotation of that name."""


class StepScope:
    """Ends a step after the outermost call in a thread or task, if that call succeeds."""

    def __init__(self, before_step: Callable[[], None]) -> None:
        self._before_step = before_step
        self._depth = ContextVar("depth", default=0)

    def __enter__(self) -> None:
        self._depth.set(self._depth.get() + 1)
        if Session.current is None and not is_tracing():
            self._before_step()

    def __exit__(self, error_type: object, error: object, traceback: object) -> None:
        depth = max(self._depth.get() - 1, 0)
        self._depth.set(depth)
        session = Session.current
        if depth == 0 and error_type is None and session is not None and not is_tracing():
            session.mark()


class NotingUse:
    """A scope that strikes its target off the set of unreached ones."""

    def __init__(self, scope: Scope, target: str, unreached: set[str]) -> None:
        self._scope = scope
        self._target = target
        self._unreached = unreached

    def __call__(self) -> contextlib.AbstractContextManager[None]:
        self._unreached.discard(self._target)
        return self._scope()

    def __reduce__(self) -> tuple[Any, ...]:
        """In a function that is pickled for another process, the scope does nothing."""
        return functools.partial, (contextlib.nullcontext,)
