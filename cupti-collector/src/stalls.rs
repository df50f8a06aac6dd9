//! Noticing that the job stands still, and when to take Python's stacks.

use marey_format::internal::{Nanos, Progress, RankTime, Stall};

use crate::stacks::{Answer, StackSource};

/// Less than `marey hang` waits, so that the stacks are there when it gives a verdict.
const LEAST_PATIENCE: Nanos = Nanos::from_millis(3000);
const GIL_PATIENCE: Nanos = Nanos::from_millis(1500);
/// Stacks are taken again after twice as long each time, up to this.
const LONGEST_PAUSE: Nanos = Nanos::from_millis(60_000);

pub(crate) enum News {
    Stalled(Stall),
    Resumed,
}

#[derive(Default)]
pub(crate) struct StallWatch {
    pub source: Option<StackSource>,
    asked: Option<RankTime>,
    /// When the job last moved, and when that was last reported.
    reported: Option<(RankTime, RankTime)>,
}

impl StallWatch {
    /// Never waits.
    pub(crate) fn check(
        &mut self,
        now: RankTime,
        moved: RankTime,
        progress: Progress,
        training_thread: u64,
    ) -> Option<News> {
        if self.reported.take_if(|(since, _)| *since != moved).is_some() {
            self.asked = None;
            return Some(News::Resumed);
        }
        let usual = progress.step_ns.unwrap_or_default();
        let due = match self.reported {
            Some((_, at)) => at + (at - moved).min(LONGEST_PAUSE),
            None => moved + LEAST_PATIENCE.max(usual + usual),
        };
        if now < due {
            self.asked = None;
            return None;
        }
        let Answer { stacks, is_gil_held } = match (&mut self.source, self.asked) {
            (None, _) => Answer::default(),
            (Some(source), Some(asked)) => source.answer(now - asked >= GIL_PATIENCE, training_thread)?,
            (Some(source), None) => {
                source.ask();
                self.asked = Some(now);
                return None;
            }
        };
        (self.asked, self.reported) = (None, Some((moved, now)));
        Some(News::Stalled(Stall { since_ns: moved, is_gil_held, stacks }))
    }
}
