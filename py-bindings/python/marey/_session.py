"""The one recording that a process can have at a time: its steps, its level of detail and its hooks."""

from __future__ import annotations

import atexit
import contextlib
import functools
import gc
import os
import platform
import sys
from collections.abc import Callable, Iterator
from typing import Any, ClassVar

from marey import _native
from marey._imports import when_imported
from marey._settings import Detail, Settings


def tell(message: str) -> None:
    with contextlib.suppress(Exception):
        sys.stderr.write(f"marey: {message}\n")


def number_from_environment(name: str) -> int | None:
    text = os.environ.get(name, "").strip()
    if text.isascii() and text.isdigit() and len(text) < 10:
        return int(text)
    if text:
        tell(f"{name} is ignored: {text!r} is not a whole number below a billion")
    return None


class Session:
    """Raises `Error` if it cannot start, and nothing after that."""

    current: ClassVar[Session | None] = None
    # A process that records into a folder again goes on counting, so that no two of its steps share a number.
    _next_step_in: ClassVar[dict[str, int]] = {}

    def __init__(self, settings: Settings) -> None:
        if sys.platform != "linux":
            raise _native.Error("recording needs Linux")
        self.settings = settings
        self.step = self._next_step_in.get(settings.folder, 0)
        self.detail: Detail = settings.detail_of(self.step, is_over_budget=False)
        self.is_stepped_by_hand = False
        self.has_finished_step = False
        self.is_open = True
        # What the sources add: to be told the detail, before and after each mark, and to be undone at the end.
        self.on_detail: list[Callable[[Detail], None]] = []
        self.before_mark: list[Callable[[], None]] = []
        self.after_mark: list[Callable[[], None]] = []
        self.before_reading: list[Callable[[], None]] = []
        self.read_memory: Callable[[], tuple[int, int] | None] = lambda: None
        self._undo: list[Callable[[], object]] = []
        self._is_over_budget = False
        self._pid = os.getpid()
        self._collection: int | None = None

        ring_records = number_from_environment("MAREY_RING_RECORDS")
        self.native = _native.Recorder(settings.folder, self.step, self.detail, ring_records)
        Session.current = self
        self.native.set_batch_size(settings.batch_size)
        self.native.add_version("python", platform.python_version())
        gc.callbacks.append(self._observe_collection)
        self.undo_at_end(lambda: gc.callbacks.remove(self._observe_collection))
        self._close_at_exit()
        self.when_imported("torch", self._attach_to_torch)

    @property
    def is_recording(self) -> bool:
        """False in a forked child too, which inherits the hooks and none of the threads."""
        return self.is_open and self._pid == os.getpid()

    def warn(self, warning: str, *, aloud: bool = True) -> None:
        if self.is_recording:
            self.native.warn(warning, aloud)

    @contextlib.contextmanager
    def sparing_the_job(self, what: str) -> Iterator[None]:
        """Turns a failure into one warning."""
        try:
            yield
        except Exception as error:
            self.warn(f"{what} cannot be recorded ({type(error).__name__}: {error})")

    def undo_at_end(self, undo: Callable[[], object]) -> None:
        self._undo.append(undo)

    def when_imported(self, module: str, action: Callable[[], None]) -> None:
        def guarded() -> None:
            with self.sparing_the_job(module):
                action()

        self.undo_at_end(when_imported(module, guarded))

    def wrap(self, owner: Any, name: str, around: Callable[..., Any]) -> None:
        """Until the end, send calls of `owner.name` to `around(original, *args, **kwargs)`."""
        original = getattr(owner, name)

        @functools.wraps(original)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            return around(original, *args, **kwargs) if self.is_open else original(*args, **kwargs)

        setattr(owner, name, wrapper)
        # If somebody has wrapped ours in turn, it stays, and passes calls on.
        self.undo_at_end(lambda: getattr(owner, name) is wrapper and setattr(owner, name, original))

    def mark(self, *, ends_step: bool = True, next_step: int | None = None) -> None:
        if not self.is_recording:
            return
        try:
            self._mark(ends_step, self.step + 1 if next_step is None else next_step)
        except Exception as error:
            self.warn(f"a step could not be marked ({type(error).__name__}: {error})")

    def _mark(self, ends_step: bool, next_step: int) -> None:
        for action in self.before_mark:
            action()
        detail = self.settings.detail_of(next_step, self._is_over_budget)
        memory = None if self.detail == "off" else self.read_memory()
        size = self.native.mark(ends_step, next_step, detail, memory)
        self.step, self.has_finished_step = next_step, self.has_finished_step or ends_step
        if detail != self.detail:
            self.detail = detail
            self.announce(detail)
        for action in self.after_mark:
            action()
        budget = self.settings.full_budget_bytes
        if budget is not None and size > budget and not self._is_over_budget and self.settings.detail == "full":
            self._is_over_budget = True
            self.warn(
                f"the trace passed its budget of {budget / 2**20:g} MiB a rank, so later steps are recorded lightly; "
                "choose steps with --steps A:B, or raise --full-budget"
            )

    def announce(self, detail: Detail) -> None:
        for listener in self.on_detail:
            listener(detail)

    def step_by_hand(self, number: int | None) -> None:
        was_stepped_by_hand, self.is_stepped_by_hand = self.is_stepped_by_hand, True
        if number is None:
            # Otherwise the optimizer has just ended the step that this first call means to end.
            if was_stepped_by_hand or not self.has_finished_step:
                self.mark()
        elif not self.step <= number < 2**62:
            self.warn("marey.step() was given a number below the current step's; it counts on instead")
            self.mark()
        else:
            # Before the first numbered step there is only set-up.
            self.mark(ends_step=number > self.step and was_stepped_by_hand, next_step=number)

    def close(self) -> None:
        if not self.is_open:
            return
        is_ours = self.is_recording
        for action in self.before_mark if is_ours else ():
            with contextlib.suppress(Exception):
                action()
        while self._undo:
            with contextlib.suppress(Exception):
                self._undo.pop()()
        self.is_open = False
        Session.current = None
        if is_ours:
            self._next_step_in[self.settings.folder] = self.step
            self.native.close()

    def _attach_to_torch(self) -> None:
        from marey._torch import attach

        attach(self)

    def _observe_collection(self, phase: str, info: dict[str, int]) -> None:
        if phase == "start":
            self._collection = _native.begin_span(f"gc generation {info['generation']}", "gc")
        elif self._collection is not None:
            _native.end_span(self._collection, "gc")
            self._collection = None

    def _close_at_exit(self) -> None:
        atexit.register(self.close)
        self.undo_at_end(lambda: atexit.unregister(self.close))
        # A forked child of multiprocessing leaves by os._exit, and runs only these finalizers.
        if (util := sys.modules.get("multiprocessing.util")) is not None:
            self.undo_at_end(util.Finalize(None, self.close, exitpriority=0).cancel)


def _go_quiet_in_child() -> None:
    Session._next_step_in.clear()
    if Session.current is not None:
        Session.current.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_go_quiet_in_child)
