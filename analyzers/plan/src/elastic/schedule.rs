//! When to restart a job whose devices come and go.

use std::collections::{BTreeMap, BTreeSet};

use marey_format::internal::Nanos;
use serde::Deserialize;

use crate::{Error, nanos, refuse};

/// Every run of periods is planned, so the work grows with the square of this.
const MOST_MOMENTS: usize = 64;
/// Each period lists a batch size for every rank up to its highest.
const HIGHEST_RANK: i64 = 65_535;
const NEVER: Nanos = Nanos(i64::MAX);

#[derive(Clone, Debug, Deserialize)]
pub struct Event {
    pub time_s: f64,
    pub event: String,
    pub rank: i64,
    /// For a rank that the traces lack, one that is as fast.
    pub like: Option<i64>,
    /// For such a rank, its own limits on a pass.
    pub memory_bytes: Option<f64>,
    pub max_batch_size: Option<i64>,
    pub origin: String,
}

impl Event {
    pub(crate) fn check(&self) -> Result<(), Error> {
        let origin = &self.origin;
        if !self.joins() && !matches!(self.event.to_lowercase().as_str(), "leave" | "leaves") {
            refuse!("{origin}: the event is {:?}; it must be join or leave", self.event);
        }
        if !(0.0..=1e9).contains(&self.time_s) {
            refuse!("{origin}: the time must be from 0 to a billion seconds from now");
        }
        if let Some(rank) = [self.rank].into_iter().chain(self.like).find(|rank| !(0..=HIGHEST_RANK).contains(rank)) {
            refuse!("{origin}: there is no rank {rank}; a schedule's ranks are from 0 to {HIGHEST_RANK}");
        }
        if self.memory_bytes.is_some_and(|bytes| bytes < 1.0) || self.max_batch_size.is_some_and(|size| size < 1) {
            refuse!("{origin}: the memory and the largest batch size must be above 0");
        }
        Ok(())
    }

    pub(crate) fn joins(&self) -> bool {
        matches!(self.event.to_lowercase().as_str(), "join" | "joins")
    }
}

pub(crate) struct Moment {
    pub time: Nanos,
    /// From then on.
    pub present: BTreeSet<i32>,
    /// Even if they joined again at once.
    pub left: BTreeSet<i32>,
}

/// The first is at zero.
pub(crate) struct Calendar(pub Vec<Moment>);

impl Calendar {
    /// A recorded rank is there from the start, unless the first thing that it does is to join. The events have been
    /// checked.
    pub(crate) fn of(recorded: impl Iterator<Item = i32>, events: &[Event]) -> Result<Self, Error> {
        let mut changes = Vec::new();
        for event in events {
            changes.push((nanos(event.time_s * 1e9), event.joins(), event.rank as i32, &event.origin));
        }
        changes.sort_by_key(|change| change.0);
        let first_joins: BTreeMap<_, _> = changes.iter().rev().map(|&(_, joins, rank, _)| (rank, joins)).collect();
        let present = recorded.filter(|rank| first_joins.get(rank) != Some(&true)).collect();
        let mut moments = vec![Moment { time: Nanos(0), present, left: BTreeSet::new() }];
        for (time, joins, rank, origin) in changes {
            if let Some(last) = moments.last().filter(|last| time > last.time) {
                moments.push(Moment { time, present: last.present.clone(), left: BTreeSet::new() });
            }
            let last = moments.len() - 1;
            if last > MOST_MOMENTS {
                refuse!("{origin}: a schedule may have {MOST_MOMENTS} different times; merge those that are close");
            }
            let Moment { present, left, .. } = &mut moments[last];
            if !(if joins { present.insert(rank) } else { present.remove(&rank) }) {
                refuse!(
                    "{origin}: rank {rank} {}",
                    if joins { "joins, and is there already" } else { "leaves, and is not there" }
                );
            }
            left.extend((!joins).then_some(rank));
        }
        Ok(Self(moments))
    }

    /// For each moment and each later one, the ranks that stay from the first until the second.
    pub(crate) fn stays(&self) -> Vec<Vec<BTreeSet<i32>>> {
        let from = |first: usize| {
            let next = |staying: &mut BTreeSet<i32>, moment: &Moment| {
                staying.retain(|rank| !moment.left.contains(rank));
                Some(staying.clone())
            };
            let present = self.0[first].present.clone();
            [present.clone()].into_iter().chain(self.0[first + 1..].iter().scan(present, next)).collect()
        };
        (0..self.0.len()).map(from).collect()
    }
}

