//! Finds the stretches of a sequence that are one block over and over.

use std::cmp::Reverse;

const LONGEST_BLOCK: usize = 512;

#[derive(Debug, PartialEq)]
pub(super) struct Repeat {
    pub start: usize,
    pub period: usize,
    pub count: usize,
}

/// Disjoint and in order. Those that save the most are taken first.
pub(super) fn repeats(sequence: &[u64]) -> Vec<Repeat> {
    let mut candidates = Vec::new();
    for period in 1..=LONGEST_BLOCK.min(sequence.len() / 2) {
        let (mut start, last) = (0, sequence.len() - period);
        for at in (0..=last).filter(|&at| at == last || sequence[at] != sequence[at + period]) {
            if at - start >= period {
                candidates.push((start..at + period, period));
            }
            start = at + 1;
        }
    }
    candidates.sort_by_key(|(range, period)| (Reverse((range.len() / period - 1) * period), *period, range.start));
    let (mut is_taken, mut found) = (vec![false; sequence.len()], Vec::new());
    for (range, period) in candidates {
        let (mut start, mut free) = (range.start, Vec::new());
        for stretch in is_taken[range].split(|&taken| taken) {
            free.extend((stretch.len() >= 2 * period).then(|| Repeat { start, period, count: stretch.len() / period }));
            start += stretch.len() + 1;
        }
        free.iter().for_each(|it| is_taken[it.start..it.start + it.period * it.count].fill(true));
        found.extend(free);
    }
    found.sort_by_key(|repeat| repeat.start);
    found
}

#[cfg(test)]
mod tests {
    use super::*;

    fn folded(text: &str) -> Vec<String> {
        let found = repeats(&text.bytes().map(u64::from).collect::<Vec<_>>());
        found.iter().map(|it| format!("{} x{}", &text[it.start..it.start + it.period], it.count)).collect()
    }

    #[test]
    fn a_long_repeat_wins_over_the_short_ones_inside_it() {
        assert_eq!(folded("xaabcaabcaabcyzz"), ["aabc x3", "z x2"]);
        assert_eq!(folded("aaaaaa"), ["a x6"]);
        assert!(folded("abcab").is_empty());
    }
}
