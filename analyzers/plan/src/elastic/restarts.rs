//! At which moments to restart a job whose devices come and go, by dynamic programming.
//!
//! A moment is known here by its position among the calendar's. Between two restarts a job can use only the devices
//! that stay throughout.

use marey_format::internal::Nanos;

const NEVER: Nanos = Nanos(i64::MAX);

pub(super) struct RestartProblem {
    /// Of each moment.
    pub times: Vec<Nanos>,
    /// The step's time for each set of [`super::calendar::Calendar::staying`]. `None` where no device stays.
    pub step_times: Vec<Vec<Option<Nanos>>>,
    pub steps_left: i64,
    pub restart_cost: Nanos,
}

/// From a start or a restart at one moment through some more, with no restart between.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Leg {
    pub from: usize,
    pub through: usize,
    pub steps: i64,
    pub end: Nanos,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Constraint {
    Free,
    RestartAt(usize),
    NoRestartAt(usize),
}

impl RestartProblem {
    /// The legs that finish soonest, and of those the fewest. `None` if the job cannot finish.
    pub(super) fn best(&self, constraint: Constraint) -> Option<Vec<Leg>> {
        // For each moment, the legs that do the most steps before a restart there.
        let mut furthest: Vec<Option<Vec<Leg>>> = vec![None; self.times.len() + 1];
        furthest[0] = Some(Vec::new());
        let mut best: Option<Vec<Leg>> = None;
        for from in 0..self.times.len() {
            if constraint == Constraint::NoRestartAt(from) {
                continue;
            }
            let Some(earlier) = furthest[from].take() else { continue };
            let steps_left = self.steps_left - steps_done(&earlier);
            for through in from..self.times.len() {
                if through > from && constraint == Constraint::RestartAt(through) {
                    break;
                }
                let leg = self.leg(from, through, steps_left);
                let legs = [&earlier[..], &[leg]].concat();
                if leg.steps == steps_left {
                    if best.as_ref().is_none_or(|best| finishes_sooner(&legs, best)) {
                        best = Some(legs);
                    }
                } else if furthest[through + 1].as_ref().is_none_or(|other| steps_done(other) < steps_done(&legs)) {
                    furthest[through + 1] = Some(legs);
                }
            }
        }
        best
    }

    /// It ends with the job's last step, or else at the moment after `through`.
    fn leg(&self, from: usize, through: usize, steps_left: i64) -> Leg {
        let start = if from == 0 { self.times[0] } else { self.times[from] + self.restart_cost };
        let until = self.times.get(through + 1).copied().unwrap_or(NEVER);
        let Some(step) = self.step_times[from][through - from] else {
            return Leg { from, through, steps: 0, end: until };
        };
        let steps = ((until - start).0 / step.0.max(1)).clamp(0, steps_left);
        let end = if steps == steps_left { start + Nanos(step.0.saturating_mul(steps)) } else { until };
        Leg { from, through, steps, end }
    }
}

fn steps_done(legs: &[Leg]) -> i64 {
    legs.iter().map(|leg| leg.steps).sum()
}

fn finishes_sooner(legs: &[Leg], other: &[Leg]) -> bool {
    let end_and_count = |legs: &[Leg]| (legs[legs.len() - 1].end, legs.len());
    end_and_count(legs) < end_and_count(other)
}

#[cfg(test)]
mod tests {
    use marey_sketch::Random;

    use super::*;

    const MOMENTS: usize = 5;

    fn random_problem(seed: u64) -> RestartProblem {
        let mut random = Random(seed);
        let mut below = |limit: usize| random.below(limit) as i64;
        let times = (0..MOMENTS as i64).map(|moment| Nanos(moment * 100 + moment.min(1) * below(90))).collect();
        let mut step_times = vec![Vec::new(); MOMENTS];
        for (from, through_each) in step_times.iter_mut().enumerate() {
            // A longer leg has fewer devices, so it is no faster.
            let mut step = 1;
            for _ in from..MOMENTS {
                step += below(6);
                through_each.push(Some(Nanos(step)));
            }
        }
        RestartProblem { times, step_times, steps_left: 1 + below(200), restart_cost: Nanos(below(60)) }
    }

    /// Each bit of `starts` says whether a leg starts at that moment.
    fn finish(problem: &RestartProblem, starts: usize) -> Option<i64> {
        let edges: Vec<_> = (0..MOMENTS).filter(|moment| starts >> moment & 1 == 1).chain([MOMENTS]).collect();
        let mut left = problem.steps_left;
        for (&from, &next) in edges.iter().zip(&edges[1..]) {
            let step = problem.step_times[from][next - from - 1].unwrap().0;
            let start = problem.times[from].0 + if from > 0 { problem.restart_cost.0 } else { 0 };
            let until = problem.times.get(next).map_or(i64::MAX, |time| time.0);
            if start + step * left <= until {
                return Some(start + step * left);
            }
            left -= ((until - start) / step).clamp(0, left);
        }
        None
    }

    #[test]
    fn the_course_equals_the_best_of_all_choices_of_restarts() {
        for seed in 0..1000 {
            let problem = random_problem(seed);
            let legs = problem.best(Constraint::Free).unwrap();
            let soonest = (1..1 << MOMENTS).step_by(2).filter_map(|starts| finish(&problem, starts)).min();
            assert_eq!(steps_done(&legs), problem.steps_left);
            assert_eq!(Some(legs[legs.len() - 1].end.0), soonest, "seed {seed}");
        }
    }
}
