"""A recorded job: its tables, and the analyses of it."""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterable, Mapping
from numbers import Integral, Real
from typing import TYPE_CHECKING

from marey import _native
from marey._analysis import exporting as _exporting
from marey._analysis import importing as _importing
from marey._analysis import ray_engine as _ray
from marey._analysis import report as _report
from marey._analysis.importing import Sources
from marey._analysis.results import Analysis, CriticalPath, Hang, Stragglers, Summary, WhatIf
from marey._common import files as _files
from marey._record.settings import parse_steps

if TYPE_CHECKING:
    import pyarrow

Ranks = int | Iterable[int] | None
Keys = str | Iterable[str] | None
Steps = str | range | tuple[int, int] | None

_LAST_STEP = 2**63 - 1
_LARGEST_FACTOR = 1e6
_REMOVABLE = "data_loading", "gc", "synchronisation", "recompilation", "compilation", "checkpoint", "evaluation"


def open(folder: Sources, *, attempt: int | None = None, engine: str | None = None) -> Trace:
    """Open the folder that `marey.record` wrote, or another profiler's file, folder, pattern or list of those.

    Of several attempts it takes the latest with a finished step, or the one asked for. Other profilers' files are
    imported into a temporary folder; `Trace.save` keeps the result.

    With an `engine` of `"ray"` or `"ray:HOST:PORT"`, files are imported and ranks reduced as tasks on a Ray cluster.
    """
    if attempt is not None and not 0 <= attempt < 2**31:
        raise _native.Error(f"there is no attempt {attempt}; attempts count from 0")
    runner = _ray.engine_named(engine)
    stored = _importing.Stored.of(folder, runner)
    return Trace(_native.Trace(stored.folder, attempt, runner), stored, attempt)


class Trace:
    """One attempt of a recorded job. Rows are read when they are asked for.

    Each analysis takes `ranks`, a rank or several, and `steps`, a range or a string such as `"10:20"`.
    """

    def __init__(self, opened: _native.Trace, stored: _importing.Stored, attempt: int | None) -> None:
        self._opened, self._stored, self._attempt = opened, stored, attempt

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write the trace, with all its attempts, to a folder that is new or empty."""
        _importing.import_into(self._stored.folder, folder, engine=None)

    def export(
        self,
        path: str | os.PathLike[str],
        *,
        table: str | None = None,
        as_recorded: bool = False,
        ranks: Ranks = None,
        steps: Steps = None,
    ) -> None:
        """Write one file for other tools. Its ending chooses the format.

        `.pftrace` is the whole job for Perfetto, on aligned clocks and with the critical path unless `as_recorded`.
        `.json` is Chrome's format, which `marey.open` reads back. A further `.gz` compresses either. `.parquet` is one
        `table` of results: `"collectives"` or `"critical-path"`.
        """
        for line in self._export(path, table, as_recorded, ranks, steps)[1]:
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
        return CriticalPath(self._opened.critical_path(_ranks(ranks), _steps(steps)))

    def stragglers(self, *, ranks: Ranks = None, steps: Steps = None) -> Stragglers:
        """Whether some ranks hold the others up, why, and what fixing them would gain."""
        return Stragglers(*self._opened.stragglers(_ranks(ranks), _steps(steps)))

    def what_if(
        self,
        *,
        fix_rank: Ranks = None,
        scale: Mapping[str, float] | None = None,
        remove: Keys = None,
        transfer_speed: float | None = None,
        ranks: Ranks = None,
        steps: Steps = None,
    ) -> WhatIf:
        """The step time after some changes, all made together.

        `fix_rank` removes the faults of one rank or several. `scale` multiplies the durations of the kernels,
        collectives, operators, modules and annotations that fit each pattern, with all that runs inside them, as in
        `{"*gemm*": 0.5}`. `remove` names any of `data_loading`, `gc`, `synchronisation`, `recompilation`,
        `compilation`, `checkpoint` and `evaluation`. With a `transfer_speed` of 2, transfers take half as long.
        """
        if scale is not None and not isinstance(scale, Mapping):
            raise _native.Error(f"scale is {scale!r}; give factors by pattern, such as {{'*gemm*': 0.5}}")
        scales = [(_word(name), _factor(f"the factor for {name}", factor, 0)) for name, factor in (scale or {}).items()]
        removed = [word.replace("-", "_").replace("ization", "isation") for word in _keys(remove) or []]
        if unknown := [word for word in removed if word not in _REMOVABLE]:
            raise _native.Error(f"{unknown[0]!r} cannot be removed; choose from {', '.join(_REMOVABLE)}")
        speed = None if transfer_speed is None else _factor("the transfer speed", transfer_speed, 1 / _LARGEST_FACTOR)
        changes = _ranks(fix_rank) or [], scales, [word in removed for word in _REMOVABLE], speed
        return WhatIf(*self._opened.what_if(_ranks(ranks), _steps(steps), changes))

    def hang(self) -> Hang:
        """Whether the job hung, and the ranks at the root of the waiting.

        It reads the folder as it is now, and takes the latest attempt that went badly unless `open` was given one.
        """
        return Hang(*_native.hang(self._stored.folder, self._attempt))

    def report(
        self, path: str | os.PathLike[str] | None = None, *, ranks: Ranks = None, steps: Steps = None
    ) -> _report.Report:
        """One page with the verdict, the Marey graph and the execution flow, written to `path` if that is given."""
        file = None if path is None else _report.check_name(path, self._inputs())
        report = _report.Report(*_native.report(self._opened, _ranks(ranks), _steps(steps)), self._inputs())
        if file is not None:
            report.save(file)
        return report

    def _inputs(self) -> _files.Inputs:
        return _files.Inputs(self._stored.sources, _native.source_names(self._opened))

    def _export(
        self, path: str | os.PathLike[str], table: str | None, as_recorded: bool, ranks: Ranks, steps: Steps
    ) -> tuple[list[int], list[str]]:
        file = _exporting.check(path, table, self._inputs())
        return _exporting.export(self._opened, file, table, bool(as_recorded), _ranks(ranks), _steps(steps))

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


def _factor(name: str, factor: object, least: float) -> float:
    if not isinstance(factor, Real) or not least <= float(factor) <= _LARGEST_FACTOR:
        raise _native.Error(f"{name} is {factor!r}; it must be a number from {least:g} to {_LARGEST_FACTOR:,.0f}")
    return float(factor)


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
