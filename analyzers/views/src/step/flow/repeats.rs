//! Finds the stretches of a sequence that are one block over and over.

use std::cmp::Reverse;
use std::ops::Range;

const LONGEST_BLOCK: usize = 512;

#[derive(Debug, PartialEq)]
pub(super) struct Repeat {
    pub start: usize,
    /// The length of the block.
    pub period: usize,
    pub count: usize,
}

/// The repeats are disjoint and in order. Where candidates overlap, the one that saves the most is taken first.
pub(super) fn find_repeats(sequence: &[u64]) -> Vec<Repeat> {
    let mut candidates = periodic_stretches(sequence);
    candidates.sort_by_key(|stretch| (Reverse(stretch.saving()), stretch.period, stretch.range.start));
    let mut is_taken = vec![false; sequence.len()];
    let mut repeats = Vec::new();
    for stretch in candidates {
        for repeat in stretch.free_repeats(&is_taken) {
            is_taken[repeat.start..repeat.end()].fill(true);
            repeats.push(repeat);
        }
    }
    repeats.sort_by_key(|repeat| repeat.start);
    repeats
}

impl Repeat {
    pub(super) fn end(&self) -> usize {
        self.start + self.period * self.count
    }
}

/// A stretch in which each item equals the one that lies a period before it.
struct Periodic {
    range: Range<usize>,
    period: usize,
}

impl Periodic {
    /// How many items fewer there are if the block is shown once.
    fn saving(&self) -> usize {
        (self.range.len() / self.period - 1) * self.period
    }

    /// The repeats in the parts of the stretch that are not yet taken.
    fn free_repeats(&self, is_taken: &[bool]) -> Vec<Repeat> {
        let mut repeats = Vec::new();
        let mut start = self.range.start;
        for free in is_taken[self.range.clone()].split(|&is_taken| is_taken) {
            if free.len() >= 2 * self.period {
                repeats.push(Repeat { start, period: self.period, count: free.len() / self.period });
            }
            start += free.len() + 1;
        }
        repeats
    }
}

/// All stretches that hold their block at least twice, and that cannot be made longer.
fn periodic_stretches(sequence: &[u64]) -> Vec<Periodic> {
    let mut stretches = Vec::new();
    for period in 1..=LONGEST_BLOCK.min(sequence.len() / 2) {
        let last = sequence.len() - period;
        let mut start = 0;
        for position in 0..=last {
            if position < last && sequence[position] == sequence[position + period] {
                continue;
            }
            if position - start >= period {
                stretches.push(Periodic { range: start..position + period, period });
            }
            start = position + 1;
        }
    }
    stretches
}

#[cfg(test)]
mod tests {
    use super::*;

    fn folded(text: &str) -> Vec<String> {
        let repeats = find_repeats(&text.bytes().map(u64::from).collect::<Vec<_>>());
        repeats.iter().map(|repeat| format!("{} x{}", &text[repeat.start..][..repeat.period], repeat.count)).collect()
    }

    #[test]
    fn a_long_repeat_wins_over_the_short_ones_inside_it() {
        assert_eq!(folded("xaabcaabcaabcyzz"), ["aabc x3", "z x2"]);
        assert_eq!(folded("aaaaaa"), ["a x6"]);
        assert!(folded("abcab").is_empty());
    }
}
