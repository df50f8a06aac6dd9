"""Targets that name a function of the script itself.

A script is never done importing, so its top level is traced line by line until the function is defined.
"""

from __future__ import annotations

import os
import sys
import time
from types import FrameType
from typing import Any, NamedTuple

from marey._record.patching import Undo
from marey._record.session import Session
from marey._record.targets.functions import follow_function
from marey._record.targets.scopes import Scope

_MAIN_MODULE = "__main__"
# What multiprocessing calls the script in a process that it spawns.
_SPAWNED_MAIN_MODULE = "__mp_main__"
SCRIPT_MODULES = _MAIN_MODULE, _SPAWNED_MAIN_MODULE

# Tells spawned processes which module is the script.
_SCRIPT_VARIABLE = "MAREY_SCRIPT"
# Tracing a script's top level slows all its calls, so that must end even if the function never shows up.
_TRACING_TIMEOUT_SECONDS = 120


class _Awaited(NamedTuple):
    path: str
    scope: Scope

    @property
    def global_name(self) -> str:
        return self.path.partition(".")[0]


class ScriptTargets:
    def __init__(self, undo: list[Undo]) -> None:
        self._undo = undo
        self._awaited: list[_Awaited] = []
        self._deadline = 0.0
        self._module = _MAIN_MODULE

    def add(self, path: str, scope: Scope) -> None:
        self._awaited.append(_Awaited(path, scope))

    def follow(self) -> None:
        if not self._awaited:
            return
        namespace = vars(sys.modules[_MAIN_MODULE])
        self._follow_those_defined(namespace)
        has_script_begun = bool(namespace.get("__file__")) or Session.current is not None
        if self._awaited and not has_script_begun and sys.gettrace() is None:
            self._deadline = time.monotonic() + _TRACING_TIMEOUT_SECONDS
            if "--multiprocessing-fork" in sys.argv:
                self._module = _SPAWNED_MAIN_MODULE
            sys.settrace(self._on_call)

    def _follow_those_defined(self, namespace: dict[str, Any]) -> None:
        for target in list(self._awaited):
            if target.global_name in namespace:
                self._awaited.remove(target)
                name = f"the script's {target.path}"
                follow_function(namespace, target.path, target.scope, name=name, undo=self._undo)

    def _on_call(self, frame: FrameType, event: str, argument: object) -> Any:
        """Returns the function that traces the frame's lines, if any."""
        if frame.f_code.co_name == "<module>" and frame.f_globals.get("__name__") == self._module:
            return self._on_line(frame, event, None) if frame.f_locals is frame.f_globals else None
        if time.monotonic() >= self._deadline:
            self._stop_tracing()
        return None

    def _on_line(self, frame: FrameType, event: str, argument: object) -> Any:
        self._follow_those_defined(frame.f_globals)
        may_define_one = any(target.global_name in frame.f_code.co_names for target in self._awaited)
        if may_define_one and event != "return" and time.monotonic() < self._deadline:
            return self._on_line
        self._stop_tracing()
        return None

    def _stop_tracing(self) -> None:
        # A debugger may have taken the place since.
        if sys.gettrace() == self._on_call:
            sys.settrace(None)


def is_script(module: str) -> bool:
    """Whether `module` is what this process runs. The answer is left for the processes that it spawns."""
    words = sys.orig_argv
    script = os.path.splitext(os.path.basename(sys.argv[0] if sys.argv else ""))[0]
    is_run_by_name = "-m" in words[:-1] and words[words.index("-m") + 1] == module
    if module == script or is_run_by_name:
        os.environ[_SCRIPT_VARIABLE] = module
        return True
    is_script_of_parent = "--multiprocessing-fork" in words and os.environ.get(_SCRIPT_VARIABLE) == module
    return is_script_of_parent or module in SCRIPT_MODULES
