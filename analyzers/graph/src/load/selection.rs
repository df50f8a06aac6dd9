//! The ranks and steps that an analysis looks at, what must be read for them, and the blocks of a long run.

use std::collections::BTreeSet;
use std::ops::Range;

use marey_format::Trace;
use marey_format::internal::{Process, Table, words};

use crate::base::Error;

/// A job keeps the detail of about this many rows in memory.
pub(crate) const KEPT_ROWS: usize = 6_000_000;
/// At most this many of a run's first steps are warm-up.
pub(crate) const LONGEST_WARM_UP: usize = 5;
/// This many steps are read at least, for the clocks' sake, and always one on either side of the selected ones.
const FEWEST_READ_STEPS: usize = 12;
/// A longer run is not read whole in search of a step that its lowest rank lacks.
const MOST_SEARCHED_STEPS: usize = 1000;

// A block of a long run keeps within these three limits, unless that would leave it fewer than `FEWEST_BLOCK_STEPS`.
const BLOCK_ROWS: u64 = KEPT_ROWS as u64 * 9 / 10;
const BLOCK_CALLS: u64 = 400_000;
const BLOCK_RANK_STEPS: u64 = 100_000;
const FEWEST_BLOCK_STEPS: usize = 8;
/// Fewer full steps in a row are only samples of a light recording.
pub const FEWEST_FULL_STEPS: usize = 8;

/// The ranks and steps to look at, numbered as in the trace's rows. `None` is all of them.
#[derive(Clone, Debug, Default)]
pub struct Selection {
    pub ranks: Option<BTreeSet<i32>>,
    pub steps: Option<Range<i64>>,
}

impl Selection {
    pub fn has_step(&self, number: i64) -> bool {
        self.steps.as_ref().is_none_or(|steps| steps.contains(&number))
    }

    /// The same ranks, in other steps.
    pub fn with_steps(&self, steps: Range<i64>) -> Self {
        Self { ranks: self.ranks.clone(), steps: Some(steps) }
    }

    /// The positions of the selected processes in [`Trace::processes`].
    pub fn processes(&self, trace: &Trace) -> Result<Vec<usize>, Error> {
        let ranks = trace.ranks();
        let (Some(&lowest), Some(&highest)) = (ranks.first(), ranks.last()) else { return Err(Error::Empty) };
        for &asked in self.ranks.iter().flatten() {
            if ranks.binary_search(&asked).is_err() {
                return Err(Error::NoSuchRank { asked, lowest, highest });
            }
        }
        let mut chosen = Vec::new();
        for (position, process) in trace.processes().iter().enumerate() {
            if self.ranks.as_ref().is_none_or(|ranks| ranks.contains(&process.rank)) {
                chosen.push(position);
            }
        }
        Ok(chosen)
    }

    /// The trace without the steps that this selection has no use for.
    pub fn narrow(&self, trace: &Trace) -> Result<Trace, Error> {
        let Some(steps) = &self.steps else { return Ok(trace.within(trace.steps())) };
        if let Some(first_whole) = trace.processes().iter().filter_map(Process::first_whole_step).max()
            && steps.end <= first_whole
        {
            return Err(Error::StepsDeleted { first_whole });
        }
        let numbers = self.read_step_numbers(trace)?;
        let first = numbers.partition_point(|&number| number < steps.start);
        let end = numbers.partition_point(|&number| number < steps.end);
        if first == end {
            // Another rank may have these steps.
            return match numbers[..] {
                [first, .., last] if numbers.len() > MOST_SEARCHED_STEPS => Err(Error::NoSuchStep { first, last }),
                _ => Ok(trace.within(trace.steps())),
            };
        }
        let margin = (FEWEST_READ_STEPS.saturating_sub(end - first) / 2).max(1);
        // Warm-up can be told only from the run's start.
        let is_near_start = first <= LONGEST_WARM_UP || first < margin;
        let read_from = if is_near_start { i64::MIN } else { numbers[first - margin] };
        let read_until = numbers.get(end + margin).copied().unwrap_or(i64::MAX);
        Ok(trace.within(read_from..read_until))
    }

