//! The columns of `steps` that sum up its spans, and so outlive them.

use std::ops::Range;

use crate::names::{NameId, words};
use crate::schema::Step;
use crate::time::{Nanos, RankTime};

/// In the order in which they claim time that lies in several.
pub const KINDS: [NameId; 6] =
    [words::RECOMPILATION, words::COMPILATION, words::CHECKPOINT, words::EVALUATION, words::GC, words::DATA_LOADING];
/// A step may never end, so the older spans are merged past this many.
const MOST_KEPT: usize = 4096;

type Totals = [Nanos; KINDS.len()];

/// Whether a span of this kind is a break from training, rather than a part of a step.
pub fn interrupts_training(kind: NameId) -> bool {
    KINDS[..4].contains(&kind)
}

/// One thread's time in one step, by kind of span.
#[derive(Default)]
pub struct StepSummary {
    /// The spans that no other has enclosed so far, in order.
    outermost: Vec<(Range<RankTime>, Totals)>,
}

impl StepSummary {
    #[inline]
    pub fn counts(kind: NameId) -> bool {
        KINDS.contains(&kind)
    }

    /// Spans must come in the order of their ends, inner ones first.
    pub fn add(&mut self, kind: NameId, time: Range<RankTime>) {
        let Some(own) = KINDS.iter().position(|&it| it == kind).filter(|_| !time.is_empty()) else { return };
        let mut totals = self.take_from(self.outermost.partition_point(|(other, _)| other.start < time.start));
        // Spans that overlap without nesting.
        let time = self.outermost.last().map_or(time.start, |(last, _)| last.end.clamp(time.start, time.end))..time.end;
        totals[own..].fill(Nanos(0));
        totals[own] = (time.end - time.start - totals.into_iter().sum()).max(Nanos(0));
        self.outermost.push((time, totals));
        if self.outermost.len() > MOST_KEPT {
            let later = self.outermost.split_off(MOST_KEPT / 2);
            let time = self.outermost[0].0.start..self.outermost[MOST_KEPT / 2 - 1].0.end;
            let merged = self.take_from(0);
            self.outermost.extend([(time, merged)].into_iter().chain(later));
        }
    }

    /// Fills in the step's columns, and starts anew.
    pub fn finish(&mut self, step: Step) -> Step {
        let [recompilation_ns, compilation_ns, checkpoint_ns, evaluation_ns, gc_ns, data_loading_ns] =
            self.take_from(0).map(Some);
        Step { recompilation_ns, compilation_ns, checkpoint_ns, evaluation_ns, gc_ns, data_loading_ns, ..step }
    }

    fn take_from(&mut self, first: usize) -> Totals {
        let add = |sum: Totals, (_, own): (_, Totals)| std::array::from_fn(|kind| sum[kind] + own[kind]);
        self.outermost.drain(first..).fold(Totals::default(), add)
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
        assert!(summary.outermost.len() <= MOST_KEPT);
        assert_eq!(summary.finish(Step::default()).gc_ns, Some(Nanos(100_000)));
    }
}
