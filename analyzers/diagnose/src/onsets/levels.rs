//! Where a series of step times moves to another level and stays there.
//!
//! The series is first cut into too many pieces, so that a level between two equal ones is found too. Neighbours are then
//! joined until every edge that is left can be believed.

use std::ops::Range;

use marey_format::internal::Nanos;
use marey_graph::median;

use crate::ratio;

/// A level lasts for this many steps, and also for this share of the run so far, or this long.
const FEWEST_STEPS: usize = 20;
const LEAST_SHARE: f64 = 0.05;
const LONG_ENOUGH: Nanos = Nanos::from_millis(600_000);
pub(super) const LEAST_CHANGE: f64 = 0.1;
/// Neighbouring steps are alike, so a level's own wandering is taken from the medians of this many stretches of it.
const STRETCHES: usize = 6;
const TIMES_THE_WANDERING: f64 = 4.0;
const MOST_PIECES: usize = 48;

pub(super) fn usual(steps: &[Nanos]) -> Nanos {
    median(steps.iter().copied()).unwrap_or_default()
}

fn level(length: Nanos) -> f64 {
    (length.0.max(1) as f64).ln()
}

/// In steps, after so many at this pace.
pub(super) fn shortest_level(steps_so_far: usize, pace: Nanos) -> usize {
    let long_enough = (LEAST_SHARE * steps_so_far as f64).min(ratio(LONG_ENOUGH, pace));
    (long_enough.ceil() as usize).max(FEWEST_STEPS)
}

/// The levels that tile the series. Each has at least `shortest` steps, unless there is only one.
pub(super) fn levels(steps: &[Nanos], shortest: usize) -> Vec<Range<usize>> {
    let mut pieces: Vec<_> = cut(steps).into_iter().map(|range| Piece::of(steps, range)).collect();
    // Joining moves an edge's best place, and a moved edge may no longer be believed.
    for _ in 0..2 {
        while let Some(at) = weakest_edge(&pieces, shortest) {
            let later = pieces.remove(at + 1);
            pieces[at] = Piece::of(steps, pieces[at].range.start..later.range.end);
        }
        for at in 1..pieces.len() {
            let (start, edge, end) =
                (pieces[at - 1].range.start, sharpen(steps, &pieces[at - 1], &pieces[at]), pieces[at].range.end);
            (pieces[at - 1], pieces[at]) = (Piece::of(steps, start..edge), Piece::of(steps, edge..end));
        }
    }
    pieces.into_iter().map(|piece| piece.range).collect()
}

/// Binary segmentation by least squares, after a running median has taken the single pauses out.
fn cut(steps: &[Nanos]) -> Vec<Range<usize>> {
    let smooth = (0..steps.len()).map(|at| level(usual(&steps[at.saturating_sub(2)..(at + 3).min(steps.len())])));
    let sums: Vec<_> =
        [0.0].into_iter().chain(smooth.scan(0.0, |sum, value| Some(*sum + value).inspect(|&it| *sum = it))).collect();
    let best_cut = |&Range { start, end }: &Range<usize>| {
        let gain = |at: usize| {
            let (left, right) = ((at - start) as f64, (end - at) as f64);
            let apart = (sums[at] - sums[start]) / left - (sums[end] - sums[at]) / right;
            (apart * apart * left * right / (left + right), at)
        };
        (start + FEWEST_STEPS..(end + 1).saturating_sub(FEWEST_STEPS)).map(gain).max_by(|a, b| a.0.total_cmp(&b.0))
    };
    let mut pieces = vec![(0..steps.len(), best_cut(&(0..steps.len())))];
    while pieces.len() < MOST_PIECES {
        let cuts = pieces.iter().enumerate().filter_map(|(index, (_, cut))| Some((index, (*cut)?)));
        let Some((index, (_, at))) = cuts.max_by(|a, b| a.1.0.total_cmp(&b.1.0)) else { break };
        let Range { start, end } = pieces[index].0;
        pieces.splice(index..=index, [start..at, at..end].map(|half| (half.clone(), best_cut(&half))));
    }
    pieces.into_iter().map(|(range, _)| range).collect()
}

struct Piece {
    range: Range<usize>,
    level: f64,
    wandering: f64,
}

impl Piece {
    fn of(steps: &[Nanos], range: Range<usize>) -> Self {
        let (own, middle) = (&steps[range.clone()], usual(&steps[range.clone()]));
        let stretches = own
            .chunks(own.len().div_ceil(STRETCHES).max(1))
            .map(|stretch| (level(usual(stretch)) - level(middle)).powi(2));
        Self { level: level(middle), wandering: (stretches.sum::<f64>() / STRETCHES as f64).sqrt(), range }
    }
}

/// Of those that cannot be believed, the one between the nearest levels.
fn weakest_edge(pieces: &[Piece], shortest: usize) -> Option<usize> {
    let doubtful = pieces.windows(2).enumerate().filter_map(|(at, pair)| {
        let (apart, wandering) =
            ((pair[0].level - pair[1].level).abs(), pair[0].wandering.hypot(pair[1].wandering) / 2_f64.sqrt());
        let is_believed = pair.iter().all(|piece| piece.range.len() >= shortest)
            && apart >= LEAST_CHANGE.ln_1p().max(TIMES_THE_WANDERING * wandering);
        (!is_believed).then_some((apart, at))
    });
    doubtful.min_by(|a, b| a.0.total_cmp(&b.0)).map(|(_, at)| at)
}

/// The edge that leaves the steps nearest to their own side's level.
fn sharpen(steps: &[Nanos], before: &Piece, after: &Piece) -> usize {
    let (mut cost, mut best) = (0.0, (f64::MAX, before.range.end));
    for (at, &step) in steps.iter().enumerate().take(after.range.end - FEWEST_STEPS).skip(before.range.start) {
        cost += (level(step) - before.level).abs() - (level(step) - after.level).abs();
        if at + 1 >= before.range.start + FEWEST_STEPS && cost < best.0 {
            best = (cost, at + 1);
        }
    }
    best.1
}
