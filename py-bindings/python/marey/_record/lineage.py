"""What a process leaves in its environment for the programs that it starts, or that it becomes by `exec`."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import os

# The Python processes above this one, and itself. The reader tells a job from its helpers by them.
LINEAGE_VARIABLE = "MAREY_LINEAGE"
SERIES_VARIABLE = "MAREY_SERIES"
_MOST_ANCESTORS = 16
# Among the fields of /proc/PID/stat that follow the program's name.
_START_TIME_FIELD = 19


def join_lineage() -> list[str]:
    """Returns this process's ancestors. Unlike the kernel's list, this one holds those that have ended too."""
    this_process = name_of_this_process()
    lineage = os.environ.get(LINEAGE_VARIABLE, "").split()
    ancestors = [name for name in lineage if name != this_process and name.isascii()][-_MOST_ANCESTORS:]
    if this_process not in lineage:
        os.environ[LINEAGE_VARIABLE] = " ".join([*ancestors, this_process])
    return ancestors


def name_of_this_process() -> str:
    """The process's id and its start, as in the format's `os_process`. An `exec` keeps both, and a fork neither."""
    start_ticks = ""
    with contextlib.suppress(OSError, IndexError), open(f"/proc/{os.getpid()}/stat", errors="replace") as stat:
        start_ticks = stat.read().rpartition(")")[2].split()[_START_TIME_FIELD]
    return f"{os.getpid()}:{start_ticks}"


@dataclasses.dataclass
class Series:
    """A process's recordings go on counting in each folder, so that no two of its steps share a number."""

    name: str = dataclasses.field(default_factory=lambda: os.urandom(8).hex())
    next_step_by_folder: dict[str, int] = dataclasses.field(default_factory=dict)
    # Whether the series comes from the program that this one replaced, with no step finished since.
    is_inherited: bool = False

    def for_next_program(self) -> str:
        """The value of SERIES_VARIABLE."""
        return json.dumps([name_of_this_process(), self.name, self.next_step_by_folder])


_series: Series | None = None


def current_series() -> Series:
    global _series
    if _series is None:
        _series = _inherited_series() or Series()
    return _series


def begin_new_series() -> None:
    global _series
    _series = Series()


def forget_series() -> None:
    global _series
    _series = None


def _inherited_series() -> Series | None:
    with contextlib.suppress(ValueError, TypeError):
        process, name, next_step_by_folder = json.loads(os.environ.pop(SERIES_VARIABLE, ""))
        if process == name_of_this_process():
            return Series(name, next_step_by_folder, is_inherited=True)
    return None
