//! `drift`: Each step takes a little longer than the one before. Look for code that goes over a growing list in every
//! step.
//!
//! ```diff
//! -history = []
//! +history = collections.deque(maxlen=100)
//! ```
//!
//! marey reports this when, over 30 steps or more, one cost grows evenly by a fifth of the step, or by a twentieth if
//! it also doubles. The gain is that of keeping the pace of the first steps. A very long run is analysed in blocks of
//! steps, and a drift is found only if it shows within one block.

use marey_format::internal::Nanos;
use marey_graph::{Cost, Edits, Error, Peer, Peers, SteadyIndex, StepProfile, median, ratio, share};
use marey_text::{count, time};

use crate::compare::{levelling, spent_on};
use crate::look::{Charge, Steps, find_places};
use crate::model::Place;
use crate::rules::candidate::{Advice, Candidate, JobRule};
use crate::rules::context::Context;

pub(super) const RULE: JobRule =
    JobRule { kind: "drift", takes_from: &["input_pipeline", "gc", "host_code", "host_bound"], detect };

/// The run is cut into this many parts, and a cost must grow from each to the next.
const PARTS: usize = 6;
const FEWEST_STEPS_IN_A_PART: usize = 5;
/// Of the step. A machine's own speed can wander by less than this.
const LEAST_GROWTH: f64 = 0.2;
/// Of the step, for a cost that has at least doubled, which no machine's speed explains.
const LEAST_GROWTH_IF_DOUBLED: f64 = 0.05;

const ADVICE: Advice = Advice {
    text: "Look for a list, a log or a plot that grows with the steps and is gone over in each, and for a loss that is \
           summed with its graph. Keep a bounded history.",
    example: "history = collections.deque(maxlen=100); history.append(loss.item())",
};

fn detect(context: &Context) -> Result<Option<Candidate>, Error> {
    let peers = context.peers;
    let steps = context.job.steady_durations(context.job.baseline());
    // Only a cost of a rank's own can be held at its first level. If none grows, it is the links that slow down.
    let all = peers.ranks.iter().flat_map(|rank| Measure::all().map(move |measure| (rank, measure)));
    let first_step = levels(&steps)[0];
    let growths =
        all.filter_map(|(rank, measure)| Some((clear_growth(&measure.times(rank), first_step)?, rank, measure)));
    let Some((growth, worst, measure)) = growths.max_by_key(|&(growth, ..)| growth) else { return Ok(None) };

    let mut edits = Edits::default();
    for rank in &peers.ranks {
        let times = measure.times(rank);
        // The first part's level is that of its middle, half a part after the start.
        let at_start = (levels(&times)[0] - share(even_growth(&times), 0.5 / (PARTS - 1) as f64)).max(Nanos(0));
        let added = |profile: &StepProfile| (measure.time_in(profile).unwrap_or_default() - at_start).max(Nanos(0));
        let held = rank.per_step(|profile| profile.costs[measure.cost] - added(profile));
        levelling::set_cost(&mut edits, rank, measure.cost, held);
    }

    let measured_steps = measure.times(worst).len();
    let per_step = time(share(growth, PARTS as f64 / (PARTS - 1) as f64 / measured_steps as f64));
    let claim = format!("steps drift: each takes {per_step} longer than the one before; at the pace of the first");
    let evidence = format!(
        "from the first sixth of {} to the last, rank {} spends {} more {}",
        count(measured_steps, "step"),
        worst.number,
        time(growth),
        spent_on(measure.cost)
    );
    let mut candidate = Candidate::new(edits, claim, ADVICE).with_evidence([evidence]);
    if measured_steps < steps.len() {
        candidate.seen_in = Steps::WithOperators;
    }
    Ok(Some(candidate.at(growing_places(peers, worst)?)))
}

/// A cost of a step, or the part of it that is in no operator. That part shows a drift where the machine's speed
/// varies.
#[derive(Clone, Copy)]
struct Measure {
    cost: Cost,
    without_operators: bool,
}

impl Measure {
    fn all() -> impl Iterator<Item = Self> {
        let whole = Cost::ALL.into_iter().map(|cost| Self { cost, without_operators: false });
        whole.chain([Self { cost: Cost::Cpu, without_operators: true }])
    }

    fn times(self, rank: &Peer) -> Vec<Nanos> {
        rank.steps.iter().filter_map(|step| self.time_in(step.profile)).collect()
    }

