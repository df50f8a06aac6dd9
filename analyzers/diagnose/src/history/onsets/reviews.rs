//! Finds a run's changes as one who follows it would, so that no later step can take a reported change back.
//!
//! The run is reviewed at fixed points, and each review sees only the steps before it. `watch` reports what the reviews
//! so far have found, and `analyze` goes through the same ones, so it finds all that `watch` did.

use std::ops::Range;

use marey_format::internal::Nanos;
use marey_graph::ratio;

use super::levels::{LEAST_CHANGE, levels, shortest_level, usual};

/// A review looks back over at most this many of the shortest levels.
const LOOK_BACK: usize = 20;
/// While the job runs, a level must last this long too. Early in a fast job, a twentieth of the run is a moment.
const SHORTEST_WHILE_RUNNING: Nanos = Nanos::from_millis(2000);

/// The levels on the two sides of a change, as indices of steps.
#[derive(Clone, Debug)]
pub(super) struct Change {
    pub before: Range<usize>,
    pub after: Range<usize>,
}

/// In order. A run that has ended gets one more review, of all since its last change.
pub(super) fn changes(steps: &[Nanos], has_ended: bool) -> Vec<Change> {
    let mut found = Vec::<Change>::new();
    let mut seen = 0;
    let mut elapsed = Nanos(0);
    loop {
        let pace = Nanos(elapsed.0 / seen.max(1) as i64);
        let in_time = if seen == 0 { 0 } else { ratio(SHORTEST_WHILE_RUNNING, pace) as usize };
        let shortest = shortest_level(seen, pace).max(in_time);
        let Some(new) = steps.get(seen..seen.saturating_add(shortest / 2)) else { break };
        elapsed += new.iter().copied().sum();
        seen += new.len();
        let since = last_edge(&found).max(seen.saturating_sub(LOOK_BACK * shortest));
        if has_moved(&steps[since..seen], shortest) {
            review(steps, since..seen, shortest, &mut found);
        }
    }
    if has_ended {
        review(steps, last_edge(&found)..steps.len(), shortest_level(steps.len(), usual(steps)), &mut found);
    }
    extend_levels(steps, &mut found);
    found
}

fn last_edge(found: &[Change]) -> usize {
    found.last().map_or(0, |change| change.after.start)
}

/// A quick test that spares most reviews: whether the latest steps differ from the others at all.
fn has_moved(steps: &[Nanos], shortest: usize) -> bool {
    let (earlier, latest) = steps.split_at(steps.len().saturating_sub(shortest));
    !earlier.is_empty() && growth(earlier, latest).abs() >= LEAST_CHANGE.ln_1p()
}

fn growth(before: &[Nanos], after: &[Nanos]) -> f64 {
    ratio(usual(after).max(Nanos(1)), usual(before)).ln()
}

fn review(steps: &[Nanos], within: Range<usize>, shortest: usize, found: &mut Vec<Change>) {
    let shifted = |level: &Range<usize>| within.start + level.start..within.start + level.end;
    for pair in levels(&steps[within.clone()], shortest).windows(2) {
        found.push(Change { before: shifted(&pair[0]), after: shifted(&pair[1]) });
    }
}

/// A level goes on until the next change. It keeps the steps that it was found in if it has drifted back since.
fn extend_levels(steps: &[Nanos], found: &mut [Change]) {
    for index in 0..found.len() {
        let end = found.get(index + 1).map_or(steps.len(), |next| next.after.start);
        let Change { before, after } = &mut found[index];
        let direction = growth(&steps[before.clone()], &steps[after.clone()]).signum();
        if growth(&steps[before.clone()], &steps[after.start..end]) * direction >= LEAST_CHANGE.ln_1p() {
            after.end = end;
        }
    }
}

#[cfg(test)]
mod tests {
    use marey_sketch::Random;

    use super::*;

    /// Steps of 100 ms times `factor`, with noise that lingers, a pause in every tenth step and a rare stall.
    fn run(seed: u64, count: usize, factor: impl Fn(usize) -> f64) -> Vec<Nanos> {
        let (mut random, mut lingering) = (Random(seed), 0.0);
        let step = |at: usize| {
            let mut noise = || (0..3).map(|_| random.below(2001) as f64 / 1000.0 - 1.0).sum::<f64>();
            lingering = 0.8 * lingering + 0.01 * noise();
            let pauses = if at % 10 == 3 { 1.6 } else { 1.0 } * if noise() > 2.5 { 20.0 } else { 1.0 };
            Nanos((1e8 * factor(at) * pauses * (1.0 + lingering + 0.02 * noise())) as i64)
        };
        (0..count).map(step).collect()
    }

    fn edges(steps: &[Nanos], has_ended: bool) -> Vec<usize> {
        changes(steps, has_ended).iter().map(|change| change.after.start).collect()
    }

    #[test]
    fn noise_pauses_and_short_episodes_are_no_change() {
        for seed in 0..100 {
            assert_eq!(edges(&run(seed, 300, |_| 1.0), true), [0; 0], "seed {seed}");
            let episode = run(seed, 2000, |at| if (1700..1760).contains(&at) { 2.0 } else { 1.0 });
            assert_eq!(edges(&episode, true), [0; 0], "seed {seed}");
        }
        assert_eq!(edges(&run(0, 100_000, |_| 1.0), true), [0; 0]);
        assert_eq!(edges(&[], true), [0; 0]);
    }

    #[test]
    fn each_lasting_change_is_placed_within_a_few_steps() {
        for seed in 0..100 {
            let found = edges(&run(seed, 1000, |at| if (400..600).contains(&at) { 1.2 } else { 1.0 }), true);
            assert!(matches!(found[..], [397..=403, 597..=603]), "seed {seed}: {found:?}");
        }
        // Only the last two in a hundred steps, but they take hours.
        let found = edges(&run(0, 50_000, |at| if at < 49_000 { 100.0 } else { 120.0 }), true);
        assert!(matches!(found[..], [48_997..=49_003]), "{found:?}");
    }

    #[test]
    fn what_was_found_while_the_job_ran_is_found_however_long_it_went_on() {
        let factor = |at| match at {
            ..60 => 1.0,
            60..130 => 1.5,
            _ => 1.0 + at as f64 / 20_000.0,
        };
        for seed in 0..10 {
            let steps = run(seed, 5000, factor);
            let at_the_end = edges(&steps, true);
            assert!(matches!(at_the_end[..], [57..=63, 127..=133, ..]), "seed {seed}: {at_the_end:?}");
            for seen in (100..5000).step_by(245) {
                let so_far = edges(&steps[..seen], false);
                assert!(!so_far.is_empty() && at_the_end.starts_with(&so_far), "seed {seed}: {so_far:?}");
            }
        }
    }
}
