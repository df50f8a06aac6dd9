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


def name_of_this_process() -> str:
    """Its id and its start, as in the format's `os_process`. An `exec` keeps both, and a fork neither."""
    start_ticks = ""
    with contextlib.suppress(OSError, IndexError), open(f"/proc/{os.getpid()}/stat", errors="replace") as stat:
        start_ticks = stat.read().rpartition(")")[2].split()[19]
    return f"{os.getpid()}:{start_ticks}"


def join_lineage() -> list[str]:
    """Returns this process's ancestors. Unlike the kernel's list, it holds those that have ended too."""
    own, lineage = name_of_this_process(), os.environ.get(LINEAGE_VARIABLE, "").split()
    ancestors = [name for name in lineage if name != own and name.isascii()][-_MOST_ANCESTORS:]
    if own not in lineage:
        os.environ[LINEAGE_VARIABLE] = " ".join([*ancestors, own])
    return ancestors


@dataclasses.dataclass
class Series:
    """A process's recordings go on counting in each folder, so that no two of its steps share a number."""

    name: str = dataclasses.field(default_factory=lambda: os.urandom(8).hex())
    next_step_in: dict[str, int] = dataclasses.field(default_factory=dict)
    # From the program that this one replaced, with no step finished since.
    is_inherited: bool = False

    @classmethod
    def begin(cls) -> Series:
        with contextlib.suppress(ValueError, TypeError):
            process, name, next_step_in = json.loads(os.environ.pop(SERIES_VARIABLE, ""))
            if process == name_of_this_process():
                return cls(name, next_step_in, is_inherited=True)
        return cls()

    def for_next_program(self) -> str:
        """The value of SERIES_VARIABLE."""
        return json.dumps([name_of_this_process(), self.name, self.next_step_in])
