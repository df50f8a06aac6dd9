//! The steps of one process as its host marked them, and the thread that runs them.

use std::ops::Range;

use marey_format::internal::{Nanos, RankTime, Step, Table, Tables, words};
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};
use typed_index_collections::TiVec;

use super::extent::{extent, instant, whole_extent};
use crate::base::{StepIndex, StepNumber, partition_near};

/// A step that starts this close to the previous mark continues its window.
const SEAM: Nanos = Nanos::from_millis(1);

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Marks {
    /// The steps are disjoint, and rise in both time and number.
    pub steps: TiVec<StepIndex, MarkedStep>,
    pub main_thread: Option<i64>,
    /// False if the process marked no step, so that one step stands for its whole recording.
    pub is_marked: bool,
    /// How many rows of the `steps` table were unfinished or out of order.
    pub left_out: usize,
    /// Some steps are left out because their device was timed too coarsely or not at all, while others' was timed well.
    pub has_untimed_gaps: bool,
}

/// How a step's work on the GPU was seen.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum DeviceDetail {
    /// Kernel by kernel, or there was none.
    Whole,
    Events,
    /// By events that cannot tell work from waiting for other ranks.
    Coarse,
    Unseen,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct MarkedStep {
    pub number: StepNumber,
    /// From the previous mark to this step's own.
    pub time: Range<RankTime>,
    /// And, on a GPU, their kernels.
    pub has_operators: bool,
    pub device: DeviceDetail,
    /// A window is a run of steps that were recorded one after the other.
    pub opens_window: bool,
    /// How many windows came before this step's.
    pub window: usize,
}

impl MarkedStep {
    pub fn is_between_events(&self) -> bool {
        matches!(self.device, DeviceDetail::Events | DeviceDetail::Coarse)
    }
}

impl Marks {
    pub fn read(tables: &Tables) -> Self {
        let main_thread = main_thread(tables);
        if tables.steps.is_empty() {
            let steps = whole_recording(tables).into_iter().collect();
            return Self { steps, main_thread, is_marked: false, left_out: 0, has_untimed_gaps: false };
        }
        let mut rows: Vec<_> = tables.steps.rows().collect();
        if rows.iter().any(|row| matches!(row.device_detail, Some(words::KERNELS | words::EVENTS))) {
            rows.retain(|row| !matches!(row.device_detail, Some(words::COARSE | words::NONE)));
        }
        let row_count = rows.len();
        let mut steps = steps_in_order(rows);
        // An import makes one step of each of a rank's files that have no marks.
        if let [step] = &mut steps[..]
            && tables.steps.len() == 1
            && tables.steps.thread.get(0).is_none()
        {
            step.time = until_the_host_ends(tables, step.time.clone());
        }
        Self {
            left_out: row_count - steps.len(),
            has_untimed_gaps: row_count < tables.steps.len(),
            steps: steps.into(),
            main_thread,
            is_marked: true,
        }
    }

    /// The step that a row's `step` column names.
    #[inline]
    pub fn step_of_row(&self, number: Option<i64>) -> Option<StepIndex> {
        let first = self.steps.first()?;
        if !self.is_marked {
            return Some(StepIndex::FIRST);
        }
        let number = StepNumber(number?);
        let guess = number.0.saturating_sub(first.number.0).max(0) as usize;
        if self.steps.raw.get(guess).is_some_and(|step| step.number == number) {
            return Some(guess.into());
        }
        let index = partition_near(&self.steps.raw, guess, |step| step.number < number).into();
        (self.steps.get::<StepIndex>(index)?.number == number).then_some(index)
    }

    /// The step that holds this moment.
    pub fn step_at(&self, time: RankTime) -> Option<StepIndex> {
        let start = self.steps.first()?.time.start;
        let end = self.steps.last()?.time.end;
        let guess = (time - start).0 as f64 / (end - start).0 as f64 * self.steps.len() as f64;
        let index = partition_near(&self.steps.raw, guess as usize, |step| step.time.end <= time).into();
        (self.steps.get::<StepIndex>(index)?.time.start <= time).then_some(index)
    }

    /// Whether this moment is in a step whose operators were recorded.
    pub(crate) fn has_operators_at(&self, time: RankTime) -> bool {
        self.step_at(time).is_some_and(|step| self.steps[step].has_operators)
    }
}

