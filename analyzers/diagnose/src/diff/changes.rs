//! The change in each thing that a step spends time on.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use marey_format::internal::Nanos;
use serde::Serialize;

use super::interval::{Estimate, Interval};
use super::run::{Run, Section, Use};

/// Of hundreds of things some will clear their interval by chance, so a change must also be this much of a step.
const SMALLEST_SHARE: f64 = 0.005;
/// A change is one rank's if it is this many times that of any other.
const STANDS_OUT: i64 = 3;

/// Times and calls are means per steady step.
#[derive(Debug, Serialize)]
pub struct Change {
    pub name: String,
    pub before_ns: Nanos,
    pub after_ns: Nanos,
    pub change_ns: Nanos,
    pub low_ns: Option<Nanos>,
    pub high_ns: Option<Nanos>,
    /// `None` if there are too few steps to tell.
    pub significant: Option<bool>,
    pub before_calls: Option<f64>,
    pub after_calls: Option<f64>,
    pub rank: Option<i32>,
}

/// One thing in one run: each rank's time and calls in each step.
struct Series(BTreeMap<i32, Vec<(Nanos, i64)>>);

/// Largest first.
pub(super) fn between(before: &Run, after: &Run, section: Section, has_enough_steps: bool) -> Vec<Change> {
    let names: BTreeSet<_> =
        [before, after].into_iter().filter_map(|run| run.uses.get(&section)).flat_map(BTreeMap::keys).collect();
    let smallest = SMALLEST_SHARE * Estimate::median(&before.durations, &before.lengths).value;
    let change = |name: &String| {
        let is_waiting = section == Section::Collectives || (section == Section::Kinds && name == "communication");
        let series = [before, after].map(|run| Series::of(run, run.uses.get(&section).and_then(|all| all.get(name))));
        let [(old, before_calls), (new, after_calls)] =
            [(&series[0], before), (&series[1], after)].map(|(series, run)| series.paced(run, is_waiting));
        let interval = has_enough_steps.then(|| Interval::between(&old, &new));
        let [before_ns, after_ns] = [old.value, new.value].map(|mean| Nanos(mean.round() as i64));
        let change_ns = after_ns - before_ns;
        let is_large = (new.value - old.value).abs() >= smallest;
        let has_calls = section != Section::Kinds;
        Change {
            name: name.clone(),
            before_ns,
            after_ns,
            change_ns,
            low_ns: interval.map(|interval| Nanos(interval.low.round() as i64)),
            high_ns: interval.map(|interval| Nanos(interval.high.round() as i64)),
            significant: interval.map(|interval| is_large && (interval.low > 0.0 || interval.high < 0.0)),
            before_calls: has_calls.then_some(before_calls),
            after_calls: has_calls.then_some(after_calls),
            rank: (!is_waiting && before.ranks == after.ranks).then(|| lone_rank(&series, &before.ranks)).flatten(),
        }
    };
    let mut changes: Vec<_> = names.into_iter().map(change).collect();
    changes.retain(|change| change.before_ns.0 != 0 || change.after_ns.0 != 0);
    changes.sort_by_key(|change| Reverse(change.change_ns.0.unsigned_abs()));
    changes
}

impl Series {
    fn of(run: &Run, uses: Option<&Vec<Use>>) -> Self {
        let mut ranks = BTreeMap::new();
        for one in uses.into_iter().flatten() {
            let (time, calls) =
                &mut ranks.entry(one.rank).or_insert_with(|| vec![(Nanos(0), 0); run.durations.len()])[one.step];
            *time += one.time;
            *calls += one.calls;
        }
        Self(ranks)
    }

    /// The slowest rank sets the pace. In a communication it is the one that waits least, so that a late rank does not
    /// show as slow communication on the others. Also that rank's mean calls.
    fn paced(&self, run: &Run, is_waiting: bool) -> (Estimate, f64) {
        let pace = |step: usize| {
            let ranks = self.0.values().map(|steps| steps[step]);
            if is_waiting { ranks.min() } else { ranks.max() }.unwrap_or_default()
        };
        let (times, calls): (Vec<_>, Vec<_>) = (0..run.durations.len()).map(pace).unzip();
        (Estimate::mean(&times, &run.lengths), calls.iter().sum::<i64>() as f64 / calls.len().max(1) as f64)
    }

    fn mean_of(&self, rank: i32) -> Nanos {
        crate::mean(self.0.get(&rank).into_iter().flatten().map(|step| step.0))
    }
}

fn lone_rank([before, after]: &[Series; 2], ranks: &BTreeSet<i32>) -> Option<i32> {
    let size = |&rank: &i32| ((after.mean_of(rank) - before.mean_of(rank)).0.saturating_abs(), rank);
    let mut sizes: Vec<_> = ranks.iter().map(size).collect();
    sizes.sort_unstable();
    let [.., (second, _), (first, rank)] = sizes[..] else { return None };
    (first > second.saturating_mul(STANDS_OUT)).then_some(rank)
}
