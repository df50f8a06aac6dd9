//! The change in each thing that a step spends time on.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use marey_format::internal::Nanos;
use serde::Serialize;

use super::interval::{Figure, Sample, Series, average, compare};
use super::run::{Run, compare_steps};
use super::uses::Section;

/// Of hundreds of things some will clear their interval by chance, so a change must also be this much of a step.
const SMALLEST_SHARE: f64 = 0.005;
/// A change is one rank's if it is this many times that of any other.
const STANDS_OUT: i64 = 3;

/// Times and calls are means per step after warm-up.
#[derive(Debug, Serialize)]
pub struct Change {
    pub name: String,
    pub before_ns: Nanos,
    pub after_ns: Nanos,
    pub change_ns: Nanos,
    pub low_ns: Option<Nanos>,
    pub high_ns: Option<Nanos>,
    /// `None` if there are too few steps to tell, or rows are missing.
    pub significant: Option<bool>,
    pub before_calls: Option<f64>,
    pub after_calls: Option<f64>,
    pub rank: Option<i32>,
}

/// One thing in one run: what each rank spent on it in each step.
struct Spending<'a> {
    run: &'a Run,
    by_rank: BTreeMap<i32, Vec<Spent>>,
}

#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
struct Spent {
    time: Nanos,
    calls: i64,
}

/// Why a section cannot be compared: what one side did not record would look like a change.
pub(super) fn gap_between(before: &[Run], after: &[Run], section: Section) -> Option<&'static str> {
    let differs = |fact: fn(&Run) -> bool| before.iter().any(fact) != after.iter().any(fact);
    match section {
        Section::Kinds | Section::Operators | Section::Kernels if differs(|run| run.is_light) => {
            Some("kinds, operators and kernels are not compared, because only one run has `full` steps")
        }
        Section::Kinds | Section::Kernels if differs(|run| run.has_device_work) => {
            Some("kinds and kernels are not compared, because only one run has device work")
        }
        _ => None,
    }
}

/// Largest first.
pub(super) fn between(before: &[Run], after: &[Run], section: Section, is_noise_known: bool) -> Vec<Change> {
    let things = before.iter().chain(after).filter_map(|run| run.uses.get(&section));
    let names: BTreeSet<&String> = things.flat_map(BTreeMap::keys).collect();
    let smallest = SMALLEST_SHARE * compare_steps(before, after, Figure::Median).before;
    let ranks = ranks_in(before);
    let has_same_ranks = ranks == ranks_in(after);
    let has_calls = section != Section::Kinds;
    let nanos = |time: f64| Nanos(time.round() as i64);

    let mut changes = Vec::new();
    for name in names {
        let is_waiting = section == Section::Collectives || (section == Section::Kinds && name == "communication");
        let earlier: Vec<_> = before.iter().map(|run| Spending::new(run, section, name)).collect();
        let later: Vec<_> = after.iter().map(|run| Spending::new(run, section, name)).collect();
        let (before_times, before_calls) = paced(&earlier, is_waiting);
        let (after_times, after_calls) = paced(&later, is_waiting);
        let time = compare(&before_times, &after_times, Figure::Mean);
        let (before_ns, after_ns) = (nanos(time.before), nanos(time.after));
        if before_ns == Nanos(0) && after_ns == Nanos(0) {
            continue;
        }
        let size = time.change().abs();
        changes.push(Change {
            name: name.clone(),
            before_ns,
            after_ns,
            change_ns: after_ns - before_ns,
            // Nothing can lose more time than it had.
            low_ns: is_noise_known.then(|| nanos((time.change() - time.margin).max(-time.before))),
            high_ns: is_noise_known.then(|| nanos(time.change() + time.margin)),
            significant: is_noise_known.then_some(size >= smallest && size > time.margin),
            before_calls: has_calls.then_some(before_calls),
            after_calls: has_calls.then_some(after_calls),
            rank: if has_same_ranks && !is_waiting { lone_rank(&earlier, &later, &ranks) } else { None },
        });
    }
    changes.sort_by_key(|change| Reverse(change.change_ns.0.unsigned_abs()));
    changes
}

fn ranks_in(runs: &[Run]) -> BTreeSet<i32> {
    runs.iter().flat_map(|run| &run.ranks).copied().collect()
}

impl<'a> Spending<'a> {
    fn new(run: &'a Run, section: Section, name: &str) -> Self {
        let steps = run.listed_steps().count();
        let uses = run.uses.get(&section).and_then(|things| things.get(name));
        let mut by_rank = BTreeMap::new();
        for one in uses.into_iter().flatten() {
            let spent = &mut by_rank.entry(one.rank).or_insert_with(|| vec![Spent::default(); steps])[one.step];
            spent.time += one.time;
            spent.calls += one.calls;
        }
        Self { run, by_rank }
    }

    fn mean_on(&self, rank: i32) -> Nanos {
        crate::mean(self.by_rank.get(&rank).into_iter().flatten().map(|spent| spent.time))
    }
}

/// The time in each step of each run on the rank that sets the pace, and that rank's mean calls.
///
/// That is the slowest rank. In a communication it is the one that waits least, so that a late rank does not show as slow
/// communication on the others.
fn paced(runs: &[Spending], is_waiting: bool) -> (Vec<Series>, f64) {
    let mut all_series = Vec::new();
    let mut calls = Vec::new();
    for spending in runs {
        let mut series = Series::new();
        for (index, step) in spending.run.listed_steps().enumerate() {
            let ranks = spending.by_rank.values().map(|steps| steps[index]);
            let pace = if is_waiting { ranks.min() } else { ranks.max() }.unwrap_or_default();
            series.push(Sample { position: step.position, time: pace.time });
            calls.push(pace.calls as f64);
        }
        all_series.push(series);
    }
    (all_series, average(&calls))
}

fn lone_rank(before: &[Spending], after: &[Spending], ranks: &BTreeSet<i32>) -> Option<i32> {
    let mut sizes = Vec::new();
    for &rank in ranks {
        let mean = |runs: &[Spending]| crate::mean(runs.iter().map(|spending| spending.mean_on(rank)));
        sizes.push(((mean(after) - mean(before)).0.saturating_abs(), rank));
    }
    sizes.sort_unstable();
    let [.., (second, _), (first, rank)] = sizes[..] else { return None };
    (first > second.saturating_mul(STANDS_OUT)).then_some(rank)
}
