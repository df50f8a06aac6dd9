//! What more ranks lose by waiting for each other, from how much the recorded steps differ.

use marey_graph::Cost;

use crate::base::{Time, median, robust_deviation};
use crate::measure::Run;

/// A rank's steps are taken to vary by no more than this share.
const MOST_DEVIATION: f64 = 0.25;

/// A step waits for its slowest rank, and the slowest of more ranks is slower. This is the factor on all work.
pub(crate) fn pace_of_the_slowest(run: &Run, ranks: i64) -> f64 {
    let work = if run.layout.is_on_gpus { Cost::Device } else { Cost::Cpu };
    let mut deviations = Vec::new();
    for worker in &run.workers {
        let profile = &run.job.process(worker.process).profile;
        let times = worker.steady_steps.iter().map(|&step| Time::from(profile[step].costs[work]));
        let usual = median(times.clone()).max(Time::NANOSECOND);
        deviations.extend(times.map(|time| time / usual - 1.0));
    }
    let further_out = expected_largest(ranks) - expected_largest(run.layout.cluster.ranks);
    (robust_deviation(deviations).min(MOST_DEVIATION) * further_out).exp()
}

/// Of so many draws from a standard normal, by Blom's formula and Tukey's approximation of the quantile.
fn expected_largest(draws: i64) -> f64 {
    let share = (draws as f64 - 0.375) / (draws as f64 + 0.25);
    4.91 * (share.powf(0.14) - (1.0 - share).powf(0.14))
}
