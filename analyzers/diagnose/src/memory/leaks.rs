//! The lines that make the tensors which pile up.

use std::collections::BTreeMap;

use super::origins::Traced;
use super::result::{Leak, Site};
use super::timeline::{Block, Timeline};

/// The first steps of a run make what the job keeps on purpose.
const WARM_UP_STEPS: i64 = 2;
/// A line with less than this share of the growth is not named.
const LEAST_SHARE: f64 = 0.1;
/// The C library rounds the size of a freed block up, to a page at most.
const ROUNDING_BYTES: i64 = 4096;

/// How many of a timeline's steps can show a leak that began in `first_step`.
pub(super) fn telling_steps(timeline: &Timeline, first_step: i64, run_start: i64) -> std::ops::Range<i64> {
    let steps = timeline.steps();
    // A growth is looked for after warm-up, so one that is found from there on may have begun earlier.
    let is_from_the_start = first_step <= run_start.saturating_add(2 * WARM_UP_STEPS);
    let earliest = if is_from_the_start { run_start.saturating_add(WARM_UP_STEPS) } else { first_step };
    steps.start.max(earliest)..steps.end
}

/// The largest first. `steps` must not be empty.
pub(super) fn find_leaks(traced: &Traced, mut steps: std::ops::Range<i64>, bytes_per_step: f64) -> Vec<Leak> {
    let timeline = traced.timeline;
    let step_of = |moment: usize| timeline.events[moment].step;
    // What the last step made may only be waiting for the next to replace it.
    let has_later_step = steps.end - steps.start > 1;
    steps.end -= i64::from(has_later_step);
    // Where there is no next step, a block is taken to replace an older one of its size that was freed.
    let is_replaced = |block: &&Block| block.is_older() && !timeline.is_never_freed(block) && !has_later_step;
    let mut replaced: Vec<_> = timeline.blocks.iter().filter(is_replaced).map(|block| block.bytes).collect();
    replaced.sort_unstable();

    let mut by_site = BTreeMap::<Site, i64>::new();
    for (position, block) in timeline.blocks.iter().enumerate() {
        let is_kept = !block.is_older() && timeline.is_never_freed(block) && block.category.is_none();
        if !is_kept || !steps.contains(&step_of(block.life.start)) {
            continue;
        }
        let alike = replaced.partition_point(|&bytes| bytes < block.bytes);
        if replaced.get(alike).is_some_and(|bytes| bytes - block.bytes <= ROUNDING_BYTES) {
            replaced.remove(alike);
        } else if let Some(site) = traced.site(position) {
            *by_site.entry(site).or_default() += block.bytes;
        }
    }
    let step_count = (steps.end - steps.start) as f64;
    let leak = |(site, bytes): (Site, i64)| Leak { site, bytes_per_step: bytes as f64 / step_count };
    let mut leaks: Vec<_> = by_site.into_iter().map(leak).collect();
    leaks.retain(|leak| leak.bytes_per_step >= bytes_per_step * LEAST_SHARE);
    leaks.sort_by(|a, b| b.bytes_per_step.total_cmp(&a.bytes_per_step));
    leaks
}
