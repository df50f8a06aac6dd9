"""`watch` and `capture`: following a running job from outside, and asking it for full steps."""

from __future__ import annotations

import json
import math
import os
import time
from collections.abc import Iterator
from numbers import Real
from typing import Any

from marey import _native
from marey._common import files as _files

Event = dict[str, Any]

_PAUSE_SECONDS = 2
_MOST_CAPTURED_STEPS = 100_000
# Where no rank waits for another there is no verdict, but such a silence is news all the same.
_LONG_STALL_NS = 60 * 10**9
# As more steps come in, a change's first step may move a little.
_SAME_CHANGE_STEPS = 20


def capture(folder: str | os.PathLike[str], count: int = 10) -> range:
    """Ask the job that is recording into `folder` for its next `count` steps in full, on all ranks.

    It returns at once, with the steps' numbers. They begin a few seconds from now.
    """
    return request_capture(folder, count)[0]


def request_capture(folder: str | os.PathLike[str], count: int) -> tuple[range, int]:
    if not isinstance(count, int) or not 0 < count <= _MOST_CAPTURED_STEPS:
        raise _native.Error(
            f"count is {count!r}; it must be a whole number of steps, from 1 to {_MOST_CAPTURED_STEPS:,}"
        )
    first, end, wait_ns = _native.capture(_files.local_path(folder), count)
    return range(first, end), wait_ns


def watch(folder: str | os.PathLike[str], *, attempt: int | None = None, wait: float = 60.0) -> Iterator[Event]:
    """Follow the job in `folder`, and yield each event as a dict with its `kind`, `attempt`, `step` and `text`.

    It ends once nothing has been recording there for `wait` seconds.
    """
    if not isinstance(wait, Real) or math.isnan(wait) or wait < 0:
        raise _native.Error(f"wait is {wait!r}; it must be a number of seconds, at least 0")
    if attempt is not None and (not isinstance(attempt, int) or not 0 <= attempt < 2**31):
        raise _native.Error(f"there is no attempt {attempt}; attempts count from 0")
    folder = _files.local_path(folder)
    if os.path.isfile(folder):
        raise _native.Error(f"{folder!r} is a file; give the folder of `marey record -o`")
    return _follow(folder, attempt, wait)


def _follow(folder: str, attempt: int | None, wait: float) -> Iterator[Event]:
    news, alive_at = _News(), time.monotonic()
    while True:
        began = time.monotonic()
        try:
            glance = json.loads(_native.glance(folder, attempt))
        except _native.Error:
            if began - alive_at >= wait:
                raise
        else:
            alive_at = time.monotonic() if glance["is_recording"] else alive_at
            yield from news.in_glance(glance)
            if not glance["is_recording"] and began - alive_at >= wait:
                return
        # A large job is looked at less often, since this may share a machine with it.
        time.sleep(max(_PAUSE_SECONDS, 3 * (time.monotonic() - began)))


class _News:
    """Says each thing once."""

    def __init__(self) -> None:
        self._attempt: int | None = None
        self._last_change: Event | None = None
        self._begin_attempt()

    def _begin_attempt(self) -> None:
        self._hang: tuple[str, list[int]] | None = None
        self._has_ended = False
        self._judged_until = -1
        # Findings by their ranks and cause: those of the last look, and those that have been told.
        self._suspected: set[tuple[str, str]] = set()
        self._told: set[tuple[str, str]] = set()

    def in_glance(self, glance: Event) -> Iterator[Event]:
        shared = {key: glance[key] for key in ("attempt", "step", "warnings", "warning_details")}
        for kind, text, details in self._events(glance):
            yield {"kind": kind, **shared, **details, "text": text}

    def _events(self, glance: Event) -> Iterator[tuple[str, str, Event]]:
        if glance["attempt"] != self._attempt:
            self._attempt = glance["attempt"]
            self._begin_attempt()
            yield "attempt", f"Following attempt {self._attempt}.", {}
        for change in filter(self._is_new, glance["changes"]):
            self._last_change = change
            yield "change", f"Changed: {change['text']}.", change
        yield from self._stragglers(glance)
        hang = glance["hang"] if glance["hang"] and glance["hang"]["verdict"] in ("hung", "crashed") else None
        stall = glance["hang"] if glance["hang"] and glance["hang"]["verdict"] == "inconclusive" else None
        if stall and glance["is_recording"] and (stall["waited_ns"] or 0) >= _LONG_STALL_NS:
            hang = stall
        before, self._hang = self._hang, hang and (hang["verdict"], hang["culprits"])
        if hang and self._hang != before:
            yield "hang", glance["hang_text"].rstrip(), {"verdict": hang["verdict"], "culprits": hang["culprits"]}
        elif before and not hang and glance["is_recording"]:
            yield "recovered", "The job is moving again.", {}
        if glance["is_recording"]:
            self._has_ended = False
            pace = f", {_native.time_in_words(glance['step_ns'])} a step" if glance["step_ns"] else ""
            place = "No step has finished yet" if glance["step"] is None else f"Step {glance['step']}{pace}"
            yield "progress", f"{place}.", {"step_ns": glance["step_ns"]}
        elif not self._has_ended:
            self._has_ended = True
            yield "ended", "The job was killed." if glance["was_killed"] else "The recording has ended.", {}

    def _is_new(self, change: Event) -> bool:
        if (last := self._last_change) is None:
            return True
        is_later = (change["attempt"], change["step"]) > (last["attempt"], last["step"] + _SAME_CHANGE_STEPS)
        return bool(is_later and abs(change["after_step_ns"] - last["after_step_ns"]) > 0.05 * last["after_step_ns"])

    def _stragglers(self, glance: Event) -> Iterator[tuple[str, str, Event]]:
        """A verdict is taken again and again, so chance is ruled out by asking for two that share no step."""
        result = glance["stragglers"]
        if result is None or result["verdict"] == "inconclusive" or glance["judged_from"] <= self._judged_until:
            return
        self._judged_until = glance["step"]
        found = {(str(finding["ranks"]), finding["cause"]): finding for finding in result["findings"]}
        for key, finding in found.items():
            if key not in self._told and (key in self._suspected or not glance["is_recording"]):
                self._told.add(key)
                details = {name: finding[name] for name in ("ranks", "hosts", "cause", "gain_ns")}
                yield "straggler", f"Straggler: {finding['text']}.", details
        if self._told and not found and not self._suspected:
            self._told.clear()
            yield "recovered", "No rank holds up the others any more.", {}
        self._suspected = set(found)
