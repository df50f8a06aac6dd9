//! Spreads a track's slices over lanes, since a viewer drops or mangles slices that overlap without nesting.

use std::cmp::Reverse;

use super::canvas::{End, Extent};

/// A slice that never ends holds its lane for good. After this many on a track, they only mark their start.
const MAX_ENDLESS: usize = 32;

/// Each lane is in order of time, the outer slice first. Unless `may_nest`, a lane holds one slice at a time.
pub(super) fn spread<T>(mut slices: Vec<(Extent, T)>, may_nest: bool) -> Vec<Vec<(Extent, T)>> {
    slices.sort_by_key(|(extent, _)| (extent.start, Reverse(extent.last())));
    // With each lane, the ends of the slices that are open in it, innermost last.
    let (mut lanes, mut open, mut endless) = (Vec::new(), Vec::<Vec<i64>>::new(), 0);
    for (mut extent, item) in slices {
        let fits = |ends: &mut Vec<i64>, extent: &Extent| {
            while ends.pop_if(|end| *end <= extent.start).is_some() {}
            let is_moment = extent.last() == extent.start;
            ends.last().is_none_or(|&end| (may_nest || is_moment) && extent.last() <= end)
        };
        if extent.end == End::Never {
            endless += 1;
            extent.end = if endless > MAX_ENDLESS { End::Instant } else { End::Never };
        }
        let lane = open.iter_mut().position(|ends| fits(ends, &extent)).unwrap_or_else(|| {
            lanes.push(Vec::new());
            open.push(Vec::new());
            lanes.len() - 1
        });
        open[lane].push(extent.last());
        lanes[lane].push((extent, item));
    }
    lanes
}
