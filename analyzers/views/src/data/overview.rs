//! What the page shows of the run as a whole.

use std::collections::BTreeMap;

use marey_diagnose::{Analysis, Card, Value};
use marey_format::internal::Nanos;
use marey_graph::TimeKind;
use serde::Serialize;

#[derive(Serialize)]
#[cfg_attr(test, derive(ts_rs::TS))]
pub(crate) struct Overview<'a> {
    /// The JSON of `marey analyze`.
    #[cfg_attr(test, ts(type = "import(\"marey/analysis.js\").Analysis"))]
    pub analysis: &'a Analysis,
    /// The words at the top of the page.
    #[cfg_attr(test, ts(type = "import(\"marey/analysis.js\").Card[]"))]
    pub cards: Vec<Card>,
    /// Such as `8 ranks on 2 hosts, 30 steps`.
    pub size: String,
    /// For each finding, the step that shows it best.
    pub finding_steps: Vec<Option<i64>>,
    /// The first steps of the lasting changes that lie in this attempt.
    pub change_steps: Vec<i64>,
    /// The step on which the page opens.
    pub first_step: i64,
    /// The steps that can be opened, in order.
    pub drawn_steps: Vec<i64>,
    pub steps: Vec<StepPoint>,
    /// The page opens on the first.
    pub heat_maps: Vec<Heat>,
    /// For each heat map and each of its rows, the row's most blamed rank.
    pub time_by_kind: Vec<Vec<RankTimeByKind>>,
    pub strategies: Vec<Strategy>,
    pub tables: Vec<Table>,
    /// Sentences on what the report had no room for.
    pub left_out: Vec<String>,
}

/// A point on the line of step times.
#[derive(Serialize)]
#[cfg_attr(test, derive(ts_rs::TS))]
pub(crate) struct StepPoint {
    pub step: i64,
    pub duration_ns: i64,
    pub steady: bool,
}

/// A heat map of ranks by steps. A cell that stands for several keeps the largest, so that no outlier is averaged away.
#[derive(Serialize)]
#[cfg_attr(test, derive(ts_rs::TS))]
pub(crate) struct Heat {
    /// What the rows are ordered by: `host` or `stage`.
    pub grouping: &'static str,
    pub rows: Vec<HeatRow>,
    /// The first and the last step of each column.
    pub columns: Vec<[i64; 2]>,
    /// The waiting that began with a rank, over the number of other ranks, so that it compares with a step.
    pub blame: Grid,
    pub waiting: Grid,
    pub compute: Grid,
}

#[derive(Serialize)]
#[cfg_attr(test, derive(ts_rs::TS))]
pub(crate) struct HeatRow {
    pub label: String,
    /// The host or the stage, if the ranks share one.
    pub group: Option<String>,
    pub ranks: Vec<i32>,
}

/// By row and column.
pub(crate) type Grid = Vec<Vec<Option<HeatCell>>>;

/// The largest value in nanoseconds, then the rank and the step that have it.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[cfg_attr(test, derive(ts_rs::TS))]
pub(crate) struct HeatCell(pub i64, pub i32, pub i64);

/// A rank, and the nanoseconds of each kind in its mean step.
#[derive(Serialize)]
#[cfg_attr(test, derive(ts_rs::TS))]
pub(crate) struct RankTimeByKind(pub i32, #[cfg_attr(test, ts(type = "Record<string, number>"))] pub TimeByKind);

pub(crate) type TimeByKind = BTreeMap<TimeKind, Nanos>;

/// One way in which the job is split over its ranks.
#[derive(Serialize)]
#[cfg_attr(test, derive(ts_rs::TS))]
pub(crate) struct Strategy {
    pub name: &'static str,
    pub reason: &'static str,
    pub group_count: usize,
    /// The first few groups, in words.
    pub groups: Vec<String>,
}

#[derive(Serialize)]
#[cfg_attr(test, derive(ts_rs::TS))]
pub(crate) struct Table {
    pub name: &'static str,
    pub note: &'static str,
    pub columns: Vec<TableColumn>,
    #[cfg_attr(test, ts(type = "Array<Array<string | number | null>>"))]
    pub rows: Vec<Vec<Value>>,
}

/// A title, and one of the units that the page can write: `text`, `count`, `time`, `share`, `bytes` or `rate`.
#[derive(Serialize)]
#[cfg_attr(test, derive(ts_rs::TS))]
pub(crate) struct TableColumn(pub String, pub &'static str);
