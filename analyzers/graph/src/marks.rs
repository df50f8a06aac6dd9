//! The steps of one recording, in order, and the thread that runs them.

use std::ops::Range;

use marey_format::internal::{Nanos, RankTime, Table, Tables, words};
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

/// A step that starts this close to the previous mark continues its window.
const SEAM: Nanos = Nanos::from_millis(1);

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct MarkedStep {
    pub number: i64,
    pub time: Range<RankTime>,
    pub has_operators: bool,
    pub opens_window: bool,
    /// Counts the windows before its own.
    pub window: usize,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Marks {
    /// Disjoint, and rising in both time and number.
    pub steps: Vec<MarkedStep>,
    pub thread: Option<i64>,
    /// False if the one step stands for a recording that has none.
    pub marked: bool,
    pub left_out: usize,
}

/// The time that a row covers, unless it is unfinished or no clock could have given it.
pub fn extent(start: RankTime, duration: Option<Nanos>) -> Option<Range<RankTime>> {
    const YEAR_2116: u64 = 1 << 62;
    const HUNDRED_DAYS: i64 = 1 << 53;
    let duration = duration.filter(|duration| (0..HUNDRED_DAYS).contains(&duration.0))?;
    (start.0.unsigned_abs() < YEAR_2116).then(|| start..start + duration)
}

impl Marks {
    pub(crate) fn of(tables: &Tables) -> Self {
        let thread = commonest(tables.steps.thread.iter())
            .or_else(|| commonest(tables.collectives.thread.iter()).filter(|_| tables.kernels.is_empty()))
            .or_else(|| commonest(threads_of_known_spans(tables)));
        if tables.steps.is_empty() {
            return Self { steps: whole_recording(tables).into_iter().collect(), thread, marked: false, left_out: 0 };
        }
        let mut rows: Vec<_> = tables.steps.rows().collect();
        rows.sort_by_key(|row| (row.start_ns, row.step));
        let mut steps = Vec::<MarkedStep>::new();
        for row in &rows {
            let (Some(number), Some(mut time)) = (row.step, extent(row.start_ns, row.duration_ns)) else { continue };
            let mut opens_window = true;
            if let Some(previous) = steps.last() {
                if number <= previous.number || time.start + SEAM < previous.time.end {
                    continue;
                }
                if time.start <= previous.time.end + SEAM {
                    (time.start, opens_window) = (previous.time.end, false);
                }
            }
            if !time.is_empty() {
                let window = steps.last().map_or(0, |previous| previous.window + usize::from(opens_window));
                let has_operators = row.detail != Some(words::LIGHT);
                steps.push(MarkedStep { number, time, has_operators, opens_window, window });
            }
        }
        // An import makes one step of each of a rank's files that have no marks.
        if let ([row], [step]) = (&rows[..], &mut steps[..])
            && row.thread.is_none()
        {
            step.time = until_the_host_ends(tables, step.time.clone());
        }
        Self { left_out: rows.len() - steps.len(), steps, thread, marked: true }
    }

    /// The index of the step that a row names.
    pub(crate) fn index_of(&self, number: Option<i64>) -> Option<usize> {
        match self.marked {
            true => {
                let (number, first) = (number?, self.steps.first()?.number);
                let index = crate::partition_near(&self.steps, number.saturating_sub(first).max(0) as usize, |step| {
                    step.number < number
                });
                self.steps.get(index).filter(|step| step.number == number).map(|_| index)
            }
            false => (!self.steps.is_empty()).then_some(0),
        }
    }

    /// The index of the step that holds this moment.
    pub(crate) fn step_at(&self, time: RankTime) -> Option<usize> {
        let (start, end) = (self.steps.first()?.time.start, self.steps.last()?.time.end);
        let guess = (time - start).0 as f64 / (end - start).0 as f64 * self.steps.len() as f64;
        let index = crate::partition_near(&self.steps, guess as usize, |step| step.time.end <= time);
        self.steps.get(index).filter(|step| step.time.start <= time).map(|_| index)
    }
}

/// The time from the first row to the end of the last. That is the one step of a recording with no marks.
pub fn whole_extent(tables: &Tables) -> Option<Range<RankTime>> {
    let spans = tables.spans.rows().map(|row| extent(row.start_ns, row.duration_ns));
    let kernels = tables.kernels.rows().map(|row| extent(row.start_ns?, row.duration_ns));
    let collectives = tables.collectives.rows().map(|row| extent(row.start_ns?, row.duration_ns));
    let launches = tables.collectives.launch_ns.iter().map(|launch| extent(launch?, Some(Nanos(0))));
    let all = spans.chain(kernels).chain(collectives).chain(launches).flatten();
    all.reduce(|a, b| a.start.min(b.start)..a.end.max(b.end)).filter(|time| !time.is_empty())
}

fn whole_recording(tables: &Tables) -> Option<MarkedStep> {
    let time = until_the_host_ends(tables, whole_extent(tables)?);
    let has_operators = tables.spans.kind.iter().any(|kind| kind == words::OPERATOR);
    Some(MarkedStep { number: 0, time, has_operators, opens_window: true, window: 0 })
}

/// No thread marked this step, so the host's part in it ends with the host's last row. Were it to last as long as the
/// device's, the host would seem to be what the step waits for.
fn until_the_host_ends(tables: &Tables, time: Range<RankTime>) -> Range<RankTime> {
    if tables.kernels.is_empty() || tables.spans.is_empty() {
        return time;
    }
    let on_host = tables.spans.rows().filter(|row| row.kind != words::OTHER);
    let spans = on_host.map(|row| extent(row.start_ns, row.duration_ns));
    let calls = tables.collectives.rows().map(|row| match row.device {
        Some(_) => extent(row.launch_ns?, Some(Nanos(0))),
        None => extent(row.start_ns?, row.duration_ns),
    });
    let last = spans.chain(calls).flatten().map(|row| row.end).max();
    // A step holds the moments before its end, and the last row may be a launch.
    let end = last.map(|last| last + Nanos(1)).filter(|&end| time.start < end);
    time.start..end.map_or(time.end, |end| end.min(time.end))
}

/// The events of an accelerator that marey does not know are spans too, and are on no thread of the host.
fn threads_of_known_spans(tables: &Tables) -> impl Iterator<Item = Option<i64>> {
    let spans = tables.spans.thread.iter().zip(tables.spans.kind.iter());
    spans.filter(|&(_, kind)| kind != words::OTHER).map(|(thread, _)| thread)
}

fn commonest(threads: impl Iterator<Item = Option<i64>>) -> Option<i64> {
    let mut counts = FxHashMap::<i64, usize>::default();
    threads.flatten().for_each(|thread| *counts.entry(thread).or_default() += 1);
    counts.into_iter().max_by_key(|&(thread, count)| (count, thread)).map(|(thread, _)| thread)
}