    /// `None` if it takes operators to tell, and the step has none.
    fn time_in(self, profile: &StepProfile) -> Option<Nanos> {
        if !self.without_operators {
            return Some(profile.costs[self.cost]);
        }
        let in_operators = profile.operators.iter().map(|(_, total)| total.time).sum();
        profile.has_operators.then(|| (profile.costs[self.cost] - in_operators).max(Nanos(0)))
    }
}

/// The even growth of these times, if it is too much for chance in a job whose first steps take `step`.
fn clear_growth(times: &[Nanos], step: Nanos) -> Option<Nanos> {
    if times.len() < PARTS * FEWEST_STEPS_IN_A_PART {
        return None;
    }
    let growth = even_growth(times);
    let least = if growth >= levels(times)[0] { LEAST_GROWTH_IF_DOUBLED } else { LEAST_GROWTH };
    (ratio(growth, step) >= least).then_some(growth)
}

/// From the first part to the last, at the usual rise between two. There is none unless each part is above the one
/// before, and next to none in a job that has changed once.
fn even_growth(times: &[Nanos]) -> Nanos {
    let levels = levels(times);
    let rises: Vec<_> = levels.windows(2).map(|pair| pair[1] - pair[0]).collect();
    if rises.iter().any(|&rise| rise <= Nanos(0)) {
        return Nanos(0);
    }
    share(median(rises).unwrap_or_default(), (PARTS - 1) as f64)
}

/// The median of each part.
fn levels(times: &[Nanos]) -> [Nanos; PARTS] {
    let part = |position: usize| &times[times.len() * position / PARTS..times.len() * (position + 1) / PARTS];
    std::array::from_fn(|position| median(part(position).iter().copied()).unwrap_or_default())
}

/// Each has the time by which it grew from the first third of the run to the last.
fn growing_places(peers: &Peers, rank: &Peer) -> Result<Vec<Place>, Error> {
    let process = peers.job.process(rank.first_process());
    let detail = process.load_detail()?;
    let numbers = &peers.step_numbers[SteadyIndex::FIRST..].raw;
    let third = numbers.len() / 3;
    let [early, mut late] = [&numbers[..third], &numbers[numbers.len() - third..]].map(|numbers| {
        let steps = numbers.iter().filter_map(|&number| process.step_numbered(number));
        let charges: Vec<_> = steps.map(|step| Charge::of_host(process.step_time(step))).collect();
        find_places(detail, &charges, third)
    });
    for place in &mut late {
        let before = early.iter().find(|other| other.name == place.name && other.file == place.file);
        place.duration_ns = place.duration_ns - before.map_or(Nanos(0), |before| before.duration_ns);
    }
    late.sort_by_key(|place| std::cmp::Reverse(place.duration_ns));
    let largest = late.first().map_or(Nanos(0), |place| place.duration_ns);
    late.retain(|place| place.duration_ns > share(largest, 0.25).max(Nanos(0)));
    Ok(late)
}

#[cfg(test)]
mod tests {
    use expect_test::expect;
    use marey_format::internal::words;
    use marey_sketch::script;

    use crate::testing::bottleneck;

    fn plotting_for(milliseconds: fn(i64) -> f64) -> String {
        let job = script::record(61, |job| {
            job.call(words::OPERATOR, "aten::mm", 20.0);
            job.call(words::PYTHON, "train.py(7): plot", milliseconds(job.step));
        });
        bottleneck("drift", job)
    }

    #[test]
    fn the_function_that_grows_is_named() {
        let expected = expect![[r#"
            steps drift: each takes 500 us longer than the one before; at the pace of the first, the average step would go from 35 to 20 ms
            at plot (train.py:7), 20 ms
            - from the first sixth of 60 steps to the last, rank 0 spends 25 ms more working
            try: Look for a list, a log or a plot that grows with the steps and is gone over in each, and for a loss that is summed with its graph"#]];
        expected.assert_eq(&plotting_for(|step| 0.5 * step as f64));
    }

    #[test]
    fn a_small_cost_that_multiplies_is_a_drift_and_a_large_one_that_wanders_as_far_is_not() {
        assert!(plotting_for(|step| 0.06 * step as f64).contains("at plot"));
        assert_eq!(plotting_for(|step| 10.0 + 0.06 * step as f64), "none");
    }

    #[test]
    fn a_single_change_is_no_drift() {
        assert_eq!(plotting_for(|step| 0.01 * step as f64 + if step > 30 { 20.0 } else { 0.0 }), "none");
    }
}
