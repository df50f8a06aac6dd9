//! The ranks and steps that an analysis looks at, and what must be read for them.

use std::collections::BTreeSet;
use std::ops::Range;

use marey_format::Trace;
use marey_format::internal::Process;

use crate::job::Error;
use crate::job_steps::LONGEST_WARM_UP;
use crate::reduction::KEPT_ROWS;

/// So many steps are read at least, for the clocks' sake, and always one on either side of the selected ones.
const FEWEST_READ_STEPS: usize = 12;
/// A block of a long run has at most so many rows, communications and steps of single ranks, unless that would leave it
/// fewer steps than the last.
const BLOCK_ROWS: u64 = KEPT_ROWS as u64 * 9 / 10;
const BLOCK_CALLS: u64 = 400_000;
const BLOCK_RANK_STEPS: u64 = 100_000;
const FEWEST_BLOCK_STEPS: usize = 8;

/// The ranks and steps to look at. `None` is all of them.
#[derive(Clone, Debug, Default)]
pub struct Selection {
    pub ranks: Option<BTreeSet<i32>>,
    pub steps: Option<Range<i64>>,
}

impl Selection {
    pub fn has_step(&self, number: i64) -> bool {
        self.steps.as_ref().is_none_or(|steps| steps.contains(&number))
    }

    /// Indices into [`Trace::processes`].
    pub fn processes(&self, trace: &Trace) -> Result<Vec<usize>, Error> {
        let ranks = trace.ranks();
        let (&lowest, &highest) = ranks.first().zip(ranks.last()).ok_or(Error::Empty)?;
        if let Some(&asked) = self.ranks.iter().flatten().find(|rank| ranks.binary_search(rank).is_err()) {
            return Err(Error::NoSuchRank { asked, lowest, highest });
        }
        let chosen = |process: &Process| self.ranks.as_ref().is_none_or(|ranks| ranks.contains(&process.rank));
        Ok(trace
            .processes()
            .iter()
            .enumerate()
            .filter(|(_, process)| chosen(process))
            .map(|(index, _)| index)
            .collect())
    }

    /// The trace without the steps that this selection has no use for.
    pub fn narrow(&self, trace: &Trace) -> Result<Trace, Error> {
        let Some(steps) = &self.steps else { return Ok(trace.within(trace.steps())) };
        let first_whole = trace.processes().iter().filter_map(Process::first_whole_step).max();
        if let Some(first_whole) = first_whole.filter(|&first| steps.end <= first) {
            return Err(Error::Retired { first_whole });
        }
        let numbers = self.step_numbers(trace)?;
        let [first, end] = [steps.start, steps.end].map(|edge| numbers.partition_point(|&number| number < edge));
        if first == end {
            // Another rank may have it, which only a short run is worth reading for.
            return match numbers[..] {
                [first, .., last] if numbers.len() > 1000 => Err(Error::NoSuchStep { first, last }),
                _ => Ok(trace.within(trace.steps())),
            };
        }
        let margin = (FEWEST_READ_STEPS.saturating_sub(end - first) / 2).max(1);
        // Warm-up is told from the run's start.
        let start = first.checked_sub(margin).filter(|_| first > LONGEST_WARM_UP).map_or(i64::MIN, |at| numbers[at]);
        Ok(trace.within(start..numbers.get(end + margin).copied().unwrap_or(i64::MAX)))
    }

    /// Selections of about equal length that make up this one, in order, each small enough to be one job.
    pub fn blocks(&self, trace: &Trace) -> Result<Vec<Self>, Error> {
        let (mut numbers, processes) = (self.step_numbers(trace)?, self.processes(trace)?);
        let ranks = self.ranks.as_ref().map_or_else(|| trace.ranks().len(), BTreeSet::len);
        let steps_within = |limit: u64, of_rank: u64| {
            (limit as f64 * numbers.len() as f64 / (of_rank.max(1) as f64 * ranks as f64)) as usize
        };
        let rows = |table| {
            Self::of_lowest_rank(trace, &processes).map(|at| trace.row_count(at, table)).fold(0, u64::saturating_add)
        };
        let most = steps_within(BLOCK_ROWS, rows(None))
            .min(steps_within(BLOCK_CALLS, rows(Some("collectives"))))
            .min(steps_within(BLOCK_RANK_STEPS, numbers.len() as u64));
        numbers.retain(|&number| self.has_step(number));
        let count = numbers.len().div_ceil(most.max(1)).min(numbers.len() / FEWEST_BLOCK_STEPS);
        if count <= 1 {
            return Ok(vec![self.clone()]);
        }
        let end = self.steps.as_ref().map_or(i64::MAX, |steps| steps.end);
        let edge = |block: usize| numbers.get(block * numbers.len() / count).copied().unwrap_or(end);
        Ok((0..count).map(|block| self.with_steps(edge(block)..edge(block + 1))).collect())
    }

    pub fn with_steps(&self, steps: Range<i64>) -> Self {
        Self { ranks: self.ranks.clone(), steps: Some(steps) }
    }

    /// All of the lowest selected rank that can be read whole, in order.
    fn step_numbers(&self, trace: &Trace) -> Result<Vec<i64>, Error> {
        let (mut numbers, whole) = (Vec::new(), trace.steps());
        for process in Self::of_lowest_rank(trace, &self.processes(trace)?) {
            let steps = trace.read_table(process, "steps")?.tables.steps;
            numbers.extend(steps.step.iter().flatten().filter(|number| whole.contains(number)));
        }
        numbers.sort_unstable();
        numbers.dedup();
        Ok(numbers)
    }

    fn of_lowest_rank(trace: &Trace, processes: &[usize]) -> impl Iterator<Item = usize> {
        let rank = |process: usize| trace.processes()[process].rank;
        processes.iter().copied().take_while(move |&process| rank(process) == rank(processes[0]))
    }
}
