"""Keeping marey's failures from the job, and the job's own exceptions from marey."""

from __future__ import annotations

import contextlib
import itertools
import os
import sys
import traceback


def tell(message: str) -> None:
    with contextlib.suppress(Exception):
        # If the job has closed standard error, a file of its own may have that number. Python opens files so that
        # children do not inherit them, and a standard error is always inherited.
        if sys.stderr is not sys.__stderr__ or os.get_inheritable(2):
            sys.stderr.write(f"marey: {message}\n")


def reraise_if_the_jobs(error: Exception) -> None:
    """A signal handler runs inside whatever code it interrupts, ours too, and what it raises must reach the job.

    It is known by having been handed the frame that it interrupted.
    """
    frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
    for interrupted, frame in itertools.pairwise(frames):
        for value in frame.f_locals.values():
            if value is interrupted or (type(value) is tuple and value and value[-1] is interrupted):
                raise error
