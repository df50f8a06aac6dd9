//! One step of a job as its marks time it, which needs no replay.

use std::cmp::Reverse;
use std::ops::{Index, IndexMut};

use marey_format::Trace;
use marey_format::internal::{Nanos, RankTime, Step, StepSummary, Table, words};
use marey_graph::{Break, Error, StepNumber, extent};
use rustc_hash::FxHashMap;

/// A summary is made from a process's spans only if it has at most this many rows.
const MOST_SUMMARISED_ROWS: u64 = 4_000_000;

#[derive(Clone, Copy)]
pub(crate) struct MarkedStep {
    pub number: StepNumber,
    /// These two are on the lowest rank that has the step.
    pub start: RankTime,
    pub end: RankTime,
    /// The mean of the ranks.
    pub duration: Nanos,
    /// The most that any rank spent on each, since the others wait for it. `None` if the trace does not say.
    pub breaks: Option<Breaks>,
    pub has_loading: bool,
    /// Some rank recorded it in full.
    pub is_full: bool,
}

/// The time in each kind of break from training.
#[derive(Clone, Copy, Default)]
pub(crate) struct Breaks([Nanos; Break::ALL.len()]);

impl Index<Break> for Breaks {
    type Output = Nanos;

    fn index(&self, kind: Break) -> &Nanos {
        &self.0[kind as usize]
    }
}

impl IndexMut<Break> for Breaks {
    fn index_mut(&mut self, kind: Break) -> &mut Nanos {
        &mut self.0[kind as usize]
    }
}

impl MarkedStep {
    /// `None` if the step never finished.
    pub(super) fn from_row(row: &Step) -> Option<Self> {
        let time = extent(row.start_ns, row.duration_ns)?;
        let breaks = [row.recompilation_ns, row.compilation_ns, row.checkpoint_ns, row.evaluation_ns];
        Some(Self {
            number: StepNumber(row.step?),
            start: time.start,
            end: time.end,
            duration: time.end - time.start,
            breaks: breaks.iter().any(Option::is_some).then(|| Breaks(breaks.map(Option::unwrap_or_default))),
            is_full: row.detail != Some(words::LIGHT),
            has_loading: row.data_loading_ns > Some(Nanos(0)),
        })
    }

    /// Its duration without its breaks.
    pub(crate) fn training(&self) -> Nanos {
        let in_breaks = self.breaks.unwrap_or_default().0.into_iter().sum();
        (self.duration - in_breaks).max(Nanos(0))
    }
}

/// One step, while its ranks are added up.
pub(super) struct StepTotal {
    /// Its duration is the sum so far.
    step: MarkedStep,
    rank_count: i64,
    longest: Nanos,
}

impl StepTotal {
    pub(super) fn new(step: MarkedStep) -> Self {
        Self { step, rank_count: 1, longest: step.duration }
    }

    pub(super) fn add(&mut self, on_rank: MarkedStep) {
        self.rank_count += 1;
        self.longest = self.longest.max(on_rank.duration);
        self.step.duration += on_rank.duration;
        self.step.is_full |= on_rank.is_full;
        self.step.has_loading |= on_rank.has_loading;
        if let Some(own) = on_rank.breaks {
            let most = self.step.breaks.get_or_insert(own);
            for kind in Break::ALL {
                most[kind] = most[kind].max(own[kind]);
            }
        }
    }

    /// Breaks are cut to the longest rank's step and not to the mean, since the others may wait in their next step.
    pub(super) fn finish(mut self) -> MarkedStep {
        if let Some(breaks) = &mut self.step.breaks {
            let mut room = self.longest;
            for kind in Break::ALL {
                breaks[kind] = breaks[kind].clamp(Nanos(0), room);
                room = room - breaks[kind];
            }
        }
        MarkedStep { duration: Nanos(self.step.duration.0 / self.rank_count), ..self.step }
    }
}

pub(super) fn read_step_rows(trace: &Trace, process: usize) -> Result<Vec<Step>, Error> {
    Ok(trace.read_table(process, "steps")?.tables.steps.rows().collect())
}

/// The rows of `steps` with their summary of loading, collections and breaks. Imports and older recordings lack that,
/// so it is made from their spans.
pub(super) fn read_summarised_rows(trace: &Trace, process: usize) -> Result<Vec<Step>, Error> {
    let mut rows = read_step_rows(trace, process)?;
    if rows.iter().all(|row| row.gc_ns.is_some()) || trace.row_count(process, None) > MOST_SUMMARISED_ROWS {
        return Ok(rows);
    }
    let recording = trace.read_times(process)?;
    let spans = &recording.tables.spans;
    let mut by_step = FxHashMap::<_, Vec<_>>::default();
    for row in (0..spans.len()).filter(|&row| StepSummary::counts(spans.kind.get(row))) {
        let span = spans.row(row);
        if let Some(time) = extent(span.start_ns, span.duration_ns) {
            by_step.entry(span.step).or_default().push((time, span));
        }
    }
    for row in &mut rows {
        let mut in_step = by_step.remove(&row.step).unwrap_or_default();
        in_step.retain(|(_, span)| row.thread.is_none() || span.thread == row.thread);
        in_step.sort_by_key(|(time, _)| (time.end, Reverse(time.start)));
        let mut summary = StepSummary::default();
        for (time, span) in in_step {
            summary.add(span.kind, time);
        }
        *row = summary.finish(*row);
    }
    Ok(rows)
}
