"""A function of some library that is to be wrapped, once the job has imported that library."""

from __future__ import annotations

import contextlib
import functools
import re
import sys
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from marey._record.patching import Around
from marey._record.session import Session
from marey._record.settings import SpanKind
from marey._record.spans import Span

# Lightning is published under two names.
LIGHTNING_PACKAGES = "lightning.pytorch", "pytorch_lightning"


class Hook(NamedTuple):
    """It should name an inner function where there is one, since the job may have imported the public one by name."""

    module: str
    # Such as `function` or `Class.method`.
    path: str
    around: Around


def span_hook(module: str, path: str, kind: SpanKind) -> Hook:
    """Records each call as a span, under the function's name without its leading underscores."""
    name = re.sub(r"\b_(?!_)", "", path)

    def around(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with Span(name, kind):
            return original(*args, **kwargs)

    return Hook(module, path, around)


def install(session: Session, hooks: Iterable[Hook]) -> None:
    hooks_by_module: dict[str, list[Hook]] = {}
    for hook in hooks:
        hooks_by_module.setdefault(hook.module, []).append(hook)

    def wrap_functions_of(module: str) -> None:
        for hook in hooks_by_module[module]:
            *owners, name = hook.path.split(".")
            # A function may be in only some versions of its library.
            with contextlib.suppress(AttributeError):
                session.wrap(functools.reduce(getattr, owners, sys.modules[module]), name, hook.around)

    session.when_each_imported(hooks_by_module, wrap_functions_of)
