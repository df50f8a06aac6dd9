"""Spans for evaluation.

A framework has a function for it. In a plain loop, evaluation is a pass over a loader between `eval()` and `train()`,
with no step in it.
"""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from marey import _native
from marey._record.pytorch.interruptions.hooks import LIGHTNING_PACKAGES, Hook, span_hook
from marey._record.session import Session
from marey._record.tracers import is_compiling

# Of models and of passes, in one step.
_MOST_NOTED = 1000


def hooks(session: Session) -> Iterator[Hook]:
    finder = _EvaluationFinder(session)
    yield Hook("torch.nn", "Module.eval", finder.around_eval)
    yield Hook("torch.nn", "Module.train", finder.around_train)
    yield Hook("torch.utils.data", "DataLoader.__iter__", finder.around_iterating)
    yield finder.framework_hook("transformers.trainer", "Trainer.evaluate")
    for package in LIGHTNING_PACKAGES:
        yield finder.framework_hook(f"{package}.loops.evaluation_loop", "_EvaluationLoop.run")


class _LoaderPass(NamedTuple):
    start_ns: int
    iterator: weakref.ref[object]

    def has_only_begun(self) -> bool:
        """Such a pass is the next epoch's, in a loop that calls `train()` after it has fetched the first batch."""
        return getattr(self.iterator(), "_num_yielded", 2) <= 1


class _EvaluationFinder:
    def __init__(self, session: Session) -> None:
        # Nothing is inferred once the user or a framework has said what evaluation is.
        self._is_named = any(span.kind == "evaluation" for span in session.settings.spans)
        # By a model's id, when it was put into eval mode in this step.
        self._eval_since_ns: dict[int, int] = {}
        # The passes that began since.
        self._passes: list[_LoaderPass] = []
        session.after_mark.append(self._forget)

    def framework_hook(self, module: str, path: str) -> Hook:
        in_span = span_hook(module, path, "evaluation").around

        def around(evaluate: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            self._is_named = True
            return in_span(evaluate, *args, **kwargs)

        return Hook(module, path, around)

    def around_eval(self, original: Callable[..., Any], model: object, /, *args: Any, **kwargs: Any) -> Any:
        if not is_compiling() and not self._is_named and len(self._eval_since_ns) < _MOST_NOTED:
            self._eval_since_ns.setdefault(id(model), _native.now() or 0)
        return original(model, *args, **kwargs)

    def around_iterating(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if is_compiling() or not self._eval_since_ns or len(self._passes) >= _MOST_NOTED:
            return original(*args, **kwargs)
        start_ns = _native.now() or 0
        iterator = original(*args, **kwargs)
        with contextlib.suppress(TypeError):  # not every iterator can be referred to weakly
            self._passes.append(_LoaderPass(start_ns, weakref.ref(iterator)))
        return iterator

    def around_train(self, original: Callable[..., Any], model: object, /, *args: Any, **kwargs: Any) -> Any:
        mode = args[0] if args else kwargs.get("mode", True)
        if mode is True and not is_compiling() and (since_ns := self._eval_since_ns.pop(id(model), 0)):
            self._record_first_pass(since_ns)
        return original(model, *args, **kwargs)

    def _record_first_pass(self, since_ns: int) -> None:
        for loader_pass in self._passes:
            if loader_pass.start_ns >= since_ns and not loader_pass.has_only_begun():
                self._forget()
                _native.span_since(loader_pass.start_ns, "eval mode", "evaluation")
                return

    def _forget(self) -> None:
        self._eval_since_ns.clear()
        self._passes.clear()
