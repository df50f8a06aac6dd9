"""Spans for the compilations of torch.compile."""

from __future__ import annotations

import inspect
import types
from collections.abc import Callable, Iterator
from typing import Any

from marey._record.pytorch.interruptions.hooks import Hook
from marey._record.spans import Span

_LONGEST_GUARD = 160


def hooks() -> Iterator[Hook]:
    compilations = _Compilations()
    yield Hook("torch._dynamo.callback", "callback_handler.run_start_callbacks", compilations.around_start)
    yield Hook("torch._dynamo.callback", "callback_handler.run_end_callbacks", compilations.around_end)


class _Compilations:
    def __init__(self) -> None:
        self._span: Span | None = None

    def around_start(self, run_callbacks: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        # Such as 3/1, for the second compilation of the fourth frame. A retry adds a suffix, as in 3/1_1.
        compile_id = str(getattr(args[0], "compile_id", "")) if args else ""
        earlier_compilations = compile_id.partition("/")[2].partition("_")[0]
        is_first = earlier_compilations in ("", "0")
        name = f"torch.compile {compile_id}".strip()
        self._span = Span(name, "compilation") if is_first else Span(name + _function_and_guard(), "recompilation")
        self._span.begin()
        return run_callbacks(*args, **kwargs)

    def around_end(self, run_callbacks: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self._span is not None:
            self._span.end()
        return run_callbacks(*args, **kwargs)


def _function_and_guard() -> str:
    """Such as `: loss (train.py:12): tensor 'x' size mismatch at index 0`, or nothing if this torch does not show them.

    No callback is given either, but the caller that compiles has both.
    """
    frame = inspect.currentframe()
    while frame is not None and frame.f_code.co_name != "_compile":
        frame = frame.f_back
    known = {} if frame is None else frame.f_locals
    code = known.get("code")
    if not isinstance(code, types.CodeType):
        return ""
    function = f": {code.co_name} ({code.co_filename}:{code.co_firstlineno})"
    reason = known.get("recompile_reason")
    if not isinstance(reason, str) or not reason:
        return function
    # It begins with the compilation whose guard it is, such as `0/0: `.
    guard = reason.partition(": ")[2] or reason
    return f"{function}: {guard.splitlines()[0][:_LONGEST_GUARD]}"
