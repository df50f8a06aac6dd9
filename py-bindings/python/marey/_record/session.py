"""The one recording that a process can have at a time: its steps, its level of detail and its hooks."""

from __future__ import annotations

import contextlib
import functools
import gc
import os
import platform
import sys
import threading
from collections.abc import Callable, Collection, Iterator
from typing import Any, ClassVar

from marey import _native
from marey._record import endings as _endings
from marey._record import stacks as _stacks
from marey._record.failures import reraise_if_the_jobs, tell
from marey._record.import_hooks import when_each_imported
from marey._record.lineage import Series, join_lineage
from marey._record.settings import Detail, Settings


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
    _series: ClassVar[Series | None] = None

    def __init__(self, settings: Settings, prepare: Callable[[Session], None], *, is_automatic: bool = False) -> None:
        """`prepare` is called with this session, and with each that goes on from it."""
        if sys.platform != "linux":
            raise _native.Error("recording needs Linux")
        self.settings = settings
        self.is_automatic = is_automatic
        self.series = Session._series = Session._series or Series.begin()
        self.step = max(self.series.next_step_in.get(settings.folder, 0), settings.counts_from)
        self.detail: Detail = settings.detail_of(self.step, is_over_budget=False)
        self.is_stepped_by_hand = settings.step_on is not None
        self.has_finished_step = False
        self.has_joined_group = False
        # Set by a source that has put its hooks away, and wants to be told the detail at the next mark.
        self.is_announcement_due = False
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
        self._prepare = prepare
        self._may_reopen = True
        self._successor: Session | None = None
        self._last_number_given: int | None = None
        # Marks and the end may come from any thread, and from a signal handler in the middle of either.
        self._lock = threading.RLock()
        self._is_marking = False
        self._interrupting_marks: list[tuple[bool, int | None]] = []

        ring_records = number_from_environment("MAREY_RING_RECORDS")
        storage = settings.max_size_bytes, settings.spool
        self.native = _native.Recorder(settings.folder, self.step, self.detail, ring_records, *storage)
        Session.current = self
        self.native.set_lineage(self.series.name, join_lineage())
        self.native.set_batch_size(settings.batch_size)
        if settings.counts_from > 0:
            self.native.set_resumed()
        self.native.add_version("python", platform.python_version())
        # Native, because Python drops what a callback raises, and a Python one would run pending signal handlers.
        gc.callbacks.append(_native.observe_collection)
        self.undo_at_end(lambda: gc.callbacks.remove(_native.observe_collection))
        _endings.watch(self)
        with self.sparing_the_job("the folders of source files"):
            self.native.set_source_folders(_stacks.source_folders())
        with self.sparing_the_job("Python's stacks"):
            self.undo_at_end(_stacks.offer_to(self.native))
        self.when_imported("torch", self._attach_to_torch)
        prepare(self)

    @property
    def latest(self) -> Session:
        """This session, or the one that has gone on from it."""
        return self if self._successor is None else self._successor.latest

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

        # What the owner holds may differ from what it gives: a pybind11 class gives a function that binds to nothing.
        held = vars(owner).get(name)

        def put_back() -> None:
            # If somebody has wrapped ours in turn, it stays, and passes calls on.
            if vars(owner).get(name) is not wrapper:
                return
            if held is None:
                delattr(owner, name)
            else:
                setattr(owner, name, held)

        setattr(owner, name, wrapper)
        self.undo_at_end(put_back)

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
        if detail != self.detail or self.is_announcement_due:
            self.is_announcement_due = False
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
        if self._starts_over_at(number):
            self.latest.resume_at(number)
        elif self.step < number < 2**62:
            self.mark(ends_step=False, next_step=number)

    def _starts_over_at(self, number: int) -> bool:
        """A program that has replaced another may do that one's steps again, which makes it a new attempt."""
        if not self.series.is_inherited or self.has_finished_step or number >= self.step:
            return False
        self.suspend(discard=True)
        Session._series = Series()
        self.reopen(self.settings)
        return self._successor is not None

    def step_by_hand(self, number: int | None) -> None:
        if self.settings.step_on is not None:
            return None if number is None else self.resume_at(number)
        if number is not None and self._starts_over_at(number):
            return self.latest.step_by_hand(number)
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
        last = self.latest
        last._may_reopen = False
        last.suspend(discard=discard)

    def reopen(self, settings: Settings) -> None:
        """Goes on in a new session after `suspend`, unless the recording has been closed since."""
        if self._may_reopen and Session.current is None:
            try:
                self._successor = Session(settings, self._prepare, is_automatic=self.is_automatic)
            except Exception as error:
                reraise_if_the_jobs(error)
                tell(f"the job runs unrecorded from here: {error}")

    def suspend(self, *, discard: bool = False) -> None:
        """Ends this session and seals its files."""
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
                        self.series.next_step_in[self.settings.folder] = self.step
                        self.series.is_inherited &= not self.has_finished_step
                        self.native.close(discard)

    def _explain_lack_of_steps(self) -> None:
        if self._may_reopen:
            return
        if self.step <= self.settings.first_step > 0:
            self.warn(f"no step was recorded: the job ended in step {self.step}, before the steps that were asked for")
        elif self.is_automatic and not self.has_finished_step and self.settings.step_on is None:
            self.warn("no optimizer ended a step, so the whole run counts as one; give --step-on, or call marey.step()")

    def _attach_to_torch(self) -> None:
        from marey._record.pytorch import attach

        attach(self)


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
    Session._series = None
    if (session := Session.current) is not None:
        # A thread that the child does not have may have been in the middle of a mark or of the end.
        session._lock, session._is_closing = threading.RLock(), False
        session.suspend()
        _endings.note_fork(session)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_go_quiet_in_child)
