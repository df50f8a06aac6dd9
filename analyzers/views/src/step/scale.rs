//! Turns a step's times into ticks, and its names into indices.

use std::borrow::Cow;
use std::ops::Range;

use marey_format::internal::Nanos;
use marey_graph::{JobTime, TiVec, length};
use rustc_hash::FxHashMap;

use crate::data::{TextIndex, Ticks, shortened};

/// A step has at least this many ticks, unless it has fewer nanoseconds.
const FEWEST_TICKS: i64 = 500_000;

#[derive(Clone, Copy)]
pub(super) struct Ruler {
    start: JobTime,
    step: Nanos,
    /// A power of ten.
    pub tick: Nanos,
}

impl Ruler {
    pub(super) fn new(step_time: &Range<JobTime>) -> Self {
        let step = length(step_time);
        let tick = Nanos(10_i64.pow((step.0 / FEWEST_TICKS).max(1).ilog10()));
        Self { start: step_time.start, step, tick }
    }

    pub(super) fn ticks(self, length: Nanos) -> Ticks {
        length.0.div_euclid(self.tick.0)
    }

    pub(super) fn at(self, moment: JobTime) -> Ticks {
        self.ticks(moment - self.start)
    }

    pub(super) fn moment(self, ticks: Ticks) -> JobTime {
        self.start + Nanos(ticks * self.tick.0)
    }

    /// The step's length, divided by `parts`.
    pub(super) fn step_over(self, parts: i64) -> Ticks {
        self.ticks(Nanos(self.step.0 / parts))
    }

    /// Pieces of a host's work are joined up to this length, and so are readings of memory.
    pub(super) fn finest(self) -> Ticks {
        self.step_over(2000)
    }
}

#[derive(Default)]
pub(super) struct Texts<'a> {
    pub list: TiVec<TextIndex, String>,
    indices: FxHashMap<Cow<'a, str>, TextIndex>,
}

impl<'a> Texts<'a> {
    pub(super) fn index(&mut self, text: impl Into<Cow<'a, str>>) -> TextIndex {
        let text = text.into();
        self.find(&text).unwrap_or_else(|| {
            let index = self.list.push_and_get_key(shortened(&text).to_owned());
            self.indices.insert(text, index);
            index
        })
    }

    pub(super) fn find(&self, text: &str) -> Option<TextIndex> {
        self.indices.get(text).copied()
    }
}
