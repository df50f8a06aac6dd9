"""Says so when a command ends without having recorded anything.

`marey record` becomes its command, so this is left to a process on the side, which goes as soon as a rank shows up.
"""

from __future__ import annotations

import contextlib
import os
import select
import signal
from pathlib import Path

from marey._record.failures import tell
from marey._record.targets import REMEDY

_FOLDER_TIMEOUT_SECONDS = 10


def warn_if_nothing_is_recorded(folder: Path, step_on: str | None) -> None:
    with contextlib.suppress(OSError, AttributeError):  # pidfd_open needs Linux 5.3
        earlier = _processes(folder)
        pidfd = os.pidfd_open(os.getpid())
        # Two forks, so that the command does not find a child that it never started.
        child = os.fork()
        if child != 0:
            os.waitpid(child, 0)
            return
        try:
            if os.fork() == 0:
                _watch(folder, earlier, pidfd, step_on)
        finally:
            os._exit(0)


def _watch(folder: Path, earlier: set[Path], pidfd: int, step_on: str | None) -> None:
    # Whoever writes to the command or reads its output must not have to wait for this process.
    os.closerange(0, 2)
    while True:
        has_ended = bool(select.select([pidfd], [], [], 1)[0])
        # Whoever reads the command's standard error waits for this process, so a folder that blocks must end it.
        signal.alarm(_FOLDER_TIMEOUT_SECONDS)
        if _processes(folder) - earlier:
            return
        if has_ended:
            tell(_explanation(folder, step_on))
            return


def _explanation(folder: Path, step_on: str | None) -> str:
    if step_on is not None:
        return f"nothing was recorded into {folder}: {step_on} was never reached; {REMEDY}"
    return (
        f"nothing was recorded into {folder}. Recording starts when a Python process (not under -I, -E or -S, "
        "and with PYTHONPATH kept) joins a process group, builds an optimizer, iterates a DataLoader or calls "
        "marey.step(), and when a program without PyTorch runs work on a GPU; otherwise give --step-on "
        "MODULE:FUNCTION, or use `with marey.record(...)`"
    )


def _processes(folder: Path) -> set[Path]:
    return set(folder.glob("processes/*.json"))
