"""Ends a step when the last optimizer of an iteration has stepped."""

from __future__ import annotations

import functools
import sys
import weakref
from collections.abc import Callable
from types import FrameType
from typing import Any, ClassVar

import torch
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook

from marey._record.endings import go_on_in_daemon
from marey._record.pytorch.cuda import GpuSource
from marey._record.session import Session
from marey._record.tracers import hide_from_compiler, is_tracing


class OptimizerSteps:
    current: ClassVar[OptimizerSteps | None] = None

    def __init__(self, session: Session, gpu: GpuSource | None) -> None:
        self._session, self._gpu = session, gpu
        self.seen: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._known: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._last_of_iteration: Callable[[], Optimizer | None] = lambda: None
        self._stepped: set[int] = set()
        self._step_at_scaler_update = session.step
        _install_hooks()
        # All optimizers share this wrapper, which runs the hooks. Left uncompiled, it ends the steps of a compiled
        # optimizer too, whose own work is compiled as before.
        hide_from_compiler(Optimizer.profile_hook_step(lambda: None), with_callees=False)
        OptimizerSteps.current = self
        session.undo_at_end(lambda: setattr(OptimizerSteps, "current", None))

    def after_step(self, optimizer: Optimizer, wrapper: FrameType) -> None:
        if self._session.settings.graph:
            with self._session.sparing_the_job("the optimizer's memory"):
                self.seen.add(optimizer)
        if not self._session.is_stepped_by_hand:
            with self._session.sparing_the_job("optimizer steps"):
                if not _is_nested(wrapper) and self._ends_iteration(optimizer):
                    self._end_step()

    def after_scaler_update(self) -> None:
        """A scaler skips the optimizer when gradients overflow, and the iteration is a step all the same."""
        if not self._session.is_stepped_by_hand and self._session.step == self._step_at_scaler_update:
            self._end_step()
        self._step_at_scaler_update = self._session.step

    def _ends_iteration(self, optimizer: Optimizer) -> bool:
        last = self._last_of_iteration()
        if optimizer is last:
            return True
        # One that steps twice in a row shows that the one we were waiting for is no longer last.
        ends = last is None or id(optimizer) in self._stepped or _replaces(optimizer, last)
        # An unknown one shows that the first iteration's step was ended too early, by one that is not last.
        if ends or optimizer not in self._known:
            self._last_of_iteration = weakref.ref(optimizer)
            self._known.add(optimizer)
        else:
            self._stepped.add(id(optimizer))
        return ends

    def _end_step(self) -> None:
        self._stepped.clear()
        if self._gpu is None or not self._gpu.defer_step_to_replays():
            self._session.mark()


@functools.cache
def _install_hooks() -> None:
    """For good: removing them would recompile code that has seen them, and fail a thread that is running the hooks."""
    register_optimizer_step_post_hook(hide_from_compiler(_after_step))
    update = torch.amp.GradScaler.update

    @functools.wraps(update)
    def update_then_step(*args: Any, **kwargs: Any) -> None:
        update(*args, **kwargs)
        if not is_tracing():
            _after_scaler_update()

    hide_from_compiler(_after_scaler_update)
    torch.amp.GradScaler.update = hide_from_compiler(update_then_step, with_callees=False)  # type: ignore[method-assign]


def _after_step(optimizer: Optimizer, args: object, kwargs: object) -> None:
    if is_tracing():
        return
    if (steps := OptimizerSteps.current) is not None:
        steps.after_step(optimizer, sys._getframe(1))
    else:
        go_on_in_daemon()


def _after_scaler_update() -> None:
    if (steps := OptimizerSteps.current) is not None:
        steps.after_scaler_update()


def _replaces(new: Optimizer, old: Optimizer) -> bool:
    ours, theirs = (next((p for group in o.param_groups for p in group["params"]), None) for o in (new, old))
    return ours is theirs


def _is_nested(wrapper: FrameType) -> bool:
    """Whether another optimizer's step is further up the stack. A counter would not survive an exception."""
    frame: FrameType | None = wrapper.f_back
    while frame is not None and frame.f_code is not wrapper.f_code:
        frame = frame.f_back
    return frame is not None
