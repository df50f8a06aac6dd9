"""A recorded job: its tables, and the analyses of it."""

from __future__ import annotations

import contextlib
import os
import warnings
from collections.abc import Iterable
from numbers import Integral
from typing import TYPE_CHECKING

from marey import _importing, _native
from marey._importing import Sources
from marey._results import Analysis, CriticalPath, Hang, Stragglers, Summary, WhatIf
from marey._settings import parse_steps

if TYPE_CHECKING:
    import pyarrow

Ranks = int | Iterable[int] | None
Keys = str | Iterable[str] | None
Steps = str | range | tuple[int, int] | None

_LAST_STEP = 2**63 - 1


def open(folder: Sources, *, attempt: int | None = None) -> Trace:
    """Open the folder that `marey.record` wrote, or another profiler's file, folder, pattern or list of those.

    Of several attempts it takes the latest with a finished step, or the one asked for. Other profilers' files are
    imported into a temporary folder; `Trace.save` keeps the result.
    """
    if attempt is not None and not 0 <= attempt < 2**31:
        raise _native.Error(f"there is no attempt {attempt}; attempts count from 0")
    stored = _importing.Stored.of(folder)
    return Trace(_native.Trace(stored.folder, attempt), stored, attempt)


class Trace:
    """One attempt of a recorded job. Rows are read when they are asked for.

    Each analysis takes `ranks`, a rank or several, and `steps`, a range or a string such as `"10:20"`.
    """

    def __init__(self, opened: _native.Trace, stored: _importing.Stored, attempt: int | None) -> None:
        self._opened, self._stored, self._attempt = opened, stored, attempt

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write the trace, with all its attempts, to a folder that is new or empty."""
        _native.copy_trace(self._stored.folder, os.fspath(folder))

    def export(self, path: str | os.PathLike[str], *, ranks: Ranks = None, steps: Steps = None) -> None:
        """Write one file of the whole job for Perfetto: its protobuf for `.pftrace`, Chrome's JSON for `.json`.

        A further `.gz` compresses it. `marey.open` reads the JSON back.
        """
        for line in self._export(path, ranks, steps)[1]:
            warnings.warn(line, stacklevel=2)

    @property
    def warnings(self) -> list[str]:
        """What to know before trusting the rows: missing ranks, dropped events, a recording cut short."""
        return self._opened.warnings()

    @property
    def steps(self) -> pyarrow.Table:
        """A row for each training step on each rank."""
        return self._table("steps")

    @property
    def spans(self) -> pyarrow.Table:
        """A row for each piece of work on a host thread."""
        return self._table("spans")

    @property
    def kernels(self) -> pyarrow.Table:
        """A row for each piece of work on a device."""
        return self._table("kernels")

    @property
    def collectives(self) -> pyarrow.Table:
        """A row for each rank's part in each communication."""
        return self._table("collectives")

    @property
    def allocations(self) -> pyarrow.Table:
        """A row for each block of memory that was given out or taken back, if an imported profile has them."""
        return self._table("allocations")

    def analyze(self, *, ranks: Ranks = None, steps: Steps = None) -> Analysis:
        """The whole diagnosis: the verdict with its evidence, then where a step's time goes."""
        return Analysis(*self._opened.analyze(_ranks(ranks), _steps(steps)))

    def summary(self, *, ranks: Ranks = None, steps: Steps = None) -> Summary:
        """Each rank's steps and device totals."""
        return Summary(*self._opened.summary(_ranks(ranks), _steps(steps)))

    def summary_table(
        self,
        name: str,
        *,
        by: Keys = None,
        sort: str | None = None,
        top: int | None = None,
        ranks: Ranks = None,
        steps: Steps = None,
    ) -> pyarrow.Table:
        """Where time or memory goes, such as `"idle"` or `"kernels"`, with a row for each combination of keys.

        `by` names the keys, such as `["rank", "step", "name"]`. Within each rank and step, rows come largest first, by
        the column `sort` if that is given, and `top` keeps only so many.
        """
        import pyarrow

        table = self._summary_table(name, by, sort, top, ranks, steps)
        for line in table.warnings():
            warnings.warn(line, stacklevel=2)
        return pyarrow.table(table.batches())

    def critical_path(self, *, step: int | None = None, ranks: Ranks = None, steps: Steps = None) -> CriticalPath:
        """The chain of work, across ranks, that decided when each step ended."""
        if step is not None:
            if steps is not None:
                raise _native.Error("give one step or a range of steps, not both")
            if step < 0:
                raise _native.Error(f"there is no step {step}; steps count from 0")
            steps = range(step, step + 1)
        return CriticalPath(*self._opened.critical_path(_ranks(ranks), _steps(steps)))

    def stragglers(self, *, ranks: Ranks = None, steps: Steps = None) -> Stragglers:
        """Whether some ranks hold the others up, why, and what fixing them would gain."""
        return Stragglers(*self._opened.stragglers(_ranks(ranks), _steps(steps)))

    def what_if(self, *, fix_rank: Ranks = None, ranks: Ranks = None, steps: Steps = None) -> WhatIf:
        """The step time with the faults of one rank, or of several, removed."""
        return WhatIf(*self._opened.what_if(_ranks(ranks), _steps(steps), _ranks(fix_rank) or []))

    def _export(self, path: str | os.PathLike[str], ranks: Ranks, steps: Steps) -> tuple[list[int], list[str]]:
        file = os.path.expanduser(os.fsdecode(path))
        with contextlib.closing(_importing.ProgressBar("Exporting")) as bar:
            return _native.export_trace(self._opened, file, _ranks(ranks), _steps(steps), bar.show)

    def hang(self) -> Hang:
        """Whether the job hung, and the ranks at the root of the waiting.

        It reads the folder as it is now, and takes the latest attempt that went badly unless `open` was given one.
        """
        return Hang(*_native.hang(self._stored.folder, self._attempt))

    def _summary_table(
        self, name: str, by: Keys, sort: str | None, top: int | None, ranks: Ranks, steps: Steps
    ) -> _native.SummaryTable:
        if top is not None and (not isinstance(top, Integral) or not 0 < top < 2**63):
            raise _native.Error(f"top is {top!r}; it must be a whole number, at least 1")
        chosen, sort = (_ranks(ranks), _steps(steps)), None if sort is None else _word(sort)
        return _native.SummaryTable(self._opened, chosen, _word(name), _keys(by), sort, top)

    def _table(self, name: str) -> pyarrow.Table:
        import pyarrow

        stream, damage = self._opened.table(name)
        for line in damage:
            warnings.warn(line, stacklevel=3)
        return pyarrow.table(stream)


def _keys(by: Keys) -> list[str] | None:
    if by is None:
        return None
    words = by if isinstance(by, Iterable) and not isinstance(by, str) else str(by).split(",")
    return [word for word in map(_word, words) if word]


def _word(word: object) -> str:
    return str(word).strip().encode(errors="replace").decode()


def _ranks(ranks: Ranks) -> list[int] | None:
    if ranks is None:
        return None
    listed = list(ranks) if isinstance(ranks, Iterable) else [ranks]
    for rank in listed:
        if not isinstance(rank, Integral) or not 0 <= rank < 2**31:
            raise _native.Error(f"there is no rank {rank!r}; ranks are whole numbers from 0")
    return listed


def _steps(steps: Steps) -> tuple[int, int] | None:
    if steps is None:
        return None
    first, end = parse_steps(steps)
    return first, _LAST_STEP if end is None else end
