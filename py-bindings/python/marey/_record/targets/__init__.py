"""`--step-on` and `--span`: steps and spans from annotations and functions that the job already has.

Each target gets a scope (`scopes`), which is entered around every annotation of that name (`annotated`) and every
call of that function (`functions`, and `script` for one in the script itself). Targets are followed from before a
session starts, so they hold none.
"""

from __future__ import annotations

import functools
import re
import sys
from collections.abc import Callable

from marey._record.import_hooks import when_imported
from marey._record.patching import Undo
from marey._record.session import Session
from marey._record.settings import Settings
from marey._record.targets.annotated import AnnotationTargets
from marey._record.targets.functions import follow_function
from marey._record.targets.scopes import NotingUse, Scope, StepScope, TargetSpan
from marey._record.targets.script import SCRIPT_MODULES, ScriptTargets, is_script

REMEDY = "give an annotation's exact name, or a MODULE:FUNCTION that is called outside compiled code"

_FUNCTION = re.compile(r"([\w.]+):([\w.]+)")


class Targets:
    def __init__(self, settings: Settings, before_step: Callable[[], None] = lambda: None) -> None:
        """`before_step` may start the recording, since a job with no optimizer shows no other sign of being a rank."""
        self._undo: list[Undo] = []
        self._unreached: set[str] = set()
        self._annotations = AnnotationTargets(self._undo)
        self._script = ScriptTargets(self._undo)
        for kind, target in settings.spans:
            self._add(target, functools.partial(TargetSpan, target, kind))
        if settings.step_on is not None:
            step = StepScope(before_step)
            self._add(settings.step_on, lambda: step)
        self._annotations.follow()
        self._script.follow()

    def report_to(self, session: Session) -> None:
        """Has the session warn, at its end, of the targets that were never reached."""

        def warn() -> None:
            for target in sorted(self._unreached):
                session.warn(f"{target} was never reached; {REMEDY}")

        session.undo_at_end(warn)

    def remove(self) -> None:
        while self._undo:
            undo = self._undo.pop()
            undo()

    def _add(self, target: str, scope: Scope) -> None:
        scope = NotingUse(scope, target, self._unreached)
        self._unreached.add(target)
        # An annotation's name may hold a colon too, so every target may be one.
        self._annotations.add(target, scope)
        match = _FUNCTION.fullmatch(target)
        if match is None:
            return
        module, path = match.groups()
        if is_script(module):
            self._script.add(path, scope)
        if module not in SCRIPT_MODULES:

            def follow() -> None:
                follow_function(sys.modules.get(module), path, scope, name=target, undo=self._undo)

            self._undo.append(when_imported(module, follow))
