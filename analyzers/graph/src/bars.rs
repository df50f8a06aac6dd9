//! What each rank did when, on the aligned clock, for those who draw it.

use std::ops::Range;

use marey_format::internal::{Nanos, RankTime};
use serde::Serialize;

use crate::clocks::JobTime;
use crate::device::WorkKind;
use crate::job::Job;
use crate::timeline::Activity;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum BarKind {
    Compute,
    Memory,
    Transfer,
    /// A communication whose other members were not found: waiting or transfer.
    Unmatched,
    /// For other ranks.
    Waiting,
    /// The host of a device waits, mostly for that device.
    Blocked,
    DataLoading,
    Gc,
    Stall,
    Host,
    Untraced,
}

impl BarKind {
    pub fn is_pause(self) -> bool {
        matches!(self, Self::DataLoading | Self::Gc | Self::Stall)
    }
}

#[derive(Clone, Debug)]
pub struct Bar<'a> {
    pub kind: BarKind,
    pub name: &'a str,
    /// False if the name does not tell it from the rest of its kind, as for a pause or a `light` step's merged kernels.
    pub is_named: bool,
    pub operator: Option<&'a str>,
    pub module: Option<&'a str>,
    /// For device work, the index of the step that launched it.
    pub step: Option<usize>,
    /// When the host began or launched it.
    pub asked_at: JobTime,
    pub time: Range<JobTime>,
}

/// An annotation or a backward pass.
pub struct Scope<'a> {
    pub name: &'a str,
    pub time: Range<JobTime>,
    pub is_in_module: bool,
    is_backward: bool,
}

impl Scope<'_> {
    pub const BACKWARD: &'static str = "backward";

    pub fn is_backward(&self) -> bool {
        self.is_backward
    }
}

impl Job<'_> {
    pub fn align(&self, part: usize, time: RankTime) -> JobTime {
        self.clocks.align(part, time)
    }

    /// From one of a part's marks to the next.
    pub fn marked_time(&self, part: usize, step: usize) -> Range<JobTime> {
        self.aligned(part, &self.parts[part].marks.steps[step].time)
    }

    /// They tile this time.
    pub fn host_bars(&self, part: usize, time: Range<JobTime>) -> Vec<Bar<'_>> {
        let (own, mut bars) = (&self.parts[part], Vec::<Bar>::new());
        let (observed, has_device_work) = (own.observed(), own.has_device_work());
        for (time, piece) in observed.timeline.within(self.unaligned(part, &time)) {
            let has_operators = || observed.marks.step_at(time.start).is_some_and(|at| own.profile[at].has_operators);
            let kind = match piece.activity {
                Activity::Compute if !has_device_work => BarKind::Compute,
                Activity::Compute | Activity::Launch => BarKind::Host,
                Activity::Host if has_operators() => BarKind::Host,
                Activity::Host | Activity::Untraced => BarKind::Untraced,
                Activity::Loading => BarKind::DataLoading,
                Activity::Gc => BarKind::Gc,
                Activity::Stall | Activity::Pause => BarKind::Stall,
                Activity::Wait if has_device_work => BarKind::Blocked,
                Activity::Wait => BarKind::Waiting,
            };
            let (name, module, time) = (
                &observed.names[piece.name],
                own.text(Some(observed.timeline.nesting[piece.context].module)),
                self.aligned(part, &time),
            );
            match bars.last_mut().filter(|last| (last.kind, last.name, last.module) == (kind, name, module)) {
                Some(last) => last.time.end = time.end,
                None => {
                    let (operator, is_named) = (own.text(Some(piece.operator)), kind == BarKind::Compute);
                    bars.push(Bar { kind, name, is_named, operator, module, step: None, asked_at: time.start, time });
                }
            }
        }
        bars
    }

    /// The work that communicates nothing and overlaps this time, in the order of its starts.
    pub fn device_bars(&self, part: usize, time: Range<JobTime>) -> impl Iterator<Item = Bar<'_>> {
        /// So many pieces of work may start on other streams while one is running.
        const LOOK_BACK: usize = 256;
        let (own, time) = (&self.parts[part], self.unaligned(part, &time));
        let works = &own.observed().device.works;
        let [first, end] = [time.start, time.end].map(|edge| works.partition_point(|work| work.time.start < edge));
        let near = works[first.saturating_sub(LOOK_BACK)..end.max(first)].iter();
        near.filter(move |work| work.kind != WorkKind::Communication && work.time.end > time.start).map(move |work| {
            Bar {
                kind: if work.kind == WorkKind::Memory { BarKind::Memory } else { BarKind::Compute },
                name: &own.observed().names[work.name],
                is_named: work.kind != WorkKind::Merged,
                operator: own.text(work.outermost_operator.or(work.operator)),
                module: own.text(work.module),
                step: work.step,
                asked_at: self.align(part, work.asked_at()),
                time: self.aligned(part, &work.time),
            }
        })
    }

    /// Those that began in one of a part's steps, in order.
    pub fn scopes(&self, part: usize, step: usize) -> Vec<Scope<'_>> {
        let observed = self.parts[part].observed();
        let (scopes, time) = (&observed.timeline.scopes, &observed.marks.steps[step].time);
        let [first, end] = [time.start, time.end].map(|edge| scopes.partition_point(|scope| scope.time.start < edge));
        let scope = |scope: &crate::scopes::Scope| Scope {
            name: scope.name.map_or(Scope::BACKWARD, |name| &observed.names[name]),
            time: self.aligned(part, &scope.time),
            is_in_module: scope.is_in_module,
            is_backward: scope.name.is_none(),
        };
        scopes[first..end].iter().map(scope).collect()
    }

    fn aligned(&self, part: usize, time: &Range<RankTime>) -> Range<JobTime> {
        self.align(part, time.start)..self.align(part, time.end)
    }

    /// Clocks drift so little that each correction leaves under a thousandth of the error.
    fn unaligned(&self, part: usize, time: &Range<JobTime>) -> Range<RankTime> {
        let correct = |guess: RankTime, target: JobTime| -> RankTime {
            let error: Nanos = target - self.align(part, guess);
            guess + error
        };
        let on_own_clock = |target| [target; 4].into_iter().fold(self.parts[part].start(), correct);
        on_own_clock(time.start)..on_own_clock(time.end)
    }
}
