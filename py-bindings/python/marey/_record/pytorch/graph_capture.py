"""Captures the graph of the main model in the first recorded step, which is warm-up."""

from __future__ import annotations

import json
import threading
from collections.abc import Iterable
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel
from torch.nn.parameter import is_lazy
from torch.utils.hooks import RemovableHandle

from marey._record.pytorch.dataflow import Dataflow, OperatorWatch
from marey._record.pytorch.modules import ModuleNames, hook_all_modules, is_for_tracer, remove_hooks
from marey._record.session import Detail, Session
from marey._record.tracers import is_tracing


class GraphCapture:
    """The watch begins and ends with a call of an outermost module, so that it nests with the job's own modes."""

    def __init__(self, session: Session, names: ModuleNames, optimizers: Iterable[torch.optim.Optimizer]) -> None:
        self._session = session
        self._names = names
        self._optimizers = optimizers
        self._handles: list[RemovableHandle] = []
        self._is_over = False
        # Held for a whole pass, by the thread that makes it.
        self._lock = threading.Lock()
        self._thread: int | None = None
        # The ids of the modules that are running in that thread.
        self._stack: list[int] = []
        self._watch: OperatorWatch | None = None
        self._flow: Dataflow | None = None
        self._largest: Dataflow | None = None
        session.on_detail.append(self._set_detail)
        session.after_mark.append(self._save)
        names.before_tracing.append(self._before_tracing)
        session.undo_at_end(self._close)

    def _set_detail(self, detail: Detail) -> None:
        if detail == "full" and self._names.is_compiled:
            self._give_up("the job compiles")
        elif detail == "full" and not self._handles and not self._is_over:
            self._handles = hook_all_modules(self._enter, self._leave)

    def _before_tracing(self) -> None:
        if self._names.is_compiled or self._stack:
            self._give_up("the job compiles")
        # An export comes and goes, so the next step tries again.
        if self._watch is None:
            remove_hooks(self._handles)

    def _enter(self, module: torch.nn.Module, inputs: object) -> None:
        if is_for_tracer(module) or self._is_over or isinstance(module, DistributedDataParallel):
            return
        # Inside a transform of torch.func, parameters are wrappers that have no storage.
        if not self._stack and torch._C._are_functorch_transforms_active():
            return
        # One thread is watched at a time. Autograd's may come next, to compute a checkpoint again.
        if self._thread != threading.get_ident() and not self._lock.acquire(blocking=False):
            return
        self._thread = threading.get_ident()
        self._stack.append(id(module))
        try:
            if len(self._stack) == 1:
                self._begin_pass(module)
            if self._flow is not None:
                self._flow.enter(module)
        except Exception as error:
            self._fail(error)

    def _begin_pass(self, model: torch.nn.Module) -> None:
        is_in_backward = torch._C._current_graph_task_id() != -1
        # A lazy module has its weights only from its next pass on.
        has_weights = not any(map(is_lazy, model.parameters()))
        self._flow = Dataflow(model, self._names.path_of(model)) if has_weights and not is_in_backward else None
        # A checkpoint's second pass is watched too, since it must save the same tensors as it did the first time.
        self._watch = OperatorWatch(self._on_operator).__enter__()  # type: ignore[no-untyped-call]

    def _on_operator(self, operator: Any, inputs: object, outputs: object) -> None:
        try:
            if self._flow is not None and self._thread == threading.get_ident() and not is_tracing():
                self._flow.add_operator(operator, inputs, outputs)
        except Exception as error:
            self._fail(error)

    def _leave(self, module: torch.nn.Module, inputs: object, output: object) -> None:
        if is_tracing() or self._thread != threading.get_ident() or self._stack[-1:] != [id(module)]:
            return
        self._stack.pop()
        flow = self._flow
        if flow is not None:
            flow.leave()
        if self._stack:
            return
        if flow is not None and _is_better(flow, self._largest):
            self._largest = flow
        self._end_pass()

    def _end_pass(self) -> None:
        self._stack.clear()
        self._flow = None
        self._thread = None
        self._lock.release()
        self._stop_watching()

    def _save(self) -> None:
        # PyTorch calls no hook after a KeyboardInterrupt, which a job may catch.
        if self._thread == threading.get_ident():
            self._end_pass()
        if self._is_over or self._largest is None:
            return
        with self._session.sparing_the_job("the model's graph"):
            graph = self._largest.describe(self._optimizers)
            self._session.native.save_graph(json.dumps(graph, separators=(",", ":")))
        self._end()

    def _fail(self, error: Exception) -> None:
        self._is_over = True
        self._flow = None
        self._session.warn_of(error, "the model's graph cannot be captured")

    def _give_up(self, reason: str) -> None:
        if not self._is_over:
            self._session.warn(f"the model's graph is not captured, because {reason}")
        self._end()

    def _end(self) -> None:
        self._is_over = True
        self._flow = None
        self._largest = None
        self._stop_watching()

    def _stop_watching(self) -> None:
        if self._watch is not None and self._watch.stop():
            self._watch = None
        if self._is_over and self._watch is None:
            remove_hooks(self._handles)

    def _close(self) -> None:
        self._give_up("no finished step called a module that has parameters")


def _is_better(flow: Dataflow, best: Dataflow | None) -> bool:
    """The main model is the largest that trains. Of two alike, the later pass is taken."""
    if flow.parameter_bytes == 0:
        return False
    return best is None or (flow.trains, flow.parameter_bytes) >= (best.trains, best.parameter_bytes)
