//! When the job counts as stalled, and when its stacks are taken.

use std::sync::atomic::Ordering::Relaxed;

use marey_format::internal::{Nanos, RankTime, Stall};

use super::on_request::{Answer, StackSource};
use crate::storage::Order;
use crate::writer::{Sink, Source};

/// Less than `marey hang` waits, so that the stacks are there when it gives a verdict.
const SHORTEST_STALL: Nanos = Nanos::from_millis(3000);
const GIL_TIMEOUT: Nanos = Nanos::from_millis(1500);
/// Stacks are taken again after twice as long each time, up to this.
const LONGEST_PAUSE: Nanos = Nanos::from_millis(60_000);

#[derive(Default)]
pub(crate) struct StallWatch {
    /// Without one, stalls are reported with no stacks.
    stacks: Option<StackSource>,
    /// When the stacks that have yet to come were asked for.
    asked_at: Option<RankTime>,
    /// Set while the process's file shows a stall.
    report: Option<Report>,
}

#[derive(Clone, Copy)]
struct Report {
    /// When the job last moved.
    since: RankTime,
    made_at: RankTime,
}

impl Source for StallWatch {
    fn name(&self) -> &'static str {
        "stalls"
    }

    /// The watch that this one replaces may have reported a stall, which must still be withdrawn.
    fn start(&mut self, sink: &mut Sink) {
        if let Some(stall) = sink.session.process().stall {
            self.report = Some(Report { since: stall.since_ns, made_at: sink.session.clock.now() });
        }
    }

    fn after_journal(&mut self, sink: &mut Sink) {
        let now = sink.session.clock.now();
        let last_moved = sink.assembler.last_moved;
        if self.report.is_some_and(|report| report.since != last_moved) {
            self.report = None;
            self.asked_at = None;
            sink.storage.send(Order::Stall(None));
            return;
        }
        let step_time = sink.assembler.progress().step_ns.unwrap_or_default();
        if now < self.next_report_due(last_moved, step_time) {
            self.asked_at = None;
            return;
        }
        let training_thread = sink.session.training_thread.load(Relaxed);
        let Some(Answer { stacks, is_gil_held }) = self.take_stacks(now, training_thread) else { return };
        self.asked_at = None;
        self.report = Some(Report { since: last_moved, made_at: now });
        sink.storage.send(Order::Stall(Some(Stall { since_ns: last_moved, is_gil_held, stacks })));
    }
}

impl StallWatch {
    pub(crate) fn with_stacks(stacks: StackSource) -> Self {
        Self { stacks: Some(stacks), ..Self::default() }
    }

    fn next_report_due(&self, last_moved: RankTime, step_time: Nanos) -> RankTime {
        match self.report {
            Some(Report { made_at, .. }) => made_at + (made_at - last_moved).min(LONGEST_PAUSE),
            None => last_moved + SHORTEST_STALL.max(step_time + step_time),
        }
    }

    /// Never waits: the first call asks, and a later one has the answer.
    fn take_stacks(&mut self, now: RankTime, training_thread: u64) -> Option<Answer> {
        let Some(stacks) = &mut self.stacks else {
            return Some(Answer::default());
        };
        let Some(asked_at) = self.asked_at else {
            stacks.ask();
            self.asked_at = Some(now);
            return None;
        };
        stacks.answer(now - asked_at >= GIL_TIMEOUT, training_thread)
    }
}
