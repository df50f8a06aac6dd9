//! A whole run, step by step and across its attempts, from the `steps` table alone. It is small, and is retired last.

use marey_format::Trace;
use marey_format::internal::{Nanos, RankTime, Step, StepSummary, Table};
use marey_graph::{Error, Job, Selection};
use rayon::prelude::*;
use rustc_hash::FxHashMap;

const MOST_EARLIER_ATTEMPTS: usize = 64;
/// Ranks keep step with each other, so an earlier attempt is read from only so many.
const RANKS_OF_EARLIER_ATTEMPTS: usize = 8;
/// Where `steps` has no summary, it is made from the spans of this many processes, if they have at most so many rows.
const SUMMARISED: (usize, u64) = (4, 4_000_000);

/// Recompilation, compilation, checkpoints and evaluation.
pub(crate) type Breaks = [Nanos; 4];

/// One step of the job.
#[derive(Clone, Copy)]
pub(crate) struct Entry {
    pub step: i64,
    /// On the lowest rank that has it.
    pub start: RankTime,
    pub end: RankTime,
    /// The mean of the ranks.
    pub duration: Nanos,
    /// The most that any rank spent, since the others wait for it.
    pub breaks: Option<Breaks>,
    pub has_loading: bool,
}

impl Entry {
    pub(crate) fn training(&self) -> Nanos {
        (self.duration - self.breaks.into_iter().flatten().sum()).max(Nanos(0))
    }
}

/// A step whose rows are there, as the replay times it. That includes the work that its devices finish after the marks.
#[derive(Clone, Copy, Debug)]
pub struct StepTime {
    pub number: i64,
    pub duration: Nanos,
    pub steady: bool,
    pub warm_up: bool,
    pub is_partial: bool,
}

impl StepTime {
    pub(crate) fn of_selected(job: &Job) -> impl Iterator<Item = Self> {
        let selected = job.steps.iter().zip(job.recorded.durations()).filter(|(step, _)| step.selected);
        selected.map(|(step, duration)| Self {
            number: step.number,
            duration,
            steady: step.steady,
            warm_up: step.warm_up,
            is_partial: step.is_partial,
        })
    }
}

pub(crate) struct Attempt {
    pub trace: Trace,
    pub selection: Selection,
    /// By number.
    pub entries: Vec<Entry>,
}

/// Oldest first; the last is the trace's own, and only that may have no entries. Earlier attempts count unless only
/// some steps or ranks are selected.
pub(crate) fn history(trace: &Trace, selection: &Selection) -> Result<Vec<Attempt>, Error> {
    let mut attempts = vec![Attempt::of(trace.within(trace.steps()), selection.clone(), usize::MAX)?];
    let is_whole = selection.steps.is_none() && selection.ranks.is_none();
    while let Some(later) = attempts.last().filter(|_| is_whole && attempts.len() <= MOST_EARLIER_ATTEMPTS) {
        let Some(earlier) = later.trace.predecessor() else { break };
        attempts.push(Attempt::of(earlier, Selection::default(), RANKS_OF_EARLIER_ATTEMPTS)?);
    }
    let own = trace.attempt();
    attempts.retain(|attempt| !attempt.entries.is_empty() || attempt.trace.attempt() == own);
    attempts.reverse();
    Ok(attempts)
}

impl Attempt {
    fn of(trace: Trace, selection: Selection, most_processes: usize) -> Result<Self, Error> {
        let mut processes = selection.processes(&trace)?;
        processes.truncate(most_processes);
        let mut totals = FxHashMap::<i64, Total>::default();
        for batch in processes.chunks(2 * rayon::current_num_threads()) {
            let read = |&process: &usize| summarised_steps(&trace, process, process < processes[0] + SUMMARISED.0);
            let batch: Vec<_> = batch.par_iter().map(read).collect::<Result<_, _>>()?;
            for entry in batch.iter().flatten().filter_map(entry).filter(|entry| selection.has_step(entry.step)) {
                totals.entry(entry.step).and_modify(|total| total.add(entry)).or_insert_with(|| Total::new(entry));
            }
        }
        let mut entries: Vec<_> = totals.into_values().map(Total::finish).collect();
        entries.sort_unstable_by_key(|entry| entry.step);
        Ok(Self { trace, selection, entries })
    }

    /// Without the first, which holds the job's set-up, unless that is all.
    pub(crate) fn settled(&self) -> &[Entry] {
        &self.entries[usize::from(self.entries.len() > 1)..]
    }
}

/// One step, summed over its ranks.
struct Total {
    sum: Entry,
    ranks: i64,
    longest: Nanos,
}

impl Total {
    fn new(entry: Entry) -> Self {
        Self { sum: entry, ranks: 1, longest: entry.duration }
    }

    fn add(&mut self, entry: Entry) {
        self.ranks += 1;
        self.longest = self.longest.max(entry.duration);
        self.sum.duration += entry.duration;
        self.sum.has_loading |= entry.has_loading;
        if let Some(own) = entry.breaks {
            let most = self.sum.breaks.get_or_insert(own);
            *most = std::array::from_fn(|kind| most[kind].max(own[kind]));
        }
    }

    /// Breaks are cut to the longest rank's step and not to the mean, since the others may wait in their next one.
    fn finish(self) -> Entry {
        let (mut breaks, mut left) = (self.sum.breaks, self.longest);
        for length in breaks.iter_mut().flatten() {
            *length = (*length).clamp(Nanos(0), left);
            left = left - *length;
        }
        Entry { duration: Nanos(self.sum.duration.0 / self.ranks), breaks, ..self.sum }
    }
}

fn entry(row: &Step) -> Option<Entry> {
    let time = marey_graph::extent(row.start_ns, row.duration_ns)?;
    let breaks = [row.recompilation_ns, row.compilation_ns, row.checkpoint_ns, row.evaluation_ns];
    Some(Entry {
        step: row.step?,
        start: time.start,
        end: time.end,
        duration: time.end - time.start,
        breaks: breaks.iter().any(Option::is_some).then(|| breaks.map(Option::unwrap_or_default)),
        has_loading: row.data_loading_ns > Some(Nanos(0)),
    })
}

/// Imports and older recordings have no summary; it is made here if `may_read_spans`.
pub(crate) fn summarised_steps(trace: &Trace, process: usize, may_read_spans: bool) -> Result<Vec<Step>, Error> {
    let mut rows: Vec<_> = trace.read_table(process, "steps")?.tables.steps.rows().collect();
    if !may_read_spans || rows.iter().all(|row| row.gc_ns.is_some()) || trace.row_count(process, None) > SUMMARISED.1 {
        return Ok(rows);
    }
    let spans = trace.read_times(process)?.tables.spans;
    let mut by_step = FxHashMap::<_, Vec<_>>::default();
    for span in (0..spans.len()).filter(|&row| StepSummary::counts(spans.kind.get(row))).map(|row| spans.row(row)) {
        let time = marey_graph::extent(span.start_ns, span.duration_ns);
        by_step.entry(span.step).or_default().extend(time.map(|time| (time, span.kind, span.thread)));
    }
    for row in &mut rows {
        let (mut own, mut summary) = (by_step.remove(&row.step).unwrap_or_default(), StepSummary::default());
        own.retain(|(.., thread)| row.thread.is_none() || *thread == row.thread);
        own.sort_by_key(|(time, ..)| (time.end, std::cmp::Reverse(time.start)));
        own.into_iter().for_each(|(time, kind, _)| summary.add(kind, time));
        *row = summary.finish(*row);
    }
    Ok(rows)
}
