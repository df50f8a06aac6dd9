"""Running code just after a module is imported, without importing it."""

from __future__ import annotations

import importlib.util
import sys
import threading
from collections.abc import Callable, Collection, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


def when_imported(name: str, action: Callable[[], None]) -> Callable[[], None]:
    """Run `action`, which must not raise, now or after the import. Returns a function that cancels it."""
    return when_each_imported([name], lambda _: action())


def when_each_imported(names: Collection[str], action: Callable[[str], None]) -> Callable[[], None]:
    """The same for several modules with one finder, since each import of the job's passes every finder."""
    awaited = {name for name in names if name not in sys.modules}
    loaded, watcher = [name for name in names if name not in awaited], _Watcher(awaited, action)
    if awaited:
        sys.meta_path.insert(0, watcher)
    for name in loaded:
        action(name)
    return watcher.cancel


class _Watcher:
    def __init__(self, awaited: set[str], action: Callable[[str], None]) -> None:
        self._awaited, self._action = awaited, action
        self._searches: set[tuple[int, str]] = set()

    def cancel(self) -> None:
        self._awaited.clear()
        if self in sys.meta_path:
            sys.meta_path.remove(self)

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in self._awaited or (search := (threading.get_ident(), name)) in self._searches:
            return None
        self._searches.add(search)
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._searches.discard(search)
        loader: Any = spec and spec.loader
        # The loader of a source file is an object of its own, so wrapping its method touches no other module.
        if hasattr(loader, "exec_module") and not isinstance(loader, type):
            execute = loader.exec_module

            def execute_then_act(module: ModuleType) -> None:
                execute(module)
                if module.__name__ == name and name in self._awaited:
                    self._awaited.discard(name)
                    if not self._awaited:
                        self.cancel()
                    self._action(name)

            loader.exec_module = execute_then_act
        return spec
