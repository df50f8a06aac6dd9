//! What the page shows of the run as a whole.

use std::collections::BTreeMap;

use marey_diagnose::{Analysis, Card, Memory, Value};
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
    /// For each card, the step that shows it best.
    pub card_steps: Vec<Option<i64>>,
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
    pub average_steps: Vec<Vec<AverageStep>>,
    pub flames: Vec<Flame>,
    /// The JSON of `marey memory`, if the trace has any.
    #[cfg_attr(test, ts(type = "import(\"marey/analysis.js\").Memory | null"))]
    pub memory: Option<Memory>,
    pub strategies: Vec<Strategy>,
    pub tables: Vec<Table>,
    pub inner_operators: Vec<InnerOperator>,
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
    /// The waiting that began with a rank, summed over the other ranks.
    pub blame: Grid,
    pub waiting: Grid,
    /// The time of a rank's kernels and copies or, with no GPU, of its CPU.
    pub work: Grid,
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

/// One rank's average step.
#[derive(Clone, Default, Serialize)]
#[cfg_attr(test, derive(ts_rs::TS))]
pub(crate) struct AverageStep {
    pub rank: i32,
    /// In nanoseconds. They add up to the step.
    #[cfg_attr(test, ts(type = "Record<string, number>"))]
    pub kinds: BTreeMap<TimeKind, Nanos>,
    /// The part of its waiting in which its GPU computed or copied on another stream.
    #[cfg_attr(test, ts(type = "number"))]
    pub work_while_waiting_ns: Nanos,
}

/// The stacks of one rank's host, in the average of some steady steps.
#[derive(Serialize)]
#[cfg_attr(test, derive(ts_rs::TS))]
pub(crate) struct Flame {
    pub rank: i32,
    pub source: StackSource,
    pub step_count: i64,
    /// From one of the rank's own marks to the next.
    pub step_ns: i64,
    pub nodes: Vec<FlameNode>,
}

#[derive(Serialize)]
#[cfg_attr(test, derive(ts_rs::TS))]
#[serde(rename_all = "snake_case")]
pub(crate) enum StackSource {
    Python,
    /// Python's stacks, seen only now and then.
    Samples,
    /// Annotations, modules, operators and calls into CUDA or HIP.
    Spans,
}

#[derive(Serialize)]
#[cfg_attr(test, derive(ts_rs::TS))]
pub(crate) struct FlameNode {
    pub name: String,
    pub time_ns: i64,
    /// The longest first.
    pub children: Vec<FlameNode>,
}

/// An operator that another calls.
#[derive(PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[cfg_attr(test, derive(ts_rs::TS))]
pub(crate) struct InnerOperator {
    pub inner: String,
    pub outer: String,
    /// The kernel that it launches there or, in a job with no GPU, the outer operator again.
    pub work: String,
}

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
    pub note: String,
    pub columns: Vec<TableColumn>,
    #[cfg_attr(test, ts(type = "Array<Array<string | number | null>>"))]
    pub rows: Vec<Vec<Value>>,
}

#[derive(Serialize)]
#[cfg_attr(test, derive(ts_rs::TS))]
pub(crate) struct TableColumn {
    /// As in the JSON of `marey summary`.
    pub key: &'static str,
    pub title: String,
    /// One that the page can write: `text`, `count`, `time`, `share`, `bytes`, `rate` or `flop_rate`.
    pub unit: &'static str,
    /// Its rows add up to a total.
    pub is_summed: bool,
}
