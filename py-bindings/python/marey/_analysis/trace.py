"""A recorded job: its tables, and the analyses of it."""

from __future__ import annotations

import os
import warnings
from collections.abc import Mapping
from numbers import Integral
from typing import TYPE_CHECKING

from marey import _native
from marey._analysis import changes, exporting, importing, table_plots
from marey._analysis.engine import engine_named
from marey._analysis.importing import Sources
from marey._analysis.memory import Memory
from marey._analysis.results import Analysis, CriticalPath, Hang, Stragglers, Summary, WhatIf
from marey._analysis.sql import run_query
from marey._common import outputs
from marey._common.selection import Ranks, Steps, check_attempt, select
from marey._common.words import Words, clean_word, split_words

if TYPE_CHECKING:
    import pyarrow
    from plotly.graph_objects import Figure

    from marey._analysis.report import Report


def open(folder: Sources, *, attempt: int | None = None, engine: str | None = None) -> Trace:
    """Open the folder that `marey.record` wrote, or another profiler's file, folder, pattern or list of those.

    Of several attempts it takes the latest with a finished step, or the one asked for. Other profilers' files are
    imported into memory, or into a temporary folder if they are large; `Trace.save` keeps the result.

    With an `engine` of `"ray"` or `"ray:HOST:PORT"`, files are imported and ranks reduced as tasks on a Ray cluster.
    """
    check_attempt(attempt)
    runner = engine_named(engine)
    found = importing.find_or_import(folder, runner)
    return Trace(_native.Trace(found.path, attempt, runner, found.held), found, attempt)