/// The thread that marks steps. Without marks it is the one that calls a CPU job's collectives, or else the busiest.
fn main_thread(tables: &Tables) -> Option<i64> {
    if let Some(thread) = commonest(tables.steps.thread.iter()) {
        return Some(thread);
    }
    if tables.kernels.is_empty()
        && let Some(thread) = commonest(tables.collectives.thread.iter())
    {
        return Some(thread);
    }
    // The events of an accelerator that marey does not know are spans too, and are on no thread of the host.
    let spans = tables.spans.thread.iter().zip(tables.spans.kind.iter());
    commonest(spans.filter(|&(_, kind)| kind != words::OTHER).map(|(thread, _)| thread))
}

fn commonest(threads: impl Iterator<Item = Option<i64>>) -> Option<i64> {
    let mut counts = FxHashMap::<i64, usize>::default();
    for thread in threads.flatten() {
        *counts.entry(thread).or_default() += 1;
    }
    counts.into_iter().max_by_key(|&(thread, count)| (count, thread)).map(|(thread, _)| thread)
}

/// The finished steps, without any that goes back in time or in number.
fn steps_in_order(mut rows: Vec<Step>) -> Vec<MarkedStep> {
    rows.sort_by_key(|row| (row.start_ns, row.step));
    let mut steps = Vec::<MarkedStep>::new();
    for row in rows {
        let Some(number) = row.step.map(StepNumber) else { continue };
        let Some(time) = extent(row.start_ns, row.duration_ns) else { continue };
        let device = match row.device_detail {
            Some(words::EVENTS) => DeviceDetail::Events,
            Some(words::COARSE) => DeviceDetail::Coarse,
            Some(words::NONE) => DeviceDetail::Unseen,
            _ => DeviceDetail::Whole,
        };
        let has_operators = row.detail != Some(words::LIGHT) && device == DeviceDetail::Whole;
        let mut step = MarkedStep { number, time, has_operators, device, opens_window: true, window: 0 };
        if let Some(previous) = steps.last() {
            if number <= previous.number || step.time.start + SEAM < previous.time.end {
                continue;
            }
            if step.time.start <= previous.time.end + SEAM && !follows_left_out(previous, &step) {
                step.time.start = previous.time.end;
                step.opens_window = false;
            }
            step.window = previous.window + usize::from(step.opens_window);
        }
        if !step.time.is_empty() {
            steps.push(step);
        }
    }
    steps
}

/// Steps that were left out in between may have been shorter than a seam.
fn follows_left_out(previous: &MarkedStep, step: &MarkedStep) -> bool {
    step.is_between_events()
        && previous.number.0.saturating_add(1) < step.number.0
        && previous.time.end < step.time.start
}

/// The one step of a recording with no marks.
fn whole_recording(tables: &Tables) -> Option<MarkedStep> {
    let time = until_the_host_ends(tables, whole_extent(tables)?);
    let has_operators = tables.spans.kind.iter().any(|kind| kind == words::OPERATOR);
    Some(MarkedStep {
        number: StepNumber(0),
        time,
        has_operators,
        device: DeviceDetail::Whole,
        opens_window: true,
        window: 0,
    })
}

/// Cuts a step that no thread marked at the host's last row. If the host's part lasted as long as the device's, the
/// host would seem to be what the step waits for.
fn until_the_host_ends(tables: &Tables, time: Range<RankTime>) -> Range<RankTime> {
    if tables.kernels.is_empty() || tables.spans.is_empty() {
        return time;
    }
    let known_spans = tables.spans.rows().filter(|row| row.kind != words::OTHER);
    let spans = known_spans.filter_map(|row| extent(row.start_ns, row.duration_ns));
    let calls = tables.collectives.rows().filter_map(|row| match row.device {
        Some(_) => instant(row.launch_ns?),
        None => extent(row.start_ns?, row.duration_ns),
    });
    let Some(last_end) = spans.chain(calls).map(|row| row.end).max() else { return time };
    // A step holds the moments before its end, and the last row may be a launch.
    let end = last_end + Nanos(1);
    if time.start < end { time.start..end.min(time.end) } else { time }
}
