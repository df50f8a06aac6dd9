//! The places at which an order of groups is worth cutting, where there are too many to try every pair.
//!
//! A place is an index into the order: the cut lies before that group.

use std::ops::Range;

use super::problem::Problem;

/// How many of the places that were tried, to each side of a cut, the next search around it spans.
const REACH: usize = 2;

pub(super) struct CutPoints {
    /// Where a run may begin, in order, and the order's end.
    allowed: Vec<usize>,
    /// By place, the shares of the groups, of the time and of the memory that lie before it, added up.
    progress: Vec<f64>,
    /// By place, the bytes that a cut there would send.
    crossing_bytes: Vec<f64>,
}

impl CutPoints {
    pub(super) fn new(problem: &Problem, order: &[usize]) -> Self {
        let mut allowed: Vec<_> = (0..order.len()).filter(|&at| problem.goal.can_begin(order[at])).collect();
        allowed.push(order.len());
        Self { allowed, progress: progress(problem, order), crossing_bytes: crossing_bytes(problem, order) }
    }

    pub(super) fn count(&self) -> usize {
        self.allowed.len()
    }

    /// About `most` places over the whole order, with both its ends.
    pub(super) fn spread(&self, most: usize) -> Vec<usize> {
        let end = self.progress.len() - 1;
        sorted([vec![0, end], self.sample(0..end, most)].concat())
    }

    /// About `most` places near the `cuts` that were chosen from those `tried`, and the cuts themselves.
    pub(super) fn around(&self, cuts: &[usize], tried: &[usize], most: usize) -> Vec<usize> {
        let mut places = cuts.to_vec();
        for &cut in cuts {
            let at = tried.partition_point(|&place| place < cut);
            let first = tried[at.saturating_sub(REACH)];
            let last = tried[(at + REACH).min(tried.len() - 1)];
            places.extend(self.sample(first..last + 1, most / cuts.len()));
        }
        sorted(places)
    }

    /// The cheapest place in each of `most` equal parts of a range.
    fn sample(&self, range: Range<usize>, most: usize) -> Vec<usize> {
        let [first, end] = [range.start, range.end].map(|at| self.allowed.partition_point(|&place| place < at));
        let inside = &self.allowed[first..end];
        if inside.len() <= most {
            return inside.to_vec();
        }
        let origin = self.progress[inside[0]];
        let width = (self.progress[inside[inside.len() - 1]] - origin) / most as f64;
        let part_of = |place: usize| ((self.progress[place] - origin) / width) as usize;
        let mut places = Vec::new();
        for part in inside.chunk_by(|&a, &b| part_of(a) == part_of(b)) {
            places.extend(part.iter().min_by(|&&a, &&b| self.crossing_bytes[a].total_cmp(&self.crossing_bytes[b])));
        }
        places
    }
}

fn sorted(mut places: Vec<usize>) -> Vec<usize> {
    places.sort_unstable();
    places.dedup();
    places
}

fn progress(problem: &Problem, order: &[usize]) -> Vec<f64> {
    let costs = |group: usize| {
        let group = &problem.groups[group];
        [1.0, group.time_ns[0], group.resting_bytes + group.activation_bytes]
    };
    let totals: [f64; 3] = std::array::from_fn(|kind| order.iter().map(|&group| costs(group)[kind]).sum());
    let mut progress = vec![0.0];
    for (at, &group) in order.iter().enumerate() {
        let shares = costs(group).into_iter().zip(totals).map(|(own, total)| own / total.max(1.0));
        progress.push(progress[at] + shares.sum::<f64>());
    }
    progress
}

fn crossing_bytes(problem: &Problem, order: &[usize]) -> Vec<f64> {
    let mut place_of = vec![0; order.len()];
    for (at, &group) in order.iter().enumerate() {
        place_of[group] = at;
    }
    let mut bytes = vec![0.0; order.len() + 1];
    for net in &problem.nets {
        let places = net.groups.iter().map(|&group| place_of[group]);
        if let Some((first, last)) = places.clone().min().zip(places.max()) {
            // Whole bytes cancel exactly, so that equal cuts stay equal.
            bytes[first + 1] += net.sent_bytes.round();
            bytes[last + 1] -= net.sent_bytes.round();
        }
    }
    for at in 1..bytes.len() {
        bytes[at] += bytes[at - 1];
    }
    bytes
}
