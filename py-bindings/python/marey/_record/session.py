"""The one recording that a process can have at a time. It knows nothing of the sources that feed it."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import platform
import sys
import threading
from collections.abc import Callable, Collection, Iterator
from typing import TYPE_CHECKING, Any, ClassVar, Literal

from marey import _native
from marey._common.bucket_urls import bucket_address
from marey._record import import_hooks, lineage, patching
from marey._record.failures import attempt_each, reraise_if_the_jobs, tell
from marey._record.numbering import END_OF_STEP, Mark, StepCounter
from marey._record.settings import Settings, tuning_variable

if TYPE_CHECKING:
    from marey._buckets.spool import Spool

# How much of one step is recorded. The native recorder chooses that.
Detail = Literal["off", "light", "full"]


class Session:
    """One native recorder, and the hooks that report to it. Only starting one can raise.

    A recording is usually one session. It goes on in a successor after a failed `exec`, in a daemon, or when the job
    starts its steps over.
    """

    current: ClassVar[Session | None] = None

    def __init__(self, settings: Settings, attach: Callable[[Session], None], *, is_automatic: bool) -> None:
        """`attach` adds the sources, to this session and to each successor."""
        if sys.platform != "linux":
            raise _native.Error("recording needs Linux")
        self.settings = settings
        # Started by `marey record` or MAREY_RECORD, and not by the script.
        self.is_automatic = is_automatic
        self.has_joined_group = False
        self.series = lineage.current_series()

        first_step = max(self.series.next_step_by_folder.get(settings.folder, 0), settings.counts_from)
        self.steps = StepCounter(first_step, is_stepped_by_hand=settings.step_on is not None)

        # Sources add their callbacks to these.
        self.on_detail: list[Callable[[Detail], None]] = []
        self.before_mark: list[Callable[[], None]] = []
        self.after_mark: list[Callable[[], None]] = []
        # The bytes that are allocated on the device, their peak, and those that the allocator holds.
        self.read_memory: Callable[[], tuple[int, int, int] | None] = lambda: None
        # Set by a source that has put its hooks away, and wants to be told the detail at the next mark.
        self.is_announcement_due = False
        self._undo: list[patching.Undo] = []

        self._attach = attach
        self._successor: Session | None = None
        self._may_reopen = True
        self._pid = os.getpid()
        self._is_open = True
        self._is_closing = False
        # Marks and the end may come from any thread, and from a signal handler in the middle of either.
        self._lock = threading.RLock()
        self._is_marking = False
        self._interrupting_marks: list[Mark] = []

        self._spool, on_disk = _start_spool(settings)
        self.native = _native.Recorder(on_disk, first_step, tuning_variable("MAREY_RING_RECORDS"))
        self.detail: Detail = self.native.detail()
        Session.current = self
        self._describe_process()
        attach(self)

    def _describe_process(self) -> None:
        self.native.set_lineage(self.series.name, lineage.join_lineage())
        self.native.set_batch_size(self.settings.batch_size)
        if self.settings.counts_from > 0:
            self.native.set_resumed()
        self.native.add_version("python", platform.python_version())

    @property
    def is_recording(self) -> bool:
        """False in a forked child too, which inherits the hooks and none of the threads."""
        return self._is_open and self._pid == os.getpid()

    @property
    def latest(self) -> Session:
        """This session, or its last successor."""
        return self if self._successor is None else self._successor.latest

    def metrics(self) -> dict[str, float]:
        """Empty once the recording has ended, and before its first step has."""
        figures = self.native.latest_figures() if self.is_recording else []
        return {f"marey/{name}": value for name, value in figures}

    # Warnings

    def warn(self, warning: str) -> None:
        """Keeps a warning with the trace, and prints it once."""
        if self.is_recording:
            with contextlib.suppress(_native.Error):  # another thread has just ended the recording
                self.native.warn(warning)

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

    # Hooks that last until the session ends

    def undo_at_end(self, undo: patching.Undo) -> None:
        self._undo.append(undo)

    def wrap(self, owner: Any, name: str, around: patching.Around) -> None:
        self.undo_at_end(patching.wrap(owner, name, around))

    def when_imported(self, module: str, action: Callable[[], None]) -> None:
        self.when_each_imported([module], lambda _: action())

    def when_each_imported(self, modules: Collection[str], action: Callable[[str], None]) -> None:
        def guarded(module: str) -> None:
            with self.sparing_the_job(module):
                action(module)

        self.undo_at_end(import_hooks.when_each_imported(modules, guarded))

    # Steps

    def step_by_hand(self, number: int | None) -> None:
        """Carries out `marey.step(number)`."""
        if self.settings.step_on is not None:
            # The target ends the steps, so the call can only renumber them.
            if number is not None:
                self.resume_at(number)
            return
        if number is not None:
            if self._start_over_if_repeating(number):
                self.latest.step_by_hand(number)
                return
            if self.steps.would_ignore(number):
                self.warn("marey.step() was given a number that is not above the last step's; it counts on instead")
        mark = self.steps.mark_by_hand(number)
        if mark is not None:
            self.mark(mark)

    def resume_at(self, number: int) -> None:
        """Takes a framework's own number for the step that is beginning. What went before was set-up."""
        if self._start_over_if_repeating(number):
            self.latest.resume_at(number)
            return
        mark = self.steps.mark_for_framework(number)
        if mark is not None:
            self.mark(mark)

    def mark(self, mark: Mark = END_OF_STEP) -> None:
        """Begins the next step."""
        if not self.is_recording:
            return
        with self._lock:
            if self._is_marking:
                self._interrupting_marks.append(mark)
                return
            try:
                self._is_marking = True
                self._begin_step(mark)
                while self._interrupting_marks:
                    self._begin_step(self._interrupting_marks.pop(0))
            except Exception as error:
                self.warn_of(error, "a step could not be marked")
            finally:
                self._is_marking = False

    def _begin_step(self, mark: Mark) -> None:
        if self._is_closing:
            return
        for action in self.before_mark:
            action()
        native = self.native
        number = self.steps.number_after(mark)
        memory = None if self.detail == "off" else self.read_memory()
        if self.steps.is_resumption(mark):
            native.set_resumed()
        # The step is counted before it is marked. An exception from a signal handler may then cost a step, but cannot
        # give two steps one number.
        self.steps.advance(number, mark.ends_step)
        detail = native.mark(mark.ends_step, number, memory)
        if detail != self.detail or self.is_announcement_due:
            self.is_announcement_due = False
            self.announce(detail)
            self.detail = detail
        for action in self.after_mark:
            action()

    def announce(self, detail: Detail) -> None:
        """Tells the sources how much to record."""
        for listener in self.on_detail:
            listener(detail)
        # A signal handler may have ended the recording halfway through the listeners.
        if self._is_closing and detail != "off":
            self.announce("off")

    def _start_over_if_repeating(self, number: int) -> bool:
        """A program that has replaced another may do that one's steps again, which makes it a new attempt.

        Returns whether a successor now records that attempt.
        """
        if not self.series.is_inherited or self.steps.has_finished_step or number >= self.steps.current:
            return False
        self.suspend(discard=True)
        lineage.begin_new_series()
        self.reopen(self.settings)
        return self._successor is not None

    # The end

    def close(self, *, discard: bool = False) -> None:
        """Ends the recording for good."""
        last = self.latest
        last._may_reopen = False
        last.suspend(discard=discard)

    def suspend(self, *, discard: bool = False) -> None:
        """Ends this session, and seals its files or discards them."""
        with self._lock:
            if self._is_closing:
                return
            owns_files = self.is_recording
            # A signal handler may raise anywhere in here, and the later stages must still run.
            try:
                self._is_closing = True
                if owns_files and not discard:
                    self._explain_lack_of_steps()
                    attempt_each(iter(self.before_mark))
            finally:
                try:
                    attempt_each(reversed(self._undo))
                finally:
                    self._is_open = False
                    Session.current = None
                    if owns_files:
                        self.series.next_step_by_folder[self.settings.folder] = self.steps.current
                        self.series.is_inherited &= not self.steps.has_finished_step
                        self.native.close(discard)
                        self._finish_upload()

    def _finish_upload(self) -> None:
        if self._spool is not None and not self._spool.finish():
            tell(
                f"the last parts have not reached {self.settings.folder}, and wait in {self._spool.folder}; "
                "send them from this machine with `marey check --repair` and that URL"
            )

    def suspend_in_forked_child(self) -> None:
        """Removes the hooks, and leaves the files to the parent."""
        # A thread that the child does not have may have been in the middle of a mark or of the end.
        self._lock = threading.RLock()
        self._is_closing = False
        self.suspend()

    def reopen(self, settings: Settings) -> None:
        """Goes on in a successor after `suspend`, unless the recording has been closed since."""
        if not self._may_reopen or Session.current is not None:
            return
        try:
            self._successor = Session(settings, self._attach, is_automatic=self.is_automatic)
        except Exception as error:
            reraise_if_the_jobs(error)
            tell(f"the job runs unrecorded from here: {error}")

    def _explain_lack_of_steps(self) -> None:
        if self._may_reopen:
            return
        step, first_wanted = self.steps.current, self.settings.steps.first
        if first_wanted > 0 and step <= first_wanted:
            self.warn(f"no step was recorded: the job ended in step {step}, before the steps that were asked for")
        elif self.is_automatic and not self.steps.has_finished_step and self.settings.step_on is None:
            self.warn("no optimizer ended a step, so the whole run counts as one; give --step-on, or call marey.step()")


def _start_spool(settings: Settings) -> tuple[Spool | None, Settings]:
    """For a recording to a bucket, its spool, and settings that lead the recorder there."""
    address = bucket_address(settings.folder)
    if address is None:
        return None, settings
    from marey._buckets.spool import Spool

    spool = Spool.start(address, settings.spool, is_bounded=settings.max_size_bytes is not None)
    return spool, dataclasses.replace(settings, folder=str(spool.trace), spool=str(spool.journals))
