"""Python's side of saving stacks when the job stands still. The collector's `stalls.rs` explains it."""

from __future__ import annotations

import _thread
import contextlib
import faulthandler
import inspect
import os
import signal
from collections.abc import Callable

from marey import _native

_END = b"."


def offer_to(recorder: _native.Recorder) -> Callable[[], None]:
    """Returns what undoes it."""
    # Under gevent the thread would be a greenlet, and its read would stop the whole job.
    if not inspect.isbuiltin(_thread.start_new_thread):
        return lambda: None
    (listening, bell), dump, pid = os.pipe(), os.memfd_create("marey-stacks"), os.getpid()
    # A thread starts with its parent's mask, and this one must take no signal that the job waits for.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    try:
        thread = _thread.start_new_thread(_answer, (listening, own_dump := os.dup(dump)))
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    if (number := _unused_signal()) is not None:
        faulthandler.register(number, dump, all_threads=True)
    recorder.take_stacks_from(os.dup(bell), os.dup(dump), number, [_thread.get_ident(), thread])

    def undo() -> None:
        if number is not None:
            faulthandler.unregister(number)
        is_forked = os.getpid() != pid
        if not is_forked:
            # Closing would not do, since forked children may hold the pipe open.
            os.write(bell, _END)
        for descriptor in (bell, dump, listening, own_dump) if is_forked else (bell, dump):
            os.close(descriptor)

    return undo


def _answer(listening: int, dump: int) -> None:
    with contextlib.suppress(Exception):
        while os.read(listening, 1) not in (b"", _END):
            os.write(dump, b"begun\n")
            faulthandler.dump_traceback(dump, all_threads=True)
            os.write(dump, b"done\n")
        os.close(listening)
        os.close(dump)


def _unused_signal() -> int | None:
    """It is never sent. The kernel is asked, since Python does not know of the handlers of C libraries."""
    with open("/proc/self/status", errors="replace") as status:
        masks = [int(line.split()[1], 16) for line in status if line.startswith(("SigCgt:", "SigIgn:"))]
    numbers = range(signal.SIGRTMAX - 5, signal.SIGRTMIN + 10, -1)
    return next((number for number in numbers if not any(mask >> (number - 1) & 1 for mask in masks)), None)
