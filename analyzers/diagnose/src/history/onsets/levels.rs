//! Where a series of step times moves to another level and stays there.
//!
//! The series is first cut into too many pieces, so that a level between two equal ones is found too. Neighbours are
//! then joined until every edge that is left can be believed.

use std::ops::Range;

use marey_format::internal::Nanos;
use marey_graph::{median, ratio};

// A level lasts for `FEWEST_STEPS`, and also for `LEAST_SHARE` of the run so far or for `LONG_ENOUGH`.
const FEWEST_STEPS: usize = 20;
const LEAST_SHARE: f64 = 0.05;
const LONG_ENOUGH: Nanos = Nanos::from_millis(600_000);

// Two levels differ by at least `LEAST_CHANGE`, and by at least `TIMES_THE_NOISE` their own noise.
pub(super) const LEAST_CHANGE: f64 = 0.1;
const TIMES_THE_NOISE: f64 = 4.0;

/// Neighbouring steps are alike, so a level's noise is taken from the medians of this many stretches of it.
const STRETCHES: usize = 6;
const MOST_PIECES: usize = 48;

pub(super) fn usual(steps: &[Nanos]) -> Nanos {
    median(steps.iter().copied()).unwrap_or_default()
}

/// Levels are compared by their ratio, so they are logarithms.
fn level(length: Nanos) -> f64 {
    (length.0.max(1) as f64).ln()
}

/// How many steps a level must have, in a run that has so far taken `pace` for each step.
pub(super) fn shortest_level(steps_so_far: usize, pace: Nanos) -> usize {
    let long_enough = (LEAST_SHARE * steps_so_far as f64).min(ratio(LONG_ENOUGH, pace));
    (long_enough.ceil() as usize).max(FEWEST_STEPS)
}

/// The levels, with no gaps or overlaps. Each has at least `shortest` steps, unless there is only one.
pub(super) fn levels(steps: &[Nanos], shortest: usize) -> Vec<Range<usize>> {
    let mut pieces: Vec<_> = cut(steps).into_iter().map(|range| Piece::new(steps, range)).collect();
    // Joining moves an edge's best place, and a moved edge may no longer be believed.
    for _ in 0..2 {
        while let Some(before) = weakest_edge(&pieces, shortest) {
            let after = pieces.remove(before + 1);
            pieces[before] = Piece::new(steps, pieces[before].range.start..after.range.end);
        }
        for after in 1..pieces.len() {
            let edge = sharpest_edge(steps, &pieces[after - 1], &pieces[after]);
            pieces[after - 1] = Piece::new(steps, pieces[after - 1].range.start..edge);
            pieces[after] = Piece::new(steps, edge..pieces[after].range.end);
        }
    }
    pieces.into_iter().map(|piece| piece.range).collect()
}

#[derive(Clone, Copy)]
struct Cut {
    at: usize,
    /// How much it lowers the sum of squares.
    gain: f64,
}

/// Binary segmentation by least squares.
fn cut(steps: &[Nanos]) -> Vec<Range<usize>> {
    let sums = running_sums(steps);
    let with_best_cut = |range: Range<usize>| (best_cut(&sums, &range), range);
    let mut pieces = vec![with_best_cut(0..steps.len())];
    while pieces.len() < MOST_PIECES {
        let cuts = pieces.iter().enumerate().filter_map(|(position, (cut, _))| Some((position, (*cut)?)));
        let Some((position, cut)) = cuts.max_by(|(_, a), (_, b)| a.gain.total_cmp(&b.gain)) else { break };
        let (_, Range { start, end }) = pieces[position];
        pieces.splice(position..=position, [start..cut.at, cut.at..end].map(with_best_cut));
    }
    pieces.into_iter().map(|(_, range)| range).collect()
}

/// The sum of the levels before each step and after the last. A running median of five takes single pauses out first.
fn running_sums(steps: &[Nanos]) -> Vec<f64> {
    let mut sums = vec![0.0];
    for step in 0..steps.len() {
        let around = &steps[step.saturating_sub(2)..(step + 3).min(steps.len())];
        sums.push(sums[step] + level(usual(around)));
    }
    sums
}

fn best_cut(sums: &[f64], &Range { start, end }: &Range<usize>) -> Option<Cut> {
    let cut_at = |at: usize| {
        let left = (at - start) as f64;
        let right = (end - at) as f64;
        let apart = (sums[at] - sums[start]) / left - (sums[end] - sums[at]) / right;
        Cut { at, gain: apart * apart * left * right / (left + right) }
    };
    let places = start + FEWEST_STEPS..(end + 1).saturating_sub(FEWEST_STEPS);
    places.map(cut_at).max_by(|a, b| a.gain.total_cmp(&b.gain))
}

struct Piece {
    range: Range<usize>,
    level: f64,
    /// How far the levels of its stretches are from its own.
    noise: f64,
}

impl Piece {
    fn new(steps: &[Nanos], range: Range<usize>) -> Self {
        let own = &steps[range.clone()];
        let own_level = level(usual(own));
        let stretches = own.chunks(own.len().div_ceil(STRETCHES).max(1));
        let squares: f64 = stretches.map(|stretch| (level(usual(stretch)) - own_level).powi(2)).sum();
        Self { range, level: own_level, noise: (squares / STRETCHES as f64).sqrt() }
    }
}

/// Of the edges that cannot be believed, the one between the nearest levels. It gives the piece before that edge.
fn weakest_edge(pieces: &[Piece], shortest: usize) -> Option<usize> {
    let distance = |before: usize| (pieces[before].level - pieces[before + 1].level).abs();
    let is_believed = |before: usize| {
        let pair = &pieces[before..=before + 1];
        let noise = pair[0].noise.hypot(pair[1].noise) / 2_f64.sqrt();
        pair.iter().all(|piece| piece.range.len() >= shortest)
            && distance(before) >= LEAST_CHANGE.ln_1p().max(TIMES_THE_NOISE * noise)
    };
    let doubtful = (0..pieces.len().saturating_sub(1)).filter(|&before| !is_believed(before));
    doubtful.min_by(|&a, &b| distance(a).total_cmp(&distance(b)))
}

/// The edge between two pieces that leaves the steps nearest to their own side's level.
fn sharpest_edge(steps: &[Nanos], before: &Piece, after: &Piece) -> usize {
    let mut best_edge = before.range.end;
    let mut least_misfit = f64::MAX;
    let mut misfit = 0.0;
    for edge in before.range.start + 1..=after.range.end - FEWEST_STEPS {
        let last_before = level(steps[edge - 1]);
        misfit += (last_before - before.level).abs() - (last_before - after.level).abs();
        if edge >= before.range.start + FEWEST_STEPS && misfit < least_misfit {
            least_misfit = misfit;
            best_edge = edge;
        }
    }
    best_edge
}
