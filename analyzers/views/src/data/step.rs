//! One step, as the Marey graph shows it.
//!
//! Each *row* is a rank, or several that are folded together. A *band* is one operation on all ranks, and has a *cell*
//! in each row that ran it.

use std::collections::BTreeSet;

use marey_graph::TimeKind;
use serde::Serialize;

use super::flow::{Lane, Leaf};
use super::units::{BandIndex, CellIndex, RowIndex, TextIndex, Ticks};

/// Times are in ticks since the step began, unless their name ends in `_ns`.
#[derive(Serialize)]
#[cfg_attr(test, derive(ts_rs::TS))]
pub(crate) struct Step<'a> {
    pub step: i64,
    pub steady: bool,
    pub has_operators: bool,
    pub duration_ns: i64,
    pub tick_ns: i64,
    /// A rank that is ahead begins before the step does, so this may be negative.
    pub start: Ticks,
    pub end: Ticks,
    /// Each name once.
    pub texts: Vec<String>,
    pub bands: Vec<Band>,
    /// From the top.
    pub rows: Vec<Row<'a>>,
    pub messages: BTreeSet<Message>,
    pub path: Path,
    /// One for each of the first findings.
    pub ghosts: Vec<Ghost>,
    pub flow: Vec<Lane>,
    /// The operations of the flow.
    pub leaves: Vec<Leaf>,
    /// For each card of the overview, what the step has of its subject.
    pub evidence: Vec<Option<Highlight>>,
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
    pub gaps: Vec<Gap>,
    /// These two are the longest of the host's calls, each after its caller.
    pub python: Vec<StackBar>,
    pub spans: Vec<StackBar>,
    /// Some calls were too short for those.
    pub lacks_calls: bool,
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
    /// For how long a matched collective was pending: from its start until its last member arrived.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pending: Option<Ticks>,
    /// For how long it held the rank up meanwhile. A row's waits add up to its `wait_ns`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub wait: Option<Ticks>,
    /// How long after the cell's start that wait began, unless it began at once.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub wait_offset: Option<Ticks>,
    /// The rank that came last to a matched collective.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub last: Option<i32>,
    /// Set if that rank was late mostly for having waited itself, to the rank with which that began.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub origin: Option<i32>,
    /// The ranks of a folded row waited for different ranks, and those two are of the longest wait.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub has_other_origins: bool,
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
    pub start: Ticks,
    pub length: Ticks,
}

/// A call of the host's: its depth, its name, its start and its length.
#[derive(Serialize)]
#[cfg_attr(test, derive(ts_rs::TS))]
pub(crate) struct StackBar(pub usize, pub TextIndex, pub Ticks, pub Ticks);

/// The start and the length of a time in which a GPU runs nothing of this step, and the reason.
#[derive(Serialize)]
#[cfg_attr(test, derive(ts_rs::TS))]
pub(crate) struct Gap(pub Ticks, pub Ticks, pub GapCause);

#[derive(Clone, Copy, PartialEq, Serialize)]
#[cfg_attr(test, derive(ts_rs::TS))]
#[serde(rename_all = "snake_case")]
pub(crate) enum GapCause {
    /// The next work had not been launched.
    Host,
    /// It had been launched, and still did not begin.
    Queued,
    /// The GPU is busy with the step before or after.
    OtherStep,
    Unknown,
}

/// Parts of a step that are picked out together.
#[derive(Default, Serialize)]
#[cfg_attr(test, derive(ts_rs::TS))]
pub(crate) struct Highlight {
    /// What they are, such as `data loading`.
    pub words: String,
    /// The rest holds only in these rows.
    pub rows: Vec<RowIndex>,
    pub bands: BTreeSet<BandIndex>,
    #[cfg_attr(test, ts(type = "Array<string>"))]
    pub host_kinds: Vec<TimeKind>,
    /// The names of calls of the host's.
    pub frames: BTreeSet<TextIndex>,
    /// The gaps in which a GPU waits for its host.
    pub has_idle_gaps: bool,
    /// How many more telling subjects the step has nothing of.
    #[serde(skip)]
    pub choice: usize,
    /// Their time in the row that has most.
    #[serde(skip)]
    pub time: Ticks,
}

impl Highlight {
    pub(crate) fn named(words: &str) -> Self {
        Self { words: words.to_owned(), ..Self::default() }
    }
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
    /// The part of its `host` time in which the host was asleep.
    pub asleep_ns: i64,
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
