"""The one recording that a process can have at a time: its steps, its level of detail and its hooks."""

from __future__ import annotations

import atexit
import contextlib
import functools
import gc
import os
import platform
import sys
import threading
from collections.abc import Callable, Collection, Iterator
from typing import Any, ClassVar

from marey import _native, _stacks
from marey._failures import reraise_if_the_jobs, tell
from marey._imports import when_each_imported
from marey._settings import Detail, Settings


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

    def __init__(self, settings: Settings, *, is_automatic: bool = False) -> None:
        if sys.platform != "linux":
            raise _native.Error("recording needs Linux")
        self.settings = settings
        self.is_automatic = is_automatic
        self.step = self._next_step_in.get(settings.folder, 0)
        self.step = max(self.step, settings.counts_from)
        self.detail: Detail = settings.detail_of(self.step, is_over_budget=False)
        self.is_stepped_by_hand = settings.step_on is not None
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
        self._is_closing = False
        self._last_number_given: int | None = None
        # Marks and the end may come from any thread, and from a signal handler in the middle of either.
        self._lock = threading.RLock()
        self._is_marking = False
        self._interrupting_marks: list[tuple[bool, int | None]] = []

        ring_records = number_from_environment("MAREY_RING_RECORDS")
        storage = settings.max_size_bytes, settings.spool
        self.native = _native.Recorder(settings.folder, self.step, self.detail, ring_records, *storage)
        Session.current = self
        self.native.set_batch_size(settings.batch_size)
        if settings.counts_from > 0:
            self.native.set_resumed()
        self.native.add_version("python", platform.python_version())
        # Native, because Python drops what a callback raises, and a Python one would run pending signal handlers.
        gc.callbacks.append(_native.observe_collection)
        self.undo_at_end(lambda: gc.callbacks.remove(_native.observe_collection))
        self._close_at_exit()
        with self.sparing_the_job("the folders of source files"):
            self.native.set_source_folders(_stacks.source_folders())
        with self.sparing_the_job("Python's stacks"):
            self.undo_at_end(_stacks.offer_to(self.native))
        self.when_imported("torch", self._attach_to_torch)

    @property
    def is_recording(self) -> bool:
        """False in a forked child too, which inherits the hooks and none of the threads."""
        return self.is_open and self._pid == os.getpid()

    def warn(self, warning: str, *, aloud: bool = True) -> None:
        if self.is_recording:
            with contextlib.suppress(_native.Error):  # another thread has just ended the recording
                self.native.warn(warning, aloud)

    def warn_of(self, error: Exception, consequence: str) -> None:
        reraise_if_the_jobs(error)
        self.warn(f"{consequence} ({type(error).__name__}: {error})")

    @contextlib.contextmanager
    def sparing_the_job(self, what: str) -> Iterator[None]:
        """Turns a failure into one warning."""
        try:
            yield
        except Exception as error:
            self.warn_of(error, f"{what} cannot be recorded")

    def undo_at_end(self, undo: Callable[[], object]) -> None:
        self._undo.append(undo)

    def when_imported(self, module: str, action: Callable[[], None]) -> None:
        self.when_each_imported([module], lambda _: action())

    def when_each_imported(self, modules: Collection[str], action: Callable[[str], None]) -> None:
        def guarded(module: str) -> None:
            with self.sparing_the_job(module):
                action(module)

        self.undo_at_end(when_each_imported(modules, guarded))

    def wrap(self, owner: Any, name: str, around: Callable[..., Any]) -> None:
        """Until the end, send calls of `owner.name` to `around(original, *args, **kwargs)`."""
        original = getattr(owner, name)

        @functools.wraps(original)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            return around(original, *args, **kwargs) if self.is_open else original(*args, **kwargs)

        setattr(owner, name, wrapper)
        # If somebody has wrapped ours in turn, it stays, and passes calls on.
        self.undo_at_end(lambda: setattr(owner, name, original) if getattr(owner, name) is wrapper else None)

    def mark(self, *, ends_step: bool = True, next_step: int | None = None) -> None:
        if not self.is_recording:
            return
        with self._lock:
            if self._is_marking:
                self._interrupting_marks.append((ends_step, next_step))
                return
            try:
                self._is_marking = True
                self._mark(ends_step, next_step)
                while self._interrupting_marks:
                    self._mark(*self._interrupting_marks.pop(0))
            except Exception as error:
                self.warn_of(error, "a step could not be marked")
            finally:
                self._is_marking = False

    def _mark(self, ends_step: bool, number: int | None) -> None:
        if self._is_closing:
            return
        for action in self.before_mark:
            action()
        next_step = self.step + 1 if number is None else max(number, self.step + ends_step)
        detail = (
            "full" if self.native.is_requested(next_step) else self.settings.detail_of(next_step, self._is_over_budget)
        )
        # Once the folder has failed, the job should not go on paying for events that are thrown away.
        detail = "off" if self.native.has_failed() else detail
        memory = None if self.detail == "off" else self.read_memory()
        if next_step > self.step and not ends_step and not self.has_finished_step:
            self.native.set_resumed()
        # Counted first: an exception from a signal handler may then cost a step, but cannot give two one number.
        self.step, self.has_finished_step = next_step, self.has_finished_step or ends_step
        size = self.native.mark(ends_step, next_step, detail, memory)
        if detail != self.detail:
            self.announce(detail)
            self.detail = detail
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
        # A signal handler may have ended the recording halfway through that.
        if self._is_closing and detail != "off":
            self.announce("off")

    def resume_at(self, number: int) -> None:
        """A framework's own number for the step that is beginning. What went before was set-up."""
        if self.step < number < 2**62:
            self.mark(ends_step=False, next_step=number)

    def step_by_hand(self, number: int | None) -> None:
        if self.settings.step_on is not None:
            return self.resume_at(number or 0)
        is_first, self.is_stepped_by_hand = not self.is_stepped_by_hand, True
        is_repeated, self._last_number_given = number == self._last_number_given, number
        if number is not None and is_repeated:
            return
        if number is not None and self.step + (not is_first) <= number < 2**62:
            # Before the first numbered step there is only set-up.
            self.mark(ends_step=not is_first, next_step=number)
            return
        if number is not None:
            self.warn("marey.step() was given a number that is not above the last step's; it counts on instead")
        # Otherwise the optimizer has just ended the step that this first call means to end.
        if not (is_first and self.has_finished_step):
            self.mark()

    def close(self, *, discard: bool = False) -> None:
        with self._lock:
            if self._is_closing:
                return
            is_ours = self.is_recording
            try:
                self._is_closing = True
                if is_ours and not discard:
                    self._explain_lack_of_steps()
                    _attempt_each(iter(self.before_mark))
            finally:
                try:
                    _attempt_each(reversed(self._undo))
                finally:
                    self.is_open, Session.current = False, None
                    if is_ours:
                        self._next_step_in[self.settings.folder] = self.step
                        self.native.close(discard)

    def _explain_lack_of_steps(self) -> None:
        if self.step <= self.settings.first_step > 0:
            self.warn(f"no step was recorded: the job ended in step {self.step}, before the steps that were asked for")
        elif self.is_automatic and not self.has_finished_step and self.settings.step_on is None:
            self.warn("no optimizer ended a step, so the whole run counts as one; give --step-on, or call marey.step()")

    def _attach_to_torch(self) -> None:
        from marey._torch import attach

        attach(self)

    def _close_at_exit(self) -> None:
        atexit.register(self.close)
        self.undo_at_end(lambda: atexit.unregister(self.close))
        # A forked child of multiprocessing leaves by os._exit, and runs only these finalizers.
        if (util := sys.modules.get("multiprocessing.util")) is not None:
            self.undo_at_end(util.Finalize(None, self.close, exitpriority=0).cancel)


def _attempt_each(actions: Iterator[Callable[[], object]]) -> None:
    """All of them, even if a signal handler raises in one."""
    try:
        for action in actions:
            _attempt(action)
    except BaseException:
        _attempt_each(actions)
        raise


def _attempt(action: Callable[[], object]) -> None:
    try:
        action()
    except Exception as error:
        reraise_if_the_jobs(error)


def _go_quiet_in_child() -> None:
    Session._next_step_in.clear()
    if (session := Session.current) is not None:
        # A thread that the child does not have may have been in the middle of a mark or of the end.
        session._lock, session._is_closing = threading.RLock(), False
        session.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_go_quiet_in_child)
