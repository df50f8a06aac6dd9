//! The change in each thing that a step spends time on.
//!
//! Things are compared by their time in the mean step, in a run of full steps if there is one, and otherwise in the
//! light steps. In each step a thing takes the time of the rank that spent most on it. Communication takes that of the
//! rank that spent least, so that waiting for a late rank does not look like a slow network; some waiting remains where
//! ranks are late by turns. A rank is named if its change is over three times any other's.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use marey_format::internal::Nanos;
use marey_graph::{mean, mean_f64};

use super::noise::{Figure, Sample, Samples, compare};
use super::result::Change;
use super::runs::{COMMUNICATION, Run, Section, Sides, Spent};

/// Of hundreds of things some will clear their interval by chance, so a change must also be this much of a step.
const SMALLEST_SHARE: f64 = 0.005;
/// A change is one rank's if it is this many times that of any other.
const STANDS_OUT: i64 = 3;

/// The changes in one section, the largest first.
pub(super) fn list(sides: &Sides, section: Section, is_noise_known: bool) -> Vec<Change> {
    let names: BTreeSet<&str> = sides.all_runs().flat_map(|run| run.spending.names(section)).collect();
    let smallest_change = SMALLEST_SHARE * sides.compare_steps(Figure::Median).before;
    let ranks = ranks_in(&sides.before);
    let has_same_ranks = ranks == ranks_in(&sides.after);

    let mut changes = Vec::new();
    for name in names {
        let includes_waiting = section == Section::Collectives || (section == Section::Kinds && name == COMMUNICATION);
        let before: Vec<ByRank> = sides.before.iter().map(|run| ByRank::new(run, section, name)).collect();
        let after: Vec<ByRank> = sides.after.iter().map(|run| ByRank::new(run, section, name)).collect();
        let pace_before = Pace::new(&before, includes_waiting);
        let pace_after = Pace::new(&after, includes_waiting);
        let time = compare(&pace_before.times, &pace_after.times, Figure::Mean);

        let mut change = Change {
            name: name.to_owned(),
            before_ns: rounded(time.before),
            after_ns: rounded(time.after),
            change_ns: rounded(time.after) - rounded(time.before),
            low_ns: None,
            high_ns: None,
            significant: None,
            before_calls: None,
            after_calls: None,
            rank: None,
        };
        if change.before_ns == Nanos(0) && change.after_ns == Nanos(0) {
            continue;
        }
        if is_noise_known {
            // Nothing can lose more time than it had.
            change.low_ns = Some(rounded((time.change() - time.margin).max(-time.before)));
            change.high_ns = Some(rounded(time.change() + time.margin));
            let size = time.change().abs();
            change.significant = Some(size >= smallest_change && size > time.margin);
        }
        if section != Section::Kinds {
            change.before_calls = Some(pace_before.mean_calls);
            change.after_calls = Some(pace_after.mean_calls);
        }
        if has_same_ranks && !includes_waiting {
            change.rank = rank_that_stands_out(&before, &after, &ranks);
        }
        changes.push(change);
    }
    changes.sort_by_key(|change| Reverse(change.change_ns.0.unsigned_abs()));
    changes
}

/// What only one side recorded would look like a change.
pub(super) fn reason_not_to_compare(sides: &Sides, section: Section) -> Option<&'static str> {
    let one_side_has = |fact: fn(&Run) -> bool| sides.before.iter().any(fact) != sides.after.iter().any(fact);
    match section {
        Section::Kinds | Section::Operators | Section::Kernels if one_side_has(|run| run.is_light) => {
            Some("kinds, operators and kernels are not compared, because only one run has `full` steps")
        }
        Section::Kinds | Section::Kernels if one_side_has(|run| run.has_kernels) => {
            Some("kinds and kernels are not compared, because only one run has device work")
        }
        _ => None,
    }
}

fn rounded(nanoseconds: f64) -> Nanos {
    Nanos(nanoseconds.round() as i64)
}

fn ranks_in(runs: &[Run]) -> BTreeSet<i32> {
    runs.iter().flat_map(|run| &run.ranks).copied().collect()
}

/// One thing in one run: what each rank spent on it in each of the listed steps.
struct ByRank<'a> {
    run: &'a Run,
    steps: BTreeMap<i32, Vec<Spent>>,
}

impl<'a> ByRank<'a> {
    fn new(run: &'a Run, section: Section, name: &str) -> Self {
        let step_count = run.listed_steps().count();
        let mut steps = BTreeMap::new();
        for entry in run.spending.entries(section, name) {
            let of_rank = steps.entry(entry.rank).or_insert_with(|| vec![Spent::default(); step_count]);
            let spent = &mut of_rank[entry.step.0];
            spent.time += entry.spent.time;
            spent.calls += entry.spent.calls;
        }
        Self { run, steps }
    }

    fn mean_time_on(&self, rank: i32) -> Nanos {
        mean(self.steps.get(&rank).into_iter().flatten().map(|spent| spent.time))
    }
}

/// What the rank that sets the pace spent on one thing, in each step of each run of a side.
struct Pace {
    times: Vec<Samples>,
    mean_calls: f64,
}

impl Pace {
    /// The slowest rank sets the pace. Where the time includes waiting it is the rank that waits least, so that a late
    /// rank does not show as slow communication on the others.
    fn new(runs: &[ByRank], includes_waiting: bool) -> Self {
        let mut times = Vec::new();
        let mut calls = Vec::new();
        for by_rank in runs {
            let mut samples = Samples::new();
            for (index, step) in by_rank.run.listed_steps().enumerate() {
                let ranks = by_rank.steps.values().map(|steps| steps[index]);
                let pace = if includes_waiting { ranks.min() } else { ranks.max() };
                let pace = pace.unwrap_or_default();
                samples.push(Sample { position: step.position, time: pace.time });
                calls.push(pace.calls as f64);
            }
            times.push(samples);
        }
        Self { times, mean_calls: mean_f64(calls) }
    }
}

fn rank_that_stands_out(before: &[ByRank], after: &[ByRank], ranks: &BTreeSet<i32>) -> Option<i32> {
    let mut sizes = Vec::new();
    for &rank in ranks {
        let time_before = mean(before.iter().map(|run| run.mean_time_on(rank)));
        let time_after = mean(after.iter().map(|run| run.mean_time_on(rank)));
        sizes.push(((time_after - time_before).0.saturating_abs(), rank));
    }
    sizes.sort_unstable();
    match sizes[..] {
        [.., (second, _), (largest, rank)] if largest > second.saturating_mul(STANDS_OUT) => Some(rank),
        _ => None,
    }
}
