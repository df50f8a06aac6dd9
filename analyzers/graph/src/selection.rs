//! The ranks and steps that an analysis looks at, and what must be read for them.

use std::collections::BTreeSet;
use std::ops::Range;

use marey_format::Trace;
use marey_format::internal::Process;

use crate::job::Error;

/// Steps that are read before and after the selected ones: for warm-up, for clocks, and for work that spans steps.
const MARGIN: (usize, usize) = (8, 4);
/// A block of a long run has at most so many rows, and steps of single ranks; but never fewer steps than that.
const BLOCK_ROWS: u64 = 12_000_000;
const BLOCK_RANK_STEPS: usize = 100_000;
const FEWEST_BLOCK_STEPS: usize = 48;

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
        let numbers = self.step_numbers(trace)?;
        let [first, end] = [steps.start, steps.end].map(|edge| numbers.partition_point(|&number| number < edge));
        if first == end {
            // Another rank may have it, which only a short run is worth reading for.
            return match numbers[..] {
                [first, .., last] if numbers.len() > 1000 => Err(Error::NoSuchStep { first, last }),
                _ => Ok(trace.within(trace.steps())),
            };
        }
        let start = first.checked_sub(MARGIN.0).map_or(i64::MIN, |at| numbers[at]);
        Ok(trace.within(start..numbers.get(end + MARGIN.1).copied().unwrap_or(i64::MAX)))
    }

    /// Selections of about equal length that make up this one, in order, each small enough to be one job.
    pub fn blocks(&self, trace: &Trace) -> Result<Vec<Self>, Error> {
        let (mut numbers, processes) = (self.step_numbers(trace)?, self.processes(trace)?);
        let ranks = self.ranks.as_ref().map_or_else(|| trace.ranks().len(), BTreeSet::len);
        let rows = Self::of_lowest_rank(trace, &processes).map(|process| trace.row_count(process));
        let rows_a_step = rows.fold(0, u64::saturating_add) / numbers.len().max(1) as u64;
        let by_rows = BLOCK_ROWS / rows_a_step.saturating_mul(ranks as u64).max(1);
        let most = (by_rows as usize).min(BLOCK_RANK_STEPS / ranks.max(1)).max(FEWEST_BLOCK_STEPS);
        numbers.retain(|&number| self.has_step(number));
        let count = numbers.len().div_ceil(most);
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
