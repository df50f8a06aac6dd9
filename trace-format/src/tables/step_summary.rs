//! The columns of `steps` that sum up its spans, and so outlive them.

use std::ops::Range;

use crate::base::time::{Nanos, RankTime};
use crate::tables::names::{NameId, words};
use crate::tables::schema::Step;

/// In the order in which they claim time that lies in several.
pub const KINDS: [NameId; 6] =
    [words::RECOMPILATION, words::COMPILATION, words::CHECKPOINT, words::EVALUATION, words::GC, words::DATA_LOADING];
/// A step may never end, so the older spans are merged past this many.
const MAX_KEPT: usize = 4096;

type Totals = [Nanos; KINDS.len()];

/// Whether a span of this kind is a break from training, rather than a part of a step.
pub fn interrupts_training(kind: NameId) -> bool {
    KINDS[..4].contains(&kind)
}

/// One thread's time in one step, by kind of span.
#[derive(Default)]
pub struct StepSummary {
    /// The spans that no other has enclosed so far, in order.
    outermost: Vec<Outermost>,
}

struct Outermost {
    time: Range<RankTime>,
    /// How that time is shared between the span and those inside it.
    totals: Totals,
}

impl StepSummary {
    #[inline]
    pub fn counts(kind: NameId) -> bool {
        KINDS.contains(&kind)
    }

    /// Spans must come in the order of their ends, inner ones first.
    pub fn add(&mut self, kind: NameId, time: Range<RankTime>) {
        let Some(column) = KINDS.iter().position(|&counted| counted == kind) else { return };
        if time.is_empty() {
            return;
        }
        let first_inside = self.outermost.partition_point(|other| other.time.start < time.start);
        let mut totals = self.take_from(first_inside);
        // Where spans overlap without nesting, the earlier one keeps the shared time.
        let start = self.outermost.last().map_or(time.start, |last| last.time.end.clamp(time.start, time.end));
        totals[column..].fill(Nanos(0));
        totals[column] = (time.end - start - totals.into_iter().sum()).max(Nanos(0));
        self.outermost.push(Outermost { time: start..time.end, totals });
        if self.outermost.len() > MAX_KEPT {
            self.merge_older_half();
        }
    }

    fn merge_older_half(&mut self) {
        let later = self.outermost.split_off(MAX_KEPT / 2);
        let time = self.outermost[0].time.start..self.outermost[MAX_KEPT / 2 - 1].time.end;
        let totals = self.take_from(0);
        self.outermost.push(Outermost { time, totals });
        self.outermost.extend(later);
    }

    /// Fills in the step's columns, and starts anew.
    pub fn finish(&mut self, step: Step) -> Step {
        let [recompilation_ns, compilation_ns, checkpoint_ns, evaluation_ns, gc_ns, data_loading_ns] =
            self.take_from(0).map(Some);
        Step { recompilation_ns, compilation_ns, checkpoint_ns, evaluation_ns, gc_ns, data_loading_ns, ..step }
    }

    /// Removes the spans from this one on, and adds up their totals.
    fn take_from(&mut self, first: usize) -> Totals {
        let mut sum = Totals::default();
        for span in self.outermost.drain(first..) {
            sum = std::array::from_fn(|kind| sum[kind] + span.totals[kind]);
        }
        sum
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn time_in_several_spans_counts_once() {
        let mut summary = StepSummary::default();
        let spans = [
            (words::GC, 2, 3),
            (words::DATA_LOADING, 0, 10),
            (words::DATA_LOADING, 20, 25),
            (words::COMPILATION, 30, 60),
            (words::CHECKPOINT, 72, 75),
            (words::CHECKPOINT, 70, 80),
            (words::EVALUATION, 20, 95),
            (words::EVALUATION, 21, 100),
        ];
        spans.into_iter().for_each(|(kind, start, end)| summary.add(kind, RankTime(start)..RankTime(end)));
        let step = summary.finish(Step::default());
        let found = [step.gc_ns, step.data_loading_ns, step.compilation_ns, step.checkpoint_ns, step.evaluation_ns];
        assert_eq!(found, [1, 9, 30, 10, 40].map(|it| Some(Nanos(it))));
    }

    #[test]
    fn a_step_that_never_ends_takes_bounded_memory() {
        let mut summary = StepSummary::default();
        (0..100_000).for_each(|at| summary.add(words::GC, RankTime(2 * at)..RankTime(2 * at + 1)));
        assert!(summary.outermost.len() <= MAX_KEPT);
        assert_eq!(summary.finish(Step::default()).gc_ns, Some(Nanos(100_000)));
    }
}
