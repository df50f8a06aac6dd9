//! Why a job's steps are slow: functions from a trace to a result that serialises as JSON and displays as text.
//!
//! This crate serves marey's command line and Python API, and changes without notice.
#![forbid(unsafe_code)]

mod analyze;
mod critical_path;
mod diff;
mod findings;
mod hang;
mod peers;
mod stragglers;
mod summary;
mod suspects;
mod tables;
mod text;
mod what_if;
mod work;

use marey_format::internal::Nanos;

pub use analyze::{Analysis, analyze};
pub use critical_path::{CriticalPath, critical_path};
pub use diff::{Change, Diff, DiffError, Difference, Gate, Side, Trend, diff};
pub use findings::{Cause, Finding};
pub use hang::{Hang, hang, hang_in};
pub use marey_graph::Selection;
pub use stragglers::{Stragglers, Verdict, stragglers, stragglers_so_far};
pub use summary::{Summary, summary};
pub use tables::{Column, SummaryTable, TableError, TimeSplit, Unit, Value, summary_table, table_names};
pub use what_if::{WhatIf, what_if};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Graph(#[from] marey_graph::Error),
    #[error("rank {0} has no steady step to fix; `marey summary` lists the ranks and their steps")]
    NothingToFix(i32),
    #[error("this job ran on GPUs, and marey cannot yet replay device work; `marey summary` gives its totals")]
    DeviceWork,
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
