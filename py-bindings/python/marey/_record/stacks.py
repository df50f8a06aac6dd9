"""Python's side of stacks and of source paths. The collector walks the stacks and shortens the paths."""

from __future__ import annotations

import faulthandler
import os
import signal
import sys
import types

from marey import _native
from marey._record.patching import Undo

# The walk runs in a process of its own, in which this descriptor leads to the recorder.
_STDERR = 2


def offer_to(recorder: _native.Recorder) -> Undo:
    """Lets the recorder take Python's stacks, with faulthandler's handler for a signal that is never sent."""
    number = _unused_signal()
    faulthandler.register(number, _STDERR, all_threads=True)
    recorder.take_stacks_with(number)
    return lambda: faulthandler.unregister(number)


def source_folders() -> list[str]:
    """Where the script and the packages lie. An editable package may have its folder outside `sys.path`."""
    folders = {entry for entry in sys.path if isinstance(entry, str)}
    for name, module in list(sys.modules.items()):
        if type(module) is not types.ModuleType or "." in name:
            continue
        # `getattr` would make a lazy module load.
        file = vars(module).get("__file__")
        if isinstance(file, str) and os.path.basename(file) == "__init__.py":
            folders.add(os.path.dirname(os.path.dirname(file)))
    # A frame's file is spelled as its folder was, such as `scripts/../model.py`.
    return [*folders, *map(os.path.abspath, folders)]


def _unused_signal() -> int:
    """Asks the kernel, since Python does not know of the handlers of C libraries."""
    caught_or_ignored = 0
    with open("/proc/self/status", errors="replace") as status:
        for line in status:
            if line.startswith(("SigCgt:", "SigIgn:")):
                caught_or_ignored |= int(line.split()[1], 16)
    for number in range(signal.SIGRTMAX - 5, signal.SIGRTMIN + 10, -1):
        if not caught_or_ignored & (1 << (number - 1)):
            return number
    raise _native.Error("the job uses every real-time signal")
