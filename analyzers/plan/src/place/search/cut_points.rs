//! The places at which an order of groups is worth cutting, where there are too many to try every pair.
//!
//! A place is an index into the order: the cut lies before that group.

use std::ops::Range;

use typed_index_collections::{TiVec, ti_vec};

use crate::base::{Bytes, Time};
use crate::place::problem::{GroupId, Problem};

/// How many of the places that were tried, to each side of a cut, the next search around it spans.
const REACH: usize = 2;

pub(super) struct CutPoints {
    /// Where a run may begin, in order, and the order's end.
    allowed: Vec<usize>,
    /// By place, the shares of the groups, of the time and of the memory that lie before it, added up.
    progress: Vec<f64>,
    /// By place, the bytes that a cut there would send.
    crossing: Vec<Bytes>,
}

impl CutPoints {
    pub(super) fn new(problem: &Problem, order: &[GroupId]) -> Self {
        let mut allowed: Vec<_> = (0..order.len()).filter(|&place| problem.can_begin(order[place])).collect();
        allowed.push(order.len());
        Self { allowed, progress: progress(problem, order), crossing: crossing_bytes(problem, order) }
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
        let first = self.allowed.partition_point(|&place| place < range.start);
        let end = self.allowed.partition_point(|&place| place < range.end);
        let inside = &self.allowed[first..end];
        if inside.len() <= most {
            return inside.to_vec();
        }
        let origin = self.progress[inside[0]];
        let width = (self.progress[inside[inside.len() - 1]] - origin) / most as f64;
        let part_of = |place: usize| ((self.progress[place] - origin) / width) as usize;
        let mut places = Vec::new();
        for part in inside.chunk_by(|&a, &b| part_of(a) == part_of(b)) {
            places.extend(part.iter().min_by(|&&a, &&b| self.crossing[a].total_cmp(&self.crossing[b])));
        }
        places
    }
}

fn sorted(mut places: Vec<usize>) -> Vec<usize> {
    places.sort_unstable();
    places.dedup();
    places
}

fn progress(problem: &Problem, order: &[GroupId]) -> Vec<f64> {
    let time = |group: &GroupId| problem.groups[*group].times.on_gpu;
    let memory = |group: &GroupId| problem.groups[*group].resting + problem.groups[*group].activations;
    let all_time = order.iter().map(time).sum::<Time>().max(Time::NANOSECOND);
    let all_memory = order.iter().map(memory).sum::<Bytes>().max(Bytes::ONE);
    let mut progress = vec![0.0];
    for (place, group) in order.iter().enumerate() {
        let shares = 1.0 / order.len() as f64 + time(group) / all_time + memory(group) / all_memory;
        progress.push(progress[place] + shares);
    }
    progress
}

fn crossing_bytes(problem: &Problem, order: &[GroupId]) -> Vec<Bytes> {
    let mut place_of: TiVec<GroupId, usize> = ti_vec![0; order.len()];
    for (place, &group) in order.iter().enumerate() {
        place_of[group] = place;
    }
    // First the change at each place, and then the running total.
    let mut crossing = vec![Bytes::ZERO; order.len() + 1];
    for net in &problem.nets {
        let places = net.groups.iter().map(|&group| place_of[group]);
        if let Some((first, last)) = places.clone().min().zip(places.max()) {
            // Whole bytes cancel exactly, so that equal cuts stay equal.
            let sent = Bytes(net.sent.0.round());
            crossing[first + 1] += sent;
            crossing[last + 1] -= sent;
        }
    }
    for place in 1..crossing.len() {
        crossing[place] = crossing[place] + crossing[place - 1];
    }
    crossing
}
