//! Steps for a profile that marks none, from what its training loop repeats.

use std::ops::Range;

use marey_format::internal::{Nanos, RankTime, Step, words};

use crate::stage::{Capture, Repeat, Repeated};

/// With fewer, nothing is seen to repeat.
const FEWEST_ITERATIONS: usize = 3;
/// An iteration is looked for among this many updates in a row, as of a generator and its critics.
const MOST_UPDATES: usize = 6;
/// Times within this ratio of each other count as the same part of an iteration.
const ALIKE: f64 = 1.25;

/// Gives each of a job's captures its steps, if none has any and all repeat the same number of times. Otherwise a step
/// of one rank might not be that of another.
pub(super) fn find_iterations(captures: &mut [&mut Capture]) {
    if captures.iter().any(|capture| !capture.steps.is_empty() || capture.is_verbatim) {
        return;
    }
    for kind in [Repeat::Update, Repeat::Iteration] {
        let ends: Vec<_> = captures.iter().map(|capture| ends_of_iterations(capture, kind)).collect();
        if ends.iter().all(|own| own.len() >= FEWEST_ITERATIONS && own.len() == ends[0].len()) {
            for (capture, ends) in captures.iter_mut().zip(ends) {
                add_steps(capture, &ends, kind);
            }
            return;
        }
    }
}

fn ends_of_iterations(capture: &Capture, kind: Repeat) -> Vec<Repeated> {
    let plausible = capture.plausible();
    let is_timed = |time: &Range<RankTime>| plausible.holds(time.start, Some(time.end - time.start));
    let mut spans: Vec<_> =
        capture.repeats.iter().filter(|span| span.kind == kind && is_timed(&span.time)).cloned().collect();
    spans.sort_by_key(|span| (span.time.start, std::cmp::Reverse(span.time.end)));
    // An optimizer may call others.
    spans.dedup_by(|inner, outer| inner.time.end <= outer.time.end);
    if spans.iter().any(|span| span.thread != spans[0].thread) {
        return Vec::new();
    }
    let gaps: Vec<_> = spans.windows(2).map(|pair| pair[1].time.end - pair[0].time.end).collect();
    let period = if kind == Repeat::Update { period_of(&gaps) } else { 1 };
    // A profile usually stops with a whole iteration, so they are counted from its end.
    let first = spans.len().saturating_sub(1) % period;
    spans.into_iter().skip(first).step_by(period).collect()
}

/// The fewest updates after which the times between them repeat, or 1 if they never do.
fn period_of(gaps: &[Nanos]) -> usize {
    let are_alike = |a: Nanos, b: Nanos| a.max(b).0 as f64 <= a.min(b).0 as f64 * ALIKE;
    let repeats_after = |&period: &usize| {
        let alike = gaps.iter().zip(&gaps[period..]).filter(|&(&a, &b)| are_alike(a, b)).count();
        alike * 4 >= (gaps.len() - period) * 3
    };
    (1..=MOST_UPDATES.min(gaps.len() / 2)).find(repeats_after).unwrap_or(1)
}

fn add_steps(capture: &mut Capture, ends: &[Repeated], kind: Repeat) {
    let mut start = (*capture.extent().start() - capture.base.unwrap_or_default()).min(ends[0].time.start);
    for (number, Repeated { time, thread, .. }) in (0..).zip(ends) {
        capture.steps.push(Step {
            step: Some(number),
            start_ns: start,
            duration_ns: Some(time.end - start),
            thread: *thread,
            detail: Some(words::FULL),
            ..Step::default()
        });
        start = time.end;
    }
    capture.warn(match kind {
        Repeat::Update => "the profile marks no steps, so they are taken to end with the optimizer's updates",
        Repeat::Iteration => "the profile marks no steps, so they are taken from its annotations of iterations",
    });
}

#[cfg(test)]
mod tests {
    use super::*;

    fn period(gaps: &[i64]) -> usize {
        period_of(&gaps.iter().copied().map(Nanos).collect::<Vec<_>>())
    }

    #[test]
    fn two_optimizers_make_one_iteration() {
        assert_eq!(period(&[100, 104, 98, 101, 100]), 1);
        assert_eq!(period(&[100, 5, 104, 5, 98, 5]), 2);
        assert_eq!(period(&[100, 300, 20, 700]), 1);
    }
}
