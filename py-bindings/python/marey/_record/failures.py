"""Keeping marey's failures from the job, and the job's own exceptions from marey."""

from __future__ import annotations

import contextlib
import itertools
import os
import sys
import traceback
from collections.abc import Callable, Iterator
from types import FrameType


def tell(message: str) -> None:
    """Prints to standard error, if the job still has one."""
    with contextlib.suppress(Exception):
        # If the job has closed standard error, a file of its own may have that number. Python opens files so that
        # children do not inherit them, and a standard error is always inherited.
        if sys.stderr is not sys.__stderr__ or os.get_inheritable(2):
            sys.stderr.write(f"marey: {message}\n")


def reraise_if_the_jobs(error: Exception) -> None:
    """A signal handler runs inside whatever code it interrupts, ours too, and what it raises must reach the job."""
    frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
    for caller, frame in itertools.pairwise(frames):
        if _is_signal_handler(frame, caller):
            raise error


def _is_signal_handler(frame: FrameType, caller: FrameType) -> bool:
    """A handler is given the frame that it interrupts, as an argument of its own or as the last of its `*args`."""
    for value in frame.f_locals.values():
        if value is caller or (type(value) is tuple and value and value[-1] is caller):
            return True
    return False


def attempt_each(actions: Iterator[Callable[[], object]]) -> None:
    """Runs every action, even if a signal handler raises in one. An action's own failure is passed over."""
    try:
        for action in actions:
            _attempt(action)
    except BaseException:
        attempt_each(actions)
        raise


def _attempt(action: Callable[[], object]) -> None:
    try:
        action()
    except Exception as error:
        reraise_if_the_jobs(error)