class Trace:
    """One attempt of a recorded job. Rows are read when they are asked for.

    Each analysis takes `ranks`, a rank or several, and `steps`, a range or a string such as `"10:20"`.
    """

    def __init__(self, opened: _native.Trace, folder: importing.TraceFolder, attempt: int | None) -> None:
        self._opened = opened
        self._folder = folder
        self._attempt = attempt

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write the trace, with all its attempts, to a folder that is new or empty."""
        self._folder.complete()
        importing.import_into(self._folder.path, folder, engine=None)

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
        for line in self._export(path, table, as_recorded, ranks, steps).warnings:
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
        """A row for each kernel, copy or memset on a device."""
        return self._table("kernels")

    @property
    def collectives(self) -> pyarrow.Table:
        """A row for each rank's part in each collective."""
        return self._table("collectives")

    @property
    def allocations(self) -> pyarrow.Table:
        """A row for each block of memory that was given out or taken back, in the steps that track them."""
        return self._table("allocations")

    @property
    def stack_samples(self) -> pyarrow.Table:
        """A row for each sample of Python's stack."""
        return self._table("stack_samples")

    def analyze(
        self, *, all: bool = False, tokens: int | None = None, ranks: Ranks = None, steps: Steps = None
    ) -> Analysis:
        """What to change first, where, and for what gain; then the verdict on stragglers, and where the time goes.

        With `all`, its text shows every bottleneck. `tokens` is how many one rank trains on in a step.
        """
        if tokens is not None and (not isinstance(tokens, Integral) or not 0 < tokens < 2**63):
            raise _native.Error(f"tokens is {tokens!r}; it must be a whole number, at least 1")
        return Analysis(*_native.analyze(self._opened, *select(ranks, steps), bool(all), tokens))

    def summary(self, *, ranks: Ranks = None, steps: Steps = None) -> Summary:
        """Each rank's steps and device totals."""
        return Summary(*_native.summary(self._opened, *select(ranks, steps)))

    def memory(self, *, ranks: Ranks = None, steps: Steps = None) -> Memory:
        """What fills each rank's memory at its peak, what grows, why it ran out, and what would save some."""
        return Memory(*_native.memory(self._opened, *select(ranks, steps)))

    def summary_table(
        self,
        name: str,
        *,
        by: Words = None,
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

    def sql(self, query: str) -> pyarrow.Table:
        """Run a query with DuckDB, over the stored tables, `aligned_collectives`, `critical_path` and `findings`."""
        answer = run_query(self._opened, query)
        for line in answer.warnings:
            warnings.warn(line, stacklevel=2)
        return answer.rows

    def summary_plot(self, name: str, *, ranks: Ranks = None, steps: Steps = None) -> Figure:
        """The table `"flops"` as a roofline, or `"functions"` as a flame graph."""
        figure, lines = table_plots.draw(self._opened, select(ranks, steps), clean_word(name))
        for line in lines:
            warnings.warn(line, stacklevel=2)
        return figure

    def critical_path(self, *, step: int | None = None, ranks: Ranks = None, steps: Steps = None) -> CriticalPath:
        """The chain of work, across ranks, that decided when each step ended."""
        if step is not None:
            if steps is not None:
                raise _native.Error("give one step or a range of steps, not both")
            if step < 0:
                raise _native.Error(f"there is no step {step}; steps count from 0")
            steps = range(step, step + 1)
        return CriticalPath(_native.CriticalPath(self._opened, *select(ranks, steps)))

    def stragglers(self, *, ranks: Ranks = None, steps: Steps = None) -> Stragglers:
        """Whether some ranks hold the others up, why, and what fixing them would gain."""
        return Stragglers(*_native.stragglers(self._opened, *select(ranks, steps)))

    def what_if(
        self,
        *,
        fix_rank: Ranks = None,
        fix: Words = None,
        scale: Mapping[str, float] | None = None,
        remove: Words = None,
        transfer_speed: float | None = None,
        ranks: Ranks = None,
        steps: Steps = None,
    ) -> WhatIf:
        """The step time after some changes, all made together.

        `fix_rank` removes the faults of one rank or several, and `fix` the bottlenecks of these kinds.
        `scale` multiplies the durations of the kernels, collectives, operators, modules and annotations that fit each
        pattern, with all that runs inside them, as in `{"*gemm*": 0.5}`. `remove` names any of `data_loading`, `gc`,
        `synchronisation`, `recompilation`, `compilation`, `checkpoint` and `evaluation`.
        With a `transfer_speed` of 2, transfers take half as long.
        """
        asked = changes.checked(fix_rank, fix, scale, remove, transfer_speed)
        return WhatIf(*_native.what_if(self._opened, *select(ranks, steps), asked))

    def hang(self) -> Hang:
        """Whether the job hung, and the ranks at the root of the waiting.

        It reads the folder as it is now, and takes the latest attempt that went badly unless `open` was given one.
        """
        self._folder.write_held_rows()
        return Hang(*_native.hang(self._folder.path, self._attempt))

    def report(self, path: str | os.PathLike[str] | None = None, *, ranks: Ranks = None, steps: Steps = None) -> Report:
        """One page with the verdict, the Marey graph and the execution flow, written to `path` if that is given."""
        from marey._analysis.report import Report

        file = None if path is None else outputs.checked_page_file(path, self._inputs())
        report = Report(*_native.report(self._opened, *select(ranks, steps)), self._inputs())
        if file is not None:
            report.save(file)
        return report

    def _inputs(self) -> outputs.Inputs:
        return outputs.Inputs(self._folder.sources, self._opened.source_names())

    def _export(
        self, path: str | os.PathLike[str], table: str | None, as_recorded: bool, ranks: Ranks, steps: Steps
    ) -> exporting.Exported:
        file = exporting.checked_export_file(path, table, self._inputs())
        return exporting.export(self._opened, file, table, bool(as_recorded), select(ranks, steps))

    def _summary_table(
        self, name: str, by: Words, sort: str | None, top: int | None, ranks: Ranks, steps: Steps
    ) -> _native.SummaryTable:
        if top is not None and (not isinstance(top, Integral) or not 0 < top < 2**63):
            raise _native.Error(f"top is {top!r}; it must be a whole number, at least 1")
        keys = None if by is None else split_words(by)
        column = None if sort is None else clean_word(sort)
        return _native.SummaryTable(self._opened, select(ranks, steps), clean_word(name), keys, column, top)

    def _table(self, name: str) -> pyarrow.Table:
        import pyarrow

        stream, damage = self._opened.table(name)
        for line in damage:
            warnings.warn(line, stacklevel=3)
        return pyarrow.table(stream)


def open_unless_open(source: Trace | Sources, attempt: int | None = None) -> Trace:
    return source if isinstance(source, Trace) else open(source, attempt=attempt)