    /// Selections of about equal length that make up this one, in order, each small enough to be one job.
    pub fn blocks(&self, trace: &Trace) -> Result<Vec<Self>, Error> {
        let mut numbers = self.read_step_numbers(trace)?;
        let most_steps = self.most_steps_in_block(trace, numbers.len())?.max(1);
        numbers.retain(|&number| self.has_step(number));
        let count = numbers.len().div_ceil(most_steps).min(numbers.len() / FEWEST_BLOCK_STEPS);
        if count <= 1 {
            return Ok(vec![self.clone()]);
        }
        let end = self.steps.as_ref().map_or(i64::MAX, |steps| steps.end);
        let start_of = |block: usize| numbers.get(block * numbers.len() / count).copied().unwrap_or(end);
        Ok((0..count).map(|block| self.with_steps(start_of(block)..start_of(block + 1))).collect())
    }

    /// The first run of steps that were all recorded in full, if it is long enough to measure. Otherwise it is the
    /// same.
    pub fn preferring_full_steps(&self, trace: &Trace) -> Result<Self, Error> {
        let mut steps = Vec::new();
        for process in self.processes_of_lowest_rank(trace)? {
            let rows = trace.read_table(process, "steps")?.tables.steps;
            let numbered = rows.rows().filter_map(|row| Some((row.step?, row.detail != Some(words::LIGHT))));
            steps.extend(numbered.filter(|(number, _)| self.has_step(*number) && trace.steps().contains(number)));
        }
        steps.sort_unstable();
        let mut runs = steps.chunk_by(|(_, a), (_, b)| a == b).filter(|run| run.len() < steps.len());
        Ok(match runs.find(|run| run[0].1 && run.len() >= FEWEST_FULL_STEPS) {
            Some([(first, _), .., (last, _)]) => self.with_steps(*first..last + 1),
            _ => self.clone(),
        })
    }

    /// Takes every rank to be like the lowest, which has `step_count` steps.
    fn most_steps_in_block(&self, trace: &Trace, step_count: usize) -> Result<usize, Error> {
        let processes = self.processes_of_lowest_rank(trace)?;
        let rank_count = self.ranks.as_ref().map_or_else(|| trace.ranks().len(), BTreeSet::len);
        let rows_in =
            |table| processes.iter().map(|&process| trace.row_count(process, table)).fold(0, u64::saturating_add);
        let steps_within = |limit: u64, on_one_rank: u64| {
            (limit as f64 * step_count as f64 / (on_one_rank.max(1) as f64 * rank_count as f64)) as usize
        };
        let by_rows = steps_within(BLOCK_ROWS, rows_in(None));
        let by_calls = steps_within(BLOCK_CALLS, rows_in(Some("collectives")));
        let by_rank_steps = steps_within(BLOCK_RANK_STEPS, step_count as u64);
        Ok(by_rows.min(by_calls).min(by_rank_steps))
    }

    /// The steps of the lowest selected rank that can be read whole, in order.
    fn read_step_numbers(&self, trace: &Trace) -> Result<Vec<i64>, Error> {
        let whole = trace.steps();
        let mut numbers = Vec::new();
        for process in self.processes_of_lowest_rank(trace)? {
            let steps = trace.read_table(process, "steps")?.tables.steps;
            numbers.extend(steps.step.iter().flatten().filter(|number| whole.contains(number)));
        }
        numbers.sort_unstable();
        numbers.dedup();
        Ok(numbers)
    }

    fn processes_of_lowest_rank(&self, trace: &Trace) -> Result<Vec<usize>, Error> {
        let chosen = self.processes(trace)?;
        let rank = |process: usize| trace.processes()[process].rank;
        Ok(chosen.iter().copied().take_while(|&process| rank(process) == rank(chosen[0])).collect())
    }
}
