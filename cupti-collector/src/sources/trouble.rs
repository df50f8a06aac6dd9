//! Notices that a job has slowed down, waits longer for some rank, or takes more memory, and asks all ranks for full
//! steps.
//!
//! It only has to be roughly right. A false alarm costs a few full steps, at a rate that the storage bounds, and what
//! went wrong is for the analysis to say.
//!
//! Steps are judged in stretches of at least 16 steps and a second, and two stretches in a row must be worse than
//! usual. A capture lasts about three seconds, and 8 to 500 steps. The next comes no sooner than five minutes and a
//! hundred times as many steps later.

use std::collections::VecDeque;

use marey_format::internal::{CaptureReason, Nanos, Step, Table, Tables, words};

use crate::session::Session;
use crate::storage::Order;
use crate::writer::{Sink, Source};

// Steps are judged in stretches of at least so many steps and so much time.
const FEWEST_STEPS: usize = 16;
const SHORTEST_STRETCH: Nanos = Nanos::from_millis(1000);
/// A figure must be worse in this many stretches in a row.
const BAD_STRETCHES: usize = 2;
/// What is usual is the best that a figure has been for the middle one of this many stretches in a row.
const USUAL_OVER: usize = 3;

/// Of a step for times, and of the usual size for memory.
const LEAST_CHANGE: f64 = 0.1;
const LEAST_GROWTH_BYTES: i64 = 64 << 20;

#[derive(Default)]
pub(crate) struct TroubleWatch {
    stretch: Stretch,
    /// The latest last.
    recent: VecDeque<Figures>,
    usual: Option<Figures>,
    found: Option<CaptureReason>,
}

#[derive(Default)]
struct Stretch {
    steps: Vec<Nanos>,
    length: Nanos,
    /// The steps whose collectives were timed, and the time in those.
    timed_steps: i64,
    in_collectives: Nanos,
    least_memory_bytes: Option<i64>,
}

#[derive(Clone, Copy)]
struct Figures {
    median_step: Nanos,
    /// The mean for a step. It is mostly waiting, so it also shows a rank that is late only now and then.
    in_collectives: Option<Nanos>,
    memory_bytes: Option<i64>,
}

impl Source for TroubleWatch {
    fn name(&self) -> &'static str {
        "trouble"
    }

    fn inspect(&mut self, rows: &Tables, session: &Session) {
        self.stretch.in_collectives += rows.collectives.duration_ns.iter().flatten().sum();
        for step in rows.steps.rows() {
            if step.step.is_some_and(|number| session.is_requested(number)) {
                // The job as it is now has been captured, so only further trouble counts.
                *self = Self::default();
            } else {
                self.stretch.add(&step);
            }
        }
        // Collectives are not sorted into steps, so a stretch ends only with a batch of rows.
        if self.stretch.steps.len() >= FEWEST_STEPS && self.stretch.length >= SHORTEST_STRETCH {
            let figures = std::mem::take(&mut self.stretch).figures();
            self.judge(figures);
        }
    }

    fn after_journal(&mut self, sink: &mut Sink) {
        if let Some(reason) = self.found.take() {
            sink.storage.send(Order::Capture(reason));
        }
    }
}

impl TroubleWatch {
    fn judge(&mut self, figures: Figures) {
        self.recent.push_back(figures);
        if self.recent.len() > USUAL_OVER {
            self.recent.pop_front();
        }
        let middle = self.middle_of_recent();
        let usual = *self.usual.insert(self.usual.map_or(middle, |usual| usual.best_with(middle)));
        let mut latest = self.recent.iter().rev().take(BAD_STRETCHES).map(|figures| figures.trouble(&usual));
        self.found = latest.next().flatten().filter(|_| latest.all(|earlier| earlier.is_some()));
    }

    fn middle_of_recent(&self) -> Figures {
        let recent = || self.recent.iter();
        Figures {
            median_step: middle(recent().map(|figures| figures.median_step)).unwrap_or_default(),
            in_collectives: middle(recent().filter_map(|figures| figures.in_collectives)),
            memory_bytes: middle(recent().filter_map(|figures| figures.memory_bytes)),
        }
    }
}

