"""`--step-on` and `--span`: steps and spans from annotations and functions that the job already has."""

from __future__ import annotations

import contextlib
import functools
import inspect
import os
import re
import sys
import time
from collections.abc import Callable, Generator
from contextlib import AbstractContextManager
from contextvars import ContextVar
from types import FrameType
from typing import Any

from marey._record.failures import reraise_if_the_jobs, tell
from marey._record.import_hooks import when_imported
from marey._record.session import Session
from marey._record.settings import Settings
from marey._record.spans import Span
from marey._record.tracers import disguise, hide_from_compiler, is_compiling, is_tracing

Scope = Callable[[], AbstractContextManager[None]]

REMEDY = "give an annotation's exact name, or a MODULE:FUNCTION that is called outside compiled code"

_FUNCTION = re.compile(r"([\w.]+):([\w.]+)")
_SCRIPT_NAMES = "__main__", "__mp_main__"
# Tells spawned processes which module is the script.
_SCRIPT_VARIABLE = "MAREY_SCRIPT"
# Watching a script's top level slows all its calls, so that must end even if the function never shows up.
_SCRIPT_PATIENCE_SECONDS = 120


class Targets:
    """`start` is called before each step, since a job with no optimizer shows no other sign of being a rank."""

    def __init__(self, settings: Settings, start: Callable[[], None] = lambda: None) -> None:
        self._undo: list[Callable[[], object]] = []
        self._unreached: set[str] = set()
        self._in_script: list[tuple[str, Scope]] = []
        self._annotations: dict[str, list[Scope]] = {}
        for kind, target in settings.spans:
            self._add(target, functools.partial(_Own, target, kind))
        if settings.step_on is not None:
            step = _Step(start)
            self._add(settings.step_on, lambda: step)
        if self._annotations:
            self._watch_annotations(Span, lambda span: None if isinstance(span, _Own) else span._name)
            self._undo.append(when_imported("torch", self._watch_torch))
        if self._in_script:
            self._watch_script()

    def report_to(self, session: Session) -> None:
        def warn() -> None:
            for target in sorted(self._unreached):
                session.warn(f"{target} was never reached; {REMEDY}")

        session.undo_at_end(warn)

    def remove(self) -> None:
        while self._undo:
            self._undo.pop()()

    def _add(self, target: str, plain: Scope) -> None:
        scope = _Reached(self._unreached, target, plain)
        self._unreached.add(target)
        # An annotation's name may hold a colon too.
        self._annotations.setdefault(target, []).append(scope)
        if match := _FUNCTION.fullmatch(target):
            module, path = match.groups()
            if _is_script(module):
                self._in_script.append((path, scope))
            if module not in _SCRIPT_NAMES:
                patch = functools.partial(self._patch_module, module, path, scope)
                self._undo.append(when_imported(module, patch))

    def _patch_module(self, module: str, path: str, scope: Scope) -> None:
        try:
            self._patch(vars(sys.modules[module]), path, scope)
        except Exception as error:
            reraise_if_the_jobs(error)
            tell(f"{module}:{path} cannot be followed ({type(error).__name__}: {error})")

    def _patch(self, namespace: dict[str, Any], path: str, scope: Scope) -> None:
        first, *rest = path.split(".")
        if first not in namespace:
            raise AttributeError(f"the module has no {first}")
        if rest:
            owner = functools.reduce(getattr, rest[:-1], namespace[first])
            found = inspect.getattr_static(owner, rest[-1]) if isinstance(owner, type) else getattr(owner, rest[-1])
            is_bound_specially = isinstance(found, staticmethod | classmethod)
            self._set(
                owner,
                rest[-1],
                type(found)(_wrap(found.__func__, scope)) if is_bound_specially else _wrap(found, scope),
            )
            return
        original = namespace[first]
        wrapper = _wrap(original, scope)
        # `from module import function` may have run already.
        others = [vars(module) for module in list(sys.modules.values()) if type(module) is type(sys)]
        for names in [namespace, *others]:
            for name in [name for name, value in list(names.items()) if value is original]:
                names[name] = wrapper
                self._undo.append(functools.partial(names.__setitem__, name, original))

    def _set(self, owner: Any, name: str, value: object) -> None:
        own = vars(owner).get(name)
        setattr(owner, name, value)

        def restore() -> None:
            if vars(owner).get(name) is value:
                delattr(owner, name) if own is None else setattr(owner, name, own)

        self._undo.append(restore)

    def _watch_torch(self) -> None:
        self._watch_annotations(sys.modules["torch"].autograd.profiler.record_function, lambda it: it.name)

    def _watch_annotations(self, kind: Any, name_of: Callable[[Any], str | None]) -> None:
        enter, leave = kind.__enter__, kind.__exit__
        entered: dict[int, list[list[AbstractContextManager[None]]]] = {}

        def enter_both(annotation: Any) -> Any:
            if not is_compiling() and (scopes := self._annotations.get(str(name_of(annotation)))):
                entered.setdefault(id(annotation), []).append(own := [scope() for scope in scopes])
                for scope in reversed(own):
                    scope.__enter__()
            return enter(annotation)

        def leave_both(annotation: Any, *failure: Any) -> Any:
            result = leave(annotation, *failure)
            if not is_compiling() and (stack := entered.get(id(annotation))):
                for scope in stack.pop():
                    scope.__exit__(*failure)
                if not stack:
                    entered.pop(id(annotation), None)
            return result

        self._set(kind, "__enter__", enter_both)
        self._set(kind, "__exit__", leave_both)

    def _patch_script(self, namespace: dict[str, Any]) -> None:
        for path, scope in [it for it in self._in_script if it[0].partition(".")[0] in namespace]:
            self._in_script.remove((path, scope))
            try:
                self._patch(namespace, path, scope)
            except Exception as error:
                reraise_if_the_jobs(error)
                tell(f"the script's {path} cannot be followed ({type(error).__name__}: {error})")

    def _watch_script(self) -> None:
        """A script is never done importing, so its top level is traced line by line until the function is defined."""
        self._patch_script(vars(sys.modules["__main__"]))
        deadline, is_spawned = time.monotonic() + _SCRIPT_PATIENCE_SECONDS, "--multiprocessing-fork" in sys.argv

        def on_line(frame: FrameType, event: str, _: object) -> Any:
            self._patch_script(frame.f_globals)
            awaited = any(path.partition(".")[0] in frame.f_code.co_names for path, _ in self._in_script)
            if awaited and event != "return" and time.monotonic() < deadline:
                return on_line
            return stop()

        def on_call(frame: FrameType, event: str, _: object) -> Any:
            if frame.f_code.co_name == "<module>" and frame.f_globals.get("__name__") == _SCRIPT_NAMES[is_spawned]:
                return on_line(frame, event, None) if frame.f_locals is frame.f_globals else None
            return None if time.monotonic() < deadline else stop()

        def stop() -> None:
            if sys.gettrace() is on_call:
                sys.settrace(None)

        is_running = bool(vars(sys.modules["__main__"]).get("__file__")) or Session.current is not None
        if self._in_script and not is_running and sys.gettrace() is None:
            sys.settrace(on_call)


