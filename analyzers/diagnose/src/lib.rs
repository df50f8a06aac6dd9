//! Why a job's steps are slow: functions from a trace to a result that serialises as JSON and displays as text.
//!
//! This crate serves marey's command line and Python API, and changes without notice.
#![forbid(unsafe_code)]

mod analyze;
mod bandwidth;
mod blocks;
mod bottlenecks;
mod critical_path;
mod devices;
mod diff;
mod evidence;
mod faults;
mod findings;
mod glance;
mod hang;
mod history;
mod imbalance;
mod lateness;
mod links;
mod machines;
mod onsets;
mod parallelism;
mod peers;
mod results;
mod sampling;
mod starvation;
mod stragglers;
mod summary;
mod suspects;
mod tables;
mod wall_time;
mod what_if;
mod work;

use marey_format::internal::Nanos;

pub use analyze::{Analysis, analyze};
pub use bandwidth::group_size;
pub use critical_path::{CriticalPath, Segment, StepPath, critical_path, kind_in_words};
pub use diff::{Change, Diff, DiffError, Difference, Gate, Side, Trend, diff};
pub use findings::{Cause, Finding, Persistence};
pub use glance::{Glance, glance};
pub use hang::{Hang, hang, hang_in};
pub use history::StepTime;
pub use lateness::late_ranks;
pub use marey_graph::{Break, Selection, guarded, run_task};
pub use onsets::{Onset, OnsetCause};
pub use parallelism::{Parallelism, Split, splits, stages};
pub use results::{CollectiveResult, Results, results};
pub use stragglers::{Stragglers, Verdict, stragglers, stragglers_so_far};
pub use summary::{Summary, summary};
pub use tables::{
    Arithmetic, Column, Series, SummaryTable, TableError, TimeSplit, Unit, Value, series, summary_table, table_names,
};
pub use wall_time::{Restart, WallTime};
pub use what_if::{Changes, WhatIf, what_if};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Graph(#[from] marey_graph::Error),
    #[error("rank {0} has no steady step to fix; `marey summary` lists the ranks and their steps")]
    NothingToFix(i32),
    #[error(
        "no kernel, collective, annotation, module or outermost operator is named like {0}; a pattern must fit the whole name, as *gemm* does"
    )]
    NothingToScale(String),
}

/// Zero if there are none.
fn mean(lengths: impl IntoIterator<Item = Nanos>) -> Nanos {
    let (total, count) =
        lengths.into_iter().fold((0, 0), |(total, count), length| (total + i128::from(length.0), count + 1));
    Nanos(total.checked_div(count).unwrap_or(0) as i64)
}

fn ratio(part: Nanos, whole: Nanos) -> f64 {
    part.0 as f64 / whole.0.max(1) as f64
}

fn share(whole: Nanos, fraction: f64) -> Nanos {
    Nanos((whole.0 as f64 * fraction) as i64)
}