/// From a moment through some more, with no restart between.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Leg {
    pub from: usize,
    pub through: usize,
    pub steps: i64,
    pub end: Nanos,
}

pub(crate) struct Course {
    pub times: Vec<Nanos>,
    /// As in [`Calendar::stays`], the step time. `None` where no device stays.
    pub steps: Vec<Vec<Option<Nanos>>>,
    pub steps_left: i64,
    pub restart: Nanos,
}

impl Course {
    /// The legs that finish soonest. `rule` makes one moment a restart, or forbids that.
    pub(crate) fn best(&self, rule: Option<(usize, bool)>) -> Option<Vec<Leg>> {
        // For each moment, the legs that do the most steps before a restart there.
        let mut reached: Vec<Option<Vec<Leg>>> = vec![None; self.times.len() + 1];
        reached[0] = Some(Vec::new());
        let (mut best, done) = (None::<Vec<Leg>>, |legs: &[Leg]| legs.iter().map(|leg| leg.steps).sum::<i64>());
        for from in (0..self.times.len()).filter(|&from| rule != Some((from, false))) {
            let Some(before) = reached[from].take() else { continue };
            let (start, left) =
                (self.times[from] + if from > 0 { self.restart } else { Nanos(0) }, self.steps_left - done(&before));
            for (through, step) in
                (from..).zip(&self.steps[from]).take_while(|&(at, _)| at == from || rule != Some((at, true)))
            {
                let until = self.times.get(through + 1).copied().unwrap_or(NEVER);
                let steps = step.map_or(0, |step| ((until - start).0 / step.0.max(1)).clamp(0, left));
                let end =
                    if steps == left { start + Nanos(step.unwrap_or_default().0.saturating_mul(steps)) } else { until };
                let legs = [&before[..], &[Leg { from, through, steps, end }]].concat();
                let finish = |legs: &[Leg]| (legs[legs.len() - 1].end, legs.len());
                if steps == left {
                    best = Some(best.filter(|best| finish(best) <= finish(&legs)).unwrap_or(legs));
                } else if reached[through + 1].as_ref().is_none_or(|other| done(other) < done(&legs)) {
                    reached[through + 1] = Some(legs);
                }
            }
        }
        best
    }
}

#[cfg(test)]
mod tests {
    use marey_graph::sketch::Random;

    use super::*;

    #[test]
    fn the_course_equals_the_best_of_all_choices_of_restarts() {
        for seed in 0..1000 {
            let mut random = Random(seed);
            let times: Vec<_> = (0..5).map(|at| Nanos(at * 100 + at.min(1) * random.below(90) as i64)).collect();
            // A longer leg has fewer devices, so it is no faster.
            let mut slowing = |from: usize| {
                (from..5)
                    .scan(1, |step, _| Some(*step + random.below(6) as i64).inspect(|&it| *step = it))
                    .map(|it| Some(Nanos(it)))
                    .collect()
            };
            let steps = (0..5).map(&mut slowing).collect();
            let course = Course {
                times,
                steps,
                steps_left: 1 + random.below(200) as i64,
                restart: Nanos(random.below(60) as i64),
            };
            let finish = |restarts: usize| {
                let starts: Vec<_> = (0..5).filter(|at| (restarts * 2 + 1) >> at & 1 == 1).chain([5]).collect();
                let mut left = course.steps_left;
                starts.windows(2).find_map(|leg| {
                    let step = course.steps[leg[0]][leg[1] - leg[0] - 1].unwrap().0;
                    let start = course.times[leg[0]].0 + if leg[0] > 0 { course.restart.0 } else { 0 };
                    let (end, until) = (start + step * left, course.times.get(leg[1]).map_or(i64::MAX, |it| it.0));
                    left -= ((until - start) / step).max(0).min(left);
                    (end <= until).then_some(end)
                })
            };
            let legs = course.best(None).unwrap();
            assert_eq!(legs.iter().map(|leg| leg.steps).sum::<i64>(), course.steps_left);
            assert_eq!(Some(legs[legs.len() - 1].end.0), (0..16).filter_map(finish).min(), "seed {seed}");
        }
    }
}
