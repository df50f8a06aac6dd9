//! Why a job's steps are slow: functions from a trace to a result that serialises as JSON and displays as text.
//!
//! Each module imports only from those above it:
//!
//! | Module | Holds |
//! |---|---|
//! | `model` | Findings, bottlenecks and the verdict, as plain data |
//! | `compare` | The comparisons between ranks, and the edits, that several rules share |
//! | `look` | How a rule looks at single operators, kernels and calls, and names places in the code |
//! | `rules` | One file for each cause of a straggler and each kind of bottleneck |
//! | `verdict` | Prices what the rules propose, judges the job, and lays the verdict out |
//! | `history` | A whole run from its `steps` table: wall time, restarts and lasting changes |
//! | `tables`, `summary` | Totals straight from each rank's rows |
//! | `memory` | The peak of memory, leaks, and why memory ran out |
//! | `diff`, `hang` | The comparison of two runs, and the cause of a hang |
//! | `commands` | `analyze`, `stragglers`, `what-if`, `critical-path`, `diff` and `watch` |
//!
//! This crate serves marey's command line and Python API, and changes without notice.
#![forbid(unsafe_code)]

mod commands;
mod compare;
mod diff;
mod hang;
mod history;
mod look;
mod memory;
mod model;
mod rules;
mod summary;
mod tables;
#[cfg(test)]
mod testing;
mod verdict;

pub use commands::{
    Analysis, AnalyzeOptions, Changes, CollectiveResult, CriticalPath, Event, Look, Results, Segment, StepPath,
    Watcher, WhatIf, analyze, analyze_for_drawing, analyze_with, critical_path, diff, results, stragglers,
    stragglers_so_far, what_if,
};
pub use diff::{Change, Diff, DiffError, Difference, Gate, Side, Trend, Turn, TurnedCause};
pub use hang::{Hang, hang, hang_in};
pub use history::{Onset, OnsetCause, Restart, StepTime, WallTime};
pub use marey_graph::{Break, Selection};
pub use memory::{Alarms, Memory, memory};
pub use model::{
    Bottleneck, Card, CollectiveKind, Efficiency, Error, Evidence, Finding, Gpu, Persistence, Place, RankWaiting,
    Stragglers, Together, Topic, Verdict,
};
pub use rules::{BOTTLENECK_ENTRIES, STRAGGLER_ENTRIES};
pub use summary::{Summary, summary};
pub use tables::{
    Column, FlopRate, MemoryLevel, Series, SummaryTable, TableError, TimeSplit, Unit, Value, series, summary_table,
    table_names,
};
pub use verdict::{Bandwidth, late_ranks};
