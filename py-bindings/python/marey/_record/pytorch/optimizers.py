"""Ends a step when the last optimizer of an iteration has stepped."""

from __future__ import annotations

import collections
import functools
import sys
import weakref
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook
from torch.utils.hooks import RemovableHandle

from marey._record import patching
from marey._record.forks import go_on_in_daemon
from marey._record.pytorch.cuda import GpuSource
from marey._record.session import Session
from marey._record.tracers import hide_from_compiler, is_compiling, is_tracing, run_by_compiler

_current: OptimizerSteps | None = None


class OptimizerSteps:
    def __init__(self, session: Session, gpu: GpuSource | None) -> None:
        global _current
        self._session = session
        self._gpu = gpu
        # Every optimizer that has stepped in a full step.
        self.seen: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        # A weak reference to the optimizer that is taken to end an iteration, and those that were taken to before.
        self._last_of_iteration: Callable[[], Optimizer | None] = lambda: None
        self._once_last: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._ids_stepped_in_iteration: set[int] = set()
        self._step_at_scaler_update = session.steps.current
        _hooks.install()
        # All optimizers share this wrapper, which runs the hooks. Left uncompiled, it ends the steps of a compiled
        # optimizer too, whose own work is compiled as before.
        hide_from_compiler(Optimizer.profile_hook_step(lambda: None), with_callees=False)
        _current = self
        session.undo_at_end(self._detach)

    def _detach(self) -> None:
        global _current
        _current = None
        # In a forked child the hooks stay, to notice if it goes on as a daemon.
        if self._session.is_recording:
            _hooks.remove()

    def after_step(self, optimizer: Optimizer, wrapper: FrameType) -> None:
        session = self._session
        if session.detail == "full":
            with session.sparing_the_job("the optimizer's memory"):
                self.seen.add(optimizer)
        if session.steps.is_stepped_by_hand:
            return
        # `sparing_the_job` would cost more than the mark itself.
        try:
            if not _is_nested(wrapper) and self._ends_iteration(optimizer):
                self._end_step()
        except Exception as error:
            session.warn_of(error, "optimizer steps cannot be recorded")

    def after_scaler_update(self) -> None:
        """A scaler skips the optimizer when gradients overflow, and the iteration is a step all the same."""
        steps = self._session.steps
        if not steps.is_stepped_by_hand and steps.current == self._step_at_scaler_update:
            self._end_step()
        self._step_at_scaler_update = steps.current

    def _ends_iteration(self, optimizer: Optimizer) -> bool:
        last = self._last_of_iteration()
        if optimizer is last:
            return True
        # An optimizer that steps twice in a row shows that the one we were waiting for is no longer last.
        ends = last is None or id(optimizer) in self._ids_stepped_in_iteration or _replaces(optimizer, last)
        # An unknown optimizer shows that the first iteration's step was ended too early, by one that is not last.
        if ends or optimizer not in self._once_last:
            self._last_of_iteration = weakref.ref(optimizer)
            self._once_last.add(optimizer)
        else:
            self._ids_stepped_in_iteration.add(id(optimizer))
        return ends

    def _end_step(self) -> None:
        self._ids_stepped_in_iteration.clear()
        if self._gpu is None or not self._gpu.graphs.defer_step_to_replays():
            self._session.mark()


class _Hooks:
    def __init__(self) -> None:
        # torch.compile has read a hook, and would compile that code again without it.
        self.are_traced = False
        self._step_hook: RemovableHandle | None = None
        self._restore_scaler: patching.Undo | None = None

    def install(self) -> None:
        if self._step_hook is None:
            self._step_hook = register_optimizer_step_post_hook(hide_from_compiler(_after_step))
        if self._restore_scaler is None:
            self._restore_scaler = patching.replace(torch.amp.GradScaler, "update", _stepping_update())

    def remove(self) -> None:
        if self.are_traced:
            return
        if self._restore_scaler is not None:
            self._restore_scaler()
            self._restore_scaler = None
        # A thread may be going through the dictionary, so it is replaced and not changed. Others' handles need theirs.
        module: Any = sys.modules[Optimizer.__module__]
        if self._step_hook is not None and list(module._global_optimizer_post_hooks) == [self._step_hook.id]:
            module._global_optimizer_post_hooks = collections.OrderedDict()
            self._step_hook = None


_hooks = _Hooks()


@run_by_compiler
def _note_traced() -> None:
    _hooks.are_traced = True


def _stepping_update() -> Callable[..., None]:
    update = torch.amp.GradScaler.update

    @functools.wraps(update)
    def update_then_step(*args: Any, **kwargs: Any) -> None:
        if is_compiling():
            _note_traced()
        update(*args, **kwargs)
        if not is_tracing():
            _after_scaler_update()

    hide_from_compiler(_after_scaler_update)
    return hide_from_compiler(update_then_step, with_callees=False)


def _after_step(optimizer: Optimizer, args: object, kwargs: object) -> None:
    if is_tracing():
        if is_compiling():
            _note_traced()
        return
    steps = _current
    if steps is None:
        go_on_in_daemon()
    else:
        steps.after_step(optimizer, wrapper=sys._getframe(1))


def _after_scaler_update() -> None:
    steps = _current
    if steps is not None:
        steps.after_scaler_update()


def _replaces(new: Optimizer, old: Optimizer) -> bool:
    return _first_parameter(new) is _first_parameter(old)


def _first_parameter(optimizer: Optimizer) -> object:
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            return parameter
    return None


def _is_nested(wrapper: FrameType) -> bool:
    """Whether another optimizer's step is further up the stack. A counter would not survive an exception."""
    frame: FrameType | None = wrapper.f_back
    while frame is not None and frame.f_code is not wrapper.f_code:
        frame = frame.f_back
    return frame is not None