class _Reached:
    """A scope that notes its use. In a function that is pickled for another process, it does nothing."""

    def __init__(self, unreached: set[str], target: str, scope: Scope) -> None:
        self._unreached, self._target, self._scope = unreached, target, scope

    def __call__(self) -> AbstractContextManager[None]:
        self._unreached.discard(self._target)
        return self._scope()

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial, (contextlib.nullcontext,)


class _Own(Span):
    """It has its target's name, and must not count as that annotation."""


class _Step:
    """Only the outermost call in a thread or task ends a step, and only if it succeeds."""

    def __init__(self, start: Callable[[], None]) -> None:
        self._start, self._depth = start, ContextVar("depth", default=0)

    def __enter__(self) -> None:
        self._depth.set(self._depth.get() + 1)
        if Session.current is None and not is_tracing():
            self._start()

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        self._depth.set(depth := max(self._depth.get() - 1, 0))
        if depth == 0 and kind is None and (session := Session.current) is not None and not is_tracing():
            session.mark()


def _is_script(module: str) -> bool:
    words = sys.orig_argv
    script = os.path.splitext(os.path.basename(sys.argv[0] if sys.argv else ""))[0]
    is_run_by_name = "-m" in words[:-1] and words[words.index("-m") + 1] == module
    is_script_of_parent = "--multiprocessing-fork" in words and os.environ.get(_SCRIPT_VARIABLE) == module
    if module == script or is_run_by_name:
        os.environ[_SCRIPT_VARIABLE] = module
    return module in (script, *_SCRIPT_NAMES) or is_run_by_name or is_script_of_parent


def _wrap(function: Any, scope: Scope) -> Callable[..., Any]:
    # Other callables, such as a cache or a property, have more to them than a wrapper would pass on.
    if not (inspect.isfunction(function) or inspect.ismethod(function) or inspect.isbuiltin(function)):
        raise TypeError(
            f"it is a {type(function).__name__}, not a plain function; name a method, or a function that it calls"
        )

    # TorchScript would take these for the function's own names, so they are unlike any.
    marey_function, marey_scope, marey_is_compiling, marey_each_item = function, scope, is_compiling, _EachItem

    def call(*args: Any, **kwargs: Any) -> Any:
        if marey_is_compiling():
            return marey_function(*args, **kwargs)
        with marey_scope():
            return marey_function(*args, **kwargs)

    def generate(*args: Any, **kwargs: Any) -> Any:
        if marey_is_compiling():
            return (yield from marey_function(*args, **kwargs))
        return (yield from marey_each_item(marey_function(*args, **kwargs), marey_scope))

    async def await_it(*args: Any, **kwargs: Any) -> Any:
        with marey_scope():
            return await marey_function(*args, **kwargs)

    wrapper: Callable[..., Any] = call
    if inspect.isgeneratorfunction(function):
        wrapper = generate
    elif inspect.iscoroutinefunction(function):
        wrapper = await_it
    return hide_from_compiler(disguise(wrapper, function), with_callees=False)


class _EachItem:
    """A generator does its work when it is asked for an item, not when it is called."""

    def __init__(self, generator: Generator[Any, Any, Any], scope: Scope) -> None:
        self._generator, self._scope = generator, scope
        self.throw, self.close = generator.throw, generator.close

    def __iter__(self) -> _EachItem:
        return self

    def __next__(self) -> Any:
        return self.send(None)

    def send(self, value: object) -> Any:
        with self._scope():
            return self._generator.send(value)
