//! The stretches of time that tables divide: the steps as the host sees them, and as the devices do.

use std::ops::Range;

use marey_format::internal::{RankTime, Table};
use marey_graph::{Intervals, extent, whole_extent};
use rustc_hash::FxHashMap;

use super::recording::Input;

pub(crate) struct Period {
    /// As the `step` column of its rows has it. That is `None` outside steps, and in a recording with no marks.
    pub step: Option<i64>,
    pub time: Range<RankTime>,
}

/// The steps, from mark to mark. With no marks, the host is known only from its first span to its last.
pub(crate) fn host_periods(input: &Input) -> Vec<Period> {
    if !input.marks.is_marked {
        let spans = input.tables.spans.rows().filter_map(|span| extent(span.start_ns, span.duration_ns));
        let whole = spans.reduce(|a, b| a.start.min(b.start)..a.end.max(b.end));
        return whole.map(|time| Period { step: None, time }).into_iter().collect();
    }
    note_steps_left_out(input);
    input.marks.steps.iter().map(|step| Period { step: Some(step.number.0), time: step.time.clone() }).collect()
}

/// The steps, each until its kernels have ended, and then the times in which devices work outside steps.
pub(crate) fn device_periods(input: &Input) -> Vec<Period> {
    if !input.marks.is_marked {
        return whole_extent(input.tables).map(|time| Period { step: None, time }).into_iter().collect();
    }
    note_steps_left_out(input);
    let mut periods = steps_on_devices(input);
    periods.extend(work_outside(input, &periods));
    periods
}

/// A step lasts until its mark or the end of its last kernel, whichever is later. The next of its window starts there.
fn steps_on_devices(input: &Input) -> Vec<Period> {
    let mut last_kernel_ends = FxHashMap::<Option<i64>, RankTime>::default();
    for kernel in &input.kernels {
        let end = last_kernel_ends.entry(input.tables.kernels.step.get(kernel.row)).or_insert(kernel.end);
        *end = kernel.end.max(*end);
    }
    let mut periods = Vec::<Period>::new();
    for step in &input.marks.steps {
        let number = Some(step.number.0);
        let start = periods.last().map_or(step.time.start, |previous| previous.time.end.max(step.time.start));
        let mut end = step.time.end.max(start);
        if let Some(&last_kernel_end) = last_kernel_ends.get(&number) {
            end = end.max(last_kernel_end);
        }
        periods.push(Period { step: number, time: start..end });
    }
    periods
}

/// In each gap between the steps, the time from the first kernel to the last.
fn work_outside(input: &Input, steps: &[Period]) -> Vec<Period> {
    let in_steps: Intervals = steps.iter().map(|step| step.time.clone()).collect();
    let working: Intervals = input.kernels.iter().map(|kernel| kernel.time.start..kernel.end).collect();
    let mut periods = Vec::new();
    for gap in in_steps.gaps_in(&(RankTime(i64::MIN)..RankTime(i64::MAX))) {
        if let (Some(first), Some(last)) = (working.within(&gap).next(), working.within(&gap).next_back()) {
            periods.push(Period { step: None, time: first.start..last.end });
        }
    }
    periods
}

fn note_steps_left_out(input: &Input) {
    let times = input.tables.steps.rows().filter_map(|row| extent(row.start_ns, row.duration_ns));
    if input.marks.is_marked && times.filter(|time| !time.is_empty()).count() > input.marks.steps.len() {
        input.note("some steps overlap an earlier one in time or in number, and their time counts as outside steps");
    }
}
