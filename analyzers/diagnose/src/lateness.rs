//! Which ranks the waiting begins with. That is worth saying even where no fix is known.

use std::cmp::Reverse;

use marey_format::internal::Nanos;

use crate::{mean, ratio};

/// The average rank waits for this share of a step, or nobody is called late.
const LONG_WAIT: f64 = 0.1;
/// Each late rank has this share of the blame, and all of them together the second.
const OWN_SHARE: f64 = 0.2;
const JOINT_SHARE: f64 = 0.7;

/// Takes each rank with its blame in a step of this length, and gives the late ones, the most blamed first.
pub fn late_ranks(blames: &[(i32, Nanos)], step: Nanos) -> Vec<i32> {
    let all: Nanos = blames.iter().map(|&(_, blame)| blame).sum();
    // All blame is somebody's waiting, so the two have one mean.
    let average_wait = mean(blames.iter().map(|&(_, blame)| blame));
    let stands_out = |blame: Nanos| ratio(blame, all) >= OWN_SHARE && blame > average_wait;
    let mut late: Vec<_> = blames.iter().copied().filter(|&(_, blame)| stands_out(blame)).collect();
    let theirs = late.iter().map(|&(_, blame)| blame).sum();
    if ratio(average_wait, step) < LONG_WAIT || ratio(theirs, all) < JOINT_SHARE || late.len() * 2 > blames.len() {
        return Vec::new();
    }
    late.sort_by_key(|&(_, blame)| Reverse(blame));
    late.into_iter().map(|(rank, _)| rank).collect()
}
