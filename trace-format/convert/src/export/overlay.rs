//! What an analysis adds to an export, as plain data. A process is an index into `Trace::processes`.

use std::collections::BTreeMap;

use marey_format::internal::{Nanos, RankTime};

/// Whatever names a rank, a step or a collective that is not exported is left out.
#[derive(Clone, Debug, Default)]
pub struct Overlay {
    /// By process. One that has none keeps its times.
    pub clocks: BTreeMap<usize, ClockMap>,
    pub tracks: Vec<ExtraTrack>,
    pub flows: Vec<ExtraFlow>,
}

/// From a process's clock to the file's: `anchor + offset + (time - anchor) * rate`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct ClockMap {
    /// The moment at which the offset is exact.
    pub anchor: RankTime,
    pub offset: Nanos,
    pub rate: f64,
}

#[derive(Clone, Debug)]
pub struct ExtraTrack {
    pub rank: i32,
    pub name: String,
    pub slices: Vec<ExtraSlice>,
}

/// Its times are on the file's clock.
#[derive(Clone, Debug)]
pub struct ExtraSlice {
    pub name: String,
    pub category: String,
    pub step: Option<i64>,
    pub start_ns: i64,
    pub end_ns: i64,
}

#[derive(Clone, Copy, Debug)]
pub struct ExtraFlow {
    pub from: CollectiveId,
    pub to: CollectiveId,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct CollectiveId {
    pub process: usize,
    pub launch_id: i64,
}

impl Overlay {
    pub(super) fn check(&self) -> Result<(), String> {
        match self.clocks.iter().find(|(_, clock)| !(clock.rate.is_finite() && clock.rate > 0.0)) {
            Some((process, clock)) => Err(format!("the clock of process {process} has the rate {}", clock.rate)),
            None => Ok(()),
        }
    }
}

impl Default for ClockMap {
    fn default() -> Self {
        Self { anchor: RankTime(0), offset: Nanos(0), rate: 1.0 }
    }
}

impl ClockMap {
    /// It never changes the order of two times, so slices that nested still do.
    pub(super) fn apply(&self, time: RankTime) -> i64 {
        // A float would round an epoch time.
        let drifted = match self.rate == 1.0 {
            true => time,
            false => self.anchor + Nanos(((time - self.anchor).0 as f64 * self.rate).round() as i64),
        };
        (drifted + self.offset).0
    }
}
