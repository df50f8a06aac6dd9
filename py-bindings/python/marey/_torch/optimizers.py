"""Ends a step when the last optimizer of an iteration has stepped."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from marey._session import Session
from marey._torch.cuda import GpuSource


class OptimizerSteps:
    def __init__(self, session: Session, gpu: GpuSource | None) -> None:
        self._session, self._gpu = session, gpu
        self._known: weakref.WeakSet[torch.optim.Optimizer] = weakref.WeakSet()
        self._last_of_iteration: Callable[[], torch.optim.Optimizer | None] = lambda: None
        self._stepped: set[int] = set()
        self._step_at_scaler_update = session.step
        session.undo_at_end(register_optimizer_step_post_hook(self._after_step).remove)
        session.wrap(torch.amp.GradScaler, "update", self._around_scaler_update)

    def _after_step(self, optimizer: torch.optim.Optimizer, args: object, kwargs: object) -> None:
        if torch.compiler.is_compiling() or self._session.is_stepped_by_hand:
            return
        with self._session.sparing_the_job("optimizer steps"):
            if not _is_nested() and self._ends_iteration(optimizer):
                self._end_step()

    def _ends_iteration(self, optimizer: torch.optim.Optimizer) -> bool:
        last = self._last_of_iteration()
        # One that steps twice in a row shows that the one we were waiting for is no longer last.
        if last is None or optimizer is last or id(optimizer) in self._stepped:
            self._last_of_iteration = weakref.ref(optimizer)
            self._known.add(optimizer)
            return True
        if optimizer in self._known:
            self._stepped.add(id(optimizer))
        else:
            # In the first iteration the step was ended too early, by an optimizer that turns out not to be last.
            self._last_of_iteration = weakref.ref(optimizer)
            self._known.add(optimizer)
        return False

    def _end_step(self) -> None:
        self._stepped.clear()
        if self._gpu is None or not self._gpu.defer_step_to_replays():
            self._session.mark()

    def _around_scaler_update(self, update: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        """A scaler skips the optimizer when gradients overflow, and the iteration is a step all the same."""
        update(*args, **kwargs)
        if torch.compiler.is_compiling() or self._session.is_stepped_by_hand:
            return
        if self._session.step == self._step_at_scaler_update:
            self._end_step()
        self._step_at_scaler_update = self._session.step


def _is_nested() -> bool:
    """Whether another optimizer's step is further up the stack. A counter would not survive an exception."""
    wrapper = sys._getframe(2)
    frame: FrameType | None = wrapper.f_back
    while frame is not None and frame.f_code is not wrapper.f_code:
        frame = frame.f_back
    return frame is not None