impl Stretch {
    fn add(&mut self, step: &Step) {
        let Some(duration) = step.duration_ns else { return };
        self.timed_steps += i64::from(step.device_detail != Some(words::NONE));
        self.least_memory_bytes = least(self.least_memory_bytes, tensor_bytes(step));
        let breaks = [step.compilation_ns, step.checkpoint_ns, step.evaluation_ns];
        if breaks.into_iter().flatten().all(|time| time == Nanos(0)) {
            self.steps.push(duration);
            self.length += duration;
        }
    }

    fn figures(self) -> Figures {
        Figures {
            median_step: middle(self.steps.into_iter()).unwrap_or_default(),
            in_collectives: self.in_collectives.0.checked_div(self.timed_steps).map(Nanos),
            memory_bytes: self.least_memory_bytes,
        }
    }
}

impl Figures {
    fn best_with(self, other: Self) -> Self {
        Self {
            median_step: self.median_step.min(other.median_step),
            in_collectives: least(self.in_collectives, other.in_collectives),
            memory_bytes: least(self.memory_bytes, other.memory_bytes),
        }
    }

    fn trouble(&self, usual: &Self) -> Option<CaptureReason> {
        let part_of = |whole: i64| (whole as f64 * LEAST_CHANGE) as i64;
        let takes_longer = |(now, before): (Nanos, Nanos)| (now - before).0 > part_of(usual.median_step.0);
        let has_grown = |(now, before): (i64, i64)| now - before > part_of(before).max(LEAST_GROWTH_BYTES);
        if takes_longer((self.median_step, usual.median_step)) {
            Some(CaptureReason::SlowerSteps)
        } else if self.in_collectives.zip(usual.in_collectives).is_some_and(takes_longer) {
            Some(CaptureReason::LongerWaits)
        } else if self.memory_bytes.zip(usual.memory_bytes).is_some_and(has_grown) {
            Some(CaptureReason::MoreMemory)
        } else {
            None
        }
    }
}

/// On the device and on the host together.
fn tensor_bytes(step: &Step) -> Option<i64> {
    match step.device_detail {
        // The device is not read at every mark.
        Some(_) => Some(step.memory_allocated_bytes? + step.host_tensor_bytes.unwrap_or(0)),
        None => step.host_tensor_bytes,
    }
}

/// Of two in the middle, the lower.
fn middle<T: Ord>(values: impl Iterator<Item = T>) -> Option<T> {
    let mut values: Vec<_> = values.collect();
    values.sort_unstable();
    let position = values.len().checked_sub(1)? / 2;
    Some(values.swap_remove(position))
}

fn least<T: Ord>(one: Option<T>, other: Option<T>) -> Option<T> {
    one.into_iter().chain(other).min()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each stretch is its median step and its time in collectives, in ms, and its memory in MiB.
    fn found_in(stretches: &[(i64, i64, i64)]) -> Vec<(usize, CaptureReason)> {
        let mut watch = TroubleWatch::default();
        let judge = |(position, &(step, collectives, memory)): (usize, &(i64, i64, i64))| {
            watch.judge(Figures {
                median_step: Nanos::from_millis(step),
                in_collectives: Some(Nanos::from_millis(collectives)),
                memory_bytes: Some(memory << 20),
            });
            Some((position, watch.found?))
        };
        stretches.iter().enumerate().filter_map(judge).collect()
    }

    const USUAL: (i64, i64, i64) = (100, 10, 1000);

    #[test]
    fn each_kind_of_trouble_is_found_in_its_second_stretch() {
        for (bad, reason) in [
            ((115, 10, 1000), CaptureReason::SlowerSteps),
            ((100, 25, 1000), CaptureReason::LongerWaits),
            ((100, 10, 1200), CaptureReason::MoreMemory),
        ] {
            assert_eq!(found_in(&[USUAL, USUAL, USUAL, bad, bad]), [(4, reason)]);
        }
    }

    #[test]
    fn a_slow_start_and_single_odd_stretches_are_no_trouble() {
        let (slow, quick) = ((200, 90, 1500), (70, 1, 500));
        assert_eq!(found_in(&[slow, USUAL, USUAL, slow, USUAL, USUAL, quick, USUAL, USUAL, (109, 19, 1050)]), []);
    }

    #[test]
    fn a_slow_drift_is_found_once_it_adds_up() {
        let drifting: Vec<_> = (0..8).map(|stretch| (100 + 2 * stretch, 10, 1000)).collect();
        assert_eq!(found_in(&drifting), [(7, CaptureReason::SlowerSteps)]);
    }
}
