"""Running code just after a module is imported, without importing it."""

from __future__ import annotations

import importlib.util
import sys
import threading
from collections.abc import Callable, Collection, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from marey._record import patching


def when_imported(name: str, action: Callable[[], None]) -> patching.Undo:
    """Runs `action`, which must not raise, now or after the import. Returns a function that cancels it."""
    return when_each_imported([name], lambda _: action())


def when_each_imported(names: Collection[str], action: Callable[[str], None]) -> patching.Undo:
    """`when_imported` for several modules. They share one finder, since each of the job's imports asks every finder."""
    awaited = {name for name in names if name not in sys.modules}
    loaded = [name for name in names if name not in awaited]
    finder = _Finder(awaited, action)
    if awaited:
        sys.meta_path.insert(0, finder)
    for name in loaded:
        action(name)
    return finder.cancel


class _Finder:
    """Lets the other finders find an awaited module, and then hooks into its loader."""

    def __init__(self, awaited: set[str], action: Callable[[str], None]) -> None:
        self._awaited = awaited
        self._action = action
        # The thread and the module of each search in progress. Asking the other finders asks this one again.
        self._searches: set[tuple[int, str]] = set()

    def cancel(self) -> None:
        self._awaited.clear()
        if self in sys.meta_path:
            sys.meta_path.remove(self)

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in self._awaited:
            return None
        search = threading.get_ident(), name
        if search in self._searches:
            return None
        self._searches.add(search)
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._searches.discard(search)
        # The loader of a source file is an object of its own, so replacing its method touches no other module.
        if spec is not None and hasattr(spec.loader, "exec_module") and not isinstance(spec.loader, type):
            self._act_after_loading(spec.loader, name)
        return spec

    def _act_after_loading(self, loader: Any, name: str) -> None:
        execute = loader.exec_module

        def execute_then_act(module: ModuleType) -> None:
            execute(module)
            if module.__name__ == name and name in self._awaited:
                self._awaited.discard(name)
                if not self._awaited:
                    self.cancel()
                self._action(name)

        patching.replace(loader, "exec_module", execute_then_act)
