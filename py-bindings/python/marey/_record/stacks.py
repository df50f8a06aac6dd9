"""Python's side of stacks and source paths. The collector's `stacks.rs` and `paths.rs` explain them."""

from __future__ import annotations

import faulthandler
import os
import signal
import sys
import types
from collections.abc import Callable

from marey import _native

# The walk runs in a process of its own, in which this descriptor leads to the recorder.
_STDERR = 2


def offer_to(recorder: _native.Recorder) -> Callable[[], object]:
    """Returns what undoes it."""
    number = _unused_signal()
    if number is None:
        raise _native.Error("the job uses every real-time signal")
    faulthandler.register(number, _STDERR, all_threads=True)
    recorder.take_stacks_with(number)
    return lambda: faulthandler.unregister(number)


def source_folders() -> list[str]:
    """Where the script and the packages lie. An editable package may have its folder outside `sys.path`."""
    folders = {entry for entry in sys.path if isinstance(entry, str)}
    for name, module in list(sys.modules.items()):
        # Not `getattr`, which makes a lazy module load.
        file = vars(module).get("__file__") if type(module) is types.ModuleType and "." not in name else None
        if isinstance(file, str) and os.path.basename(file) == "__init__.py":
            folders.add(os.path.dirname(os.path.dirname(file)))
    # A frame's file is spelled as its folder was, such as `scripts/../model.py`.
    return [*folders, *map(os.path.abspath, folders)]


def _unused_signal() -> int | None:
    """It is never sent. The kernel is asked, since Python does not know of the handlers of C libraries."""
    with open("/proc/self/status", errors="replace") as status:
        masks = [int(line.split()[1], 16) for line in status if line.startswith(("SigCgt:", "SigIgn:"))]
    numbers = range(signal.SIGRTMAX - 5, signal.SIGRTMIN + 10, -1)
    return next((number for number in numbers if not any(mask >> (number - 1) & 1 for mask in masks)), None)
