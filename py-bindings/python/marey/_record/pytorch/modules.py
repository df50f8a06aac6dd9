"""The path of the module that is running, in full steps of a job that compiles nothing."""

from __future__ import annotations

import contextlib
import functools
import sys
import threading
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.nn.modules import module as hooks
from torch.utils.hooks import RemovableHandle

from marey import _native
from marey._record.session import Session
from marey._record.settings import Detail
from marey._record.tracers import is_tracing


def is_for_tracer(module: torch.nn.Module) -> bool:
    """Whether this call of the module is a tracer's. The ONNX exporter calls a module of its own to begin tracing."""
    return is_tracing() or type(module).__name__ == "ONNXTracedModule"


class _Running(threading.local):
    def __init__(self) -> None:
        self.stack: list[tuple[int, str, int]] = []


class ModuleNames:
    """Dynamo sees global hooks, so they go before it traces anything.

    After torch.compile they stay away, since they would make it warn and recompile. An export keeps nothing that
    depends on them, so after one they come back with the next step.
    """

    def __init__(self, session: Session) -> None:
        self._session = session
        self._handles: list[RemovableHandle] = []
        self.is_compiled = False
        self.on_stand_down: list[Callable[[], None]] = []
        # By id, since a module may define equality; the weak reference tells when an id has been reused.
        self._paths: dict[int, tuple[weakref.ref[torch.nn.Module], str]] = {}
        self._running = _Running()
        session.when_imported("torch._dynamo.eval_frame", self._watch_compiler)
        session.when_imported("torch._dynamo.convert_frame", self._watch_tracing)
        session.on_detail.append(self._set_detail)
        session.undo_at_end(lambda: self._set_detail("off"))

    def _watch_compiler(self) -> None:
        def note_compile(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
            self.is_compiled = True
            self._stand_down()
            original(*args, **kwargs)

        eval_frame = sys.modules["torch._dynamo.eval_frame"]
        self.is_compiled = True  # and so it stays, if this torch lacks what follows
        self._session.wrap(eval_frame.OptimizeContext, "__init__", note_compile)
        self.is_compiled = any(eval_frame.cached_backends.values())

    def _watch_tracing(self) -> None:
        def note_tracing(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            self._stand_down()
            self._session.is_announcement_due = True
            return original(*args, **kwargs)

        # Every way into Dynamo makes one of these before it traces.
        self._session.wrap(sys.modules["torch._dynamo.output_graph"].OutputGraph, "__init__", note_tracing)
        # Newer exports look for hooks earlier still, to choose the function that they trace.
        with contextlib.suppress(AttributeError):
            self._session.wrap(sys.modules["torch._dynamo.convert_frame"], "get_traced_fn", note_tracing)

    def _stand_down(self) -> None:
        self._set_detail("off")
        for action in self.on_stand_down:
            action()

    def path_of(self, module: torch.nn.Module) -> str:
        """Of a module that is running."""
        return self._paths[id(module)][1]

    def _set_detail(self, detail: Detail) -> None:
        if detail != "full" or self.is_compiled:
            while self._handles:
                self._handles.pop().remove()
            while self._running.stack:
                _native.end_span(self._running.stack.pop()[2], "module")
        elif not self._handles:
            self._handles = [
                hooks.register_module_forward_pre_hook(self._enter),
                hooks.register_module_forward_hook(self._leave, always_call=True),
            ]

    def _enter(self, module: torch.nn.Module, inputs: object) -> None:
        if torch.compiler.is_compiling():
            return
        stack = self._running.stack
        known = self._paths.get(id(module))
        if known is None or known[0]() is not module:
            # A tracer may have put the model inside a module of its own, whose name must not stay with it.
            if is_for_tracer(module):
                return
            path = f"{stack[-1][1]}.{type(module).__name__}" if stack else type(module).__name__
            self._name_tree(module, path)
        else:
            path = known[1]
        stack.append((id(module), path, _native.begin_span(path, "module")))

    def _leave(self, module: torch.nn.Module, inputs: object, output: object) -> None:
        if not torch.compiler.is_compiling() and (stack := self._running.stack) and stack[-1][0] == id(module):
            _native.end_span(stack.pop()[2], "module")

    def _name_tree(self, root: torch.nn.Module, path: str) -> None:
        with self._session.sparing_the_job("module names"):
            for name, module in torch.nn.Module.named_modules(root, prefix=path):
                # The callback is given the dead reference, which serves as `pop`'s default.
                self._paths[id(module)] = weakref.ref(module, functools.partial(self._paths.pop, id(module))), name
