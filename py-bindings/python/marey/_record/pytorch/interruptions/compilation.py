"""Spans for the compilations of torch.compile."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from marey._record.pytorch.interruptions.hooks import Hook
from marey._record.spans import Span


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
        self._span = Span(f"torch.compile {compile_id}".strip(), "compilation" if is_first else "recompilation")
        self._span.begin()
        return run_callbacks(*args, **kwargs)

    def around_end(self, run_callbacks: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self._span is not None:
            self._span.end()
        return run_callbacks(*args, **kwargs)
