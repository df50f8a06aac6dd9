"""The path of the module that is running, in full steps of a job that compiles nothing."""

from __future__ import annotations

import contextlib
import functools
import sys
import threading
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.nn.modules import module as hooks
from torch.utils.hooks import RemovableHandle

from marey import _native
from marey._record.session import Detail, Session
from marey._record.tracers import is_tracing


class ModuleNames:
    """Dynamo sees global hooks, so they go before it traces anything.

    After torch.compile they stay away, since they would make it warn and recompile. An export keeps nothing that
    depends on them, so after one they come back with the next step.
    """

    def __init__(self, session: Session) -> None:
        self._session = session
        self._handles: list[RemovableHandle] = []
        self.is_compiled = False
        self.before_tracing: list[Callable[[], None]] = []
        # By id, since a module may define equality; the weak reference tells when an id has been reused.
        self._named: dict[int, _Named] = {}
        self._running = _Running()
        session.when_imported("torch._dynamo.eval_frame", self._watch_compiler)
        session.when_imported("torch._dynamo.convert_frame", self._watch_tracing)
        session.on_detail.append(self._set_detail)
        session.undo_at_end(lambda: self._set_detail("off"))

    def _watch_compiler(self) -> None:
        def note_compile(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
            self.is_compiled = True
            self._make_way_for_tracing()
            original(*args, **kwargs)

        eval_frame = sys.modules["torch._dynamo.eval_frame"]
        self.is_compiled = True  # and so it stays, if this torch lacks what follows
        self._session.wrap(eval_frame.OptimizeContext, "__init__", note_compile)
        self.is_compiled = any(eval_frame.cached_backends.values())

    def _watch_tracing(self) -> None:
        def note_tracing(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            self._make_way_for_tracing()
            self._session.is_announcement_due = True
            return original(*args, **kwargs)

        # Every way into Dynamo makes one of these before it traces.
        self._session.wrap(sys.modules["torch._dynamo.output_graph"].OutputGraph, "__init__", note_tracing)
        # Newer exports look for hooks earlier still, to choose the function that they trace.
        with contextlib.suppress(AttributeError):
            self._session.wrap(sys.modules["torch._dynamo.convert_frame"], "get_traced_fn", note_tracing)

    def _make_way_for_tracing(self) -> None:
        self._set_detail("off")
        for action in self.before_tracing:
            action()

    def path_of(self, module: torch.nn.Module) -> str:
        """The path of a module that is running."""
        return self._named[id(module)].path

    def all_named(self) -> list[tuple[str, torch.nn.Module]]:
        """Every module that has run in a full step or is part of one that has, with its path."""
        named = self._named.copy().values()
        return [(path, module) for reference, path in named if (module := reference()) is not None]

    def _set_detail(self, detail: Detail) -> None:
        if detail != "full" or self.is_compiled:
            remove_hooks(self._handles)
            while self._running.stack:
                _, _, span_key = self._running.stack.pop()
                _native.end_span(span_key, "module")
        elif not self._handles:
            self._handles = hook_all_modules(self._enter, self._leave)

    def _enter(self, module: torch.nn.Module, inputs: object) -> None:
        if torch.compiler.is_compiling():
            return
        named = self._named.get(id(module))
        if named is not None and named.module() is module:
            path = named.path
        elif is_for_tracer(module):
            # A tracer may have put the model inside a module of its own, whose name must not stay with the model.
            return
        else:
            path = self._name_with_children(module)
        self._running.stack.append((id(module), path, _native.begin_span(path, "module")))

    def _leave(self, module: torch.nn.Module, inputs: object, output: object) -> None:
        if torch.compiler.is_compiling():
            return
        stack = self._running.stack
        if stack:
            module_id, _, span_key = stack[-1]
            if module_id == id(module):
                stack.pop()
                _native.end_span(span_key, "module")

    def _name_with_children(self, root: torch.nn.Module) -> str:
        """Names a module by its class, under the module that calls it. Returns that path."""
        path = type(root).__name__
        if self._running.stack:
            _, callers_path, _ = self._running.stack[-1]
            path = f"{callers_path}.{path}"
        with self._session.sparing_the_job("module names"):
            for name, module in torch.nn.Module.named_modules(root, prefix=path):
                # The callback is given the dead reference, which serves as `pop`'s default.
                forget = functools.partial(self._named.pop, id(module))
                self._named[id(module)] = _Named(weakref.ref(module, forget), name)
        return path


class _Named(NamedTuple):
    module: weakref.ref[torch.nn.Module]
    path: str


class _Running(threading.local):
    def __init__(self) -> None:
        # Each module's id, its path and the key of its span. A plain tuple is the cheapest to make at every call.
        self.stack: list[tuple[int, str, int]] = []


def hook_all_modules(enter: Callable[..., None], leave: Callable[..., None]) -> list[RemovableHandle]:
    return [hooks.register_module_forward_pre_hook(enter), hooks.register_module_forward_hook(leave, always_call=True)]


def remove_hooks(handles: list[RemovableHandle]) -> None:
    while handles:
        handles.pop().remove()


def is_for_tracer(module: torch.nn.Module) -> bool:
    """Whether this call of the module is a tracer's. The ONNX exporter calls a module of its own to begin tracing."""
    return is_tracing() or type(module).__name__ == "ONNXTracedModule"
