"""Targets that name an annotation: a `marey.span`, or PyTorch's `record_function`."""

from __future__ import annotations

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from marey._record import patching
from marey._record.import_hooks import when_imported
from marey._record.spans import Span
from marey._record.targets.scopes import Scope, TargetSpan
from marey._record.tracers import is_compiling


class AnnotationTargets:
    def __init__(self, undo: list[patching.Undo]) -> None:
        self._undo = undo
        self._scopes_by_name: dict[str, list[Scope]] = {}

    def add(self, name: str, scope: Scope) -> None:
        self._scopes_by_name.setdefault(name, []).append(scope)

    def follow(self) -> None:
        if self._scopes_by_name:
            self._follow_class(Span, lambda span: None if isinstance(span, TargetSpan) else span.name)
            self._undo.append(when_imported("torch", self._follow_record_function))

    def _follow_record_function(self) -> None:
        record_function = sys.modules["torch"].autograd.profiler.record_function
        self._follow_class(record_function, lambda annotation: annotation.name)

    def _follow_class(self, annotation_class: Any, name_of: Callable[[Any], str | None]) -> None:
        enter = annotation_class.__enter__
        leave = annotation_class.__exit__
        # By an annotation's id, the scopes of each entry that it has not left yet. One object may be entered again.
        entries: dict[int, list[list[AbstractContextManager[None]]]] = {}

        def enter_with_scopes(annotation: Any) -> Any:
            if not is_compiling() and (scopes := self._scopes_by_name.get(str(name_of(annotation)))):
                entry = [scope() for scope in scopes]
                entries.setdefault(id(annotation), []).append(entry)
                for context in reversed(entry):
                    context.__enter__()
            return enter(annotation)

        def leave_with_scopes(annotation: Any, *failure: Any) -> Any:
            result = leave(annotation, *failure)
            if not is_compiling() and (stack := entries.get(id(annotation))):
                for context in stack.pop():
                    context.__exit__(*failure)
                if not stack:
                    entries.pop(id(annotation), None)
            return result

        self._undo.append(patching.replace(annotation_class, "__enter__", enter_with_scopes))
        self._undo.append(patching.replace(annotation_class, "__exit__", leave_with_scopes))
