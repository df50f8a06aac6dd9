//! One step, as the Marey graph shows it.
//!
//! Each *row* is a rank, or several that are folded together. A *band* is one operation on all ranks, and has a *cell*
//! in each row that ran it.

use std::collections::BTreeSet;

use marey_graph::TimeKind;
use serde::Serialize;

use super::flow::Lane;
use super::units::{BandIndex, CellIndex, LeafIndex, RowIndex, TextIndex, Ticks};

/// Times are in ticks since the step began, unless their name ends in `_ns`.
#[derive(Serialize)]
#[cfg_attr(test, derive(ts_rs::TS))]
pub(crate) struct Step<'a> {
    pub step: i64,
    pub steady: bool,
    pub has_operators: bool,
    pub tick_ns: i64,
    /// A rank that is ahead begins before the step does, so this may be negative.
    pub start: Ticks,
    pub end: Ticks,
    /// Each name once.
    pub texts: Vec<&'a str>,
    pub bands: Vec<Band>,
    /// From the top.
    pub rows: Vec<Row<'a>>,
    pub messages: BTreeSet<Message>,
    pub path: Path,
    /// One for each of the first findings.
    pub ghosts: Vec<Ghost>,
    pub flow: Vec<Lane>,
}

#[derive(Serialize)]
#[cfg_attr(test, derive(ts_rs::TS), ts(optional_fields))]
pub(crate) struct Band {
    #[cfg_attr(test, ts(type = "string"))]
    pub kind: TimeKind,
    pub label: TextIndex,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub module: Option<TextIndex>,
    /// The band's length in the median row. That is zero for a pause that most rows lack.
    pub usual: Ticks,
    /// If the band may merge with the one before it, the widest gap between them.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub gap: Option<Ticks>,
    /// The band's place in the execution flow.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub leaf: Option<LeafIndex>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub bytes: Option<i64>,
}

#[derive(Serialize)]
#[cfg_attr(test, derive(ts_rs::TS))]
pub(crate) struct Row<'a> {
    pub label: String,
    pub ranks: Vec<i32>,
    pub stage: Option<usize>,
    pub host: Option<&'a str>,
    /// Most of the ranks are in a finding or, where there is none, began much of this step's waiting.
    pub late: bool,
    /// The longest wait among the ranks.
    pub wait_ns: i64,
    /// The row's work and then its collectives, each in the order of their starts.
    pub cells: Vec<Cell>,
    /// This and the rest are empty in a row of several ranks.
    pub host_bars: Vec<HostBar>,
    pub memory: Vec<MemoryLevel>,
    pub flops: Vec<FlopRate>,
}

/// In a row of several ranks, the times are medians.
#[derive(Serialize)]
#[cfg_attr(test, derive(ts_rs::TS), ts(optional_fields))]
pub(crate) struct Cell {
    pub band: BandIndex,
    pub name: TextIndex,
    pub start: Ticks,
    pub length: Ticks,
    /// How much of a matched collective was waiting.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub wait: Option<Ticks>,
    /// The rank that came last to a matched collective.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub last: Option<i32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub envelope: Option<Envelope>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub outlier: bool,
}

/// How the ranks of a folded row spread around its cell.
#[derive(Serialize)]
#[cfg_attr(test, derive(ts_rs::TS))]
pub(crate) struct Envelope {
    /// How far the earliest start lies before the cell.
    pub before: Ticks,
    /// How far the latest end lies after the cell.
    pub after: Ticks,
    pub longest: Ticks,
    pub longest_rank: i32,
}

/// A send, and then its receive.
#[derive(PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[cfg_attr(test, derive(ts_rs::TS))]
pub(crate) struct Message(pub CellPlace, pub CellPlace);

#[derive(PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[cfg_attr(test, derive(ts_rs::TS))]
pub(crate) struct CellPlace(pub RowIndex, pub CellIndex);

/// What the host of a device did for a while.
#[derive(Serialize)]
#[cfg_attr(test, derive(ts_rs::TS))]
pub(crate) struct HostBar {
    #[cfg_attr(test, ts(type = "string"))]
    pub kind: TimeKind,
    pub name: TextIndex,
    pub start: Ticks,
    pub length: Ticks,
}

/// A time, and the most bytes in tensors from then until the next level.
#[derive(Serialize)]
#[cfg_attr(test, derive(ts_rs::TS))]
pub(crate) struct MemoryLevel(pub Ticks, pub i64);

/// An operator's start, its end and its FLOP/s.
#[derive(Serialize)]
#[cfg_attr(test, derive(ts_rs::TS))]
pub(crate) struct FlopRate(pub Ticks, pub Ticks, pub f32);

/// The critical path.
#[derive(Serialize)]
#[cfg_attr(test, derive(ts_rs::TS))]
pub(crate) struct Path {
    pub legs: Vec<Leg>,
    /// The path's nanoseconds of each kind, largest first.
    #[cfg_attr(test, ts(type = "Array<[string, number]>"))]
    pub kinds: Vec<(TimeKind, i64)>,
    /// The path's nanoseconds on each rank, largest first.
    pub ranks: Vec<(i32, i64)>,
}

/// A piece of the path, which starts where the one before ends.
#[derive(Serialize)]
#[cfg_attr(test, derive(ts_rs::TS))]
pub(crate) struct Leg {
    pub row: RowIndex,
    pub lane: LaneName,
    pub end: Ticks,
}

/// The lanes within a row.
#[derive(Clone, Copy, PartialEq, Serialize)]
#[cfg_attr(test, derive(ts_rs::TS))]
#[serde(rename_all = "snake_case")]
pub(crate) enum LaneName {
    Host,
    Work,
    Calls,
}

/// The step as it would be without one finding, moved so that it starts where the recorded step does.
#[derive(Serialize)]
#[cfg_attr(test, derive(ts_rs::TS))]
pub(crate) struct Ghost {
    pub end: Ticks,
    /// By row, the start and the end of each collective of its first rank.
    pub calls: Vec<Vec<[Ticks; 2]>>,
}
