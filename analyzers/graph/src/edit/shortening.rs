//! Factors on chosen stretches of a host's time.

use std::ops::Range;

use marey_format::internal::RankTime;
use serde::{Deserialize, Serialize};

use crate::base::{Hint, intersection, length};

/// A factor on all that the host does during `time`, apart from waiting.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Shortening {
    pub time: Range<RankTime>,
    pub factor: f64,
}

/// Shortenings that are disjoint and in order.
pub(crate) struct Shortenings {
    disjoint: Vec<Shortening>,
    hint: Hint,
}

impl Shortenings {
    /// Where several overlap, the smallest factor holds, since two fixes cannot both save the same time.
    pub(crate) fn new(all: &[Shortening]) -> Self {
        let mut by_start: Vec<_> = all.iter().collect();
        by_start.sort_by_key(|shortening| shortening.time.start);
        let mut edges: Vec<_> =
            all.iter().flat_map(|shortening| [shortening.time.start, shortening.time.end]).collect();
        // The stable sort makes use of the long stretches that are in order already.
        edges.sort();
        edges.dedup();

        let mut waiting = by_start.into_iter().peekable();
        let mut open = Vec::new();
        let mut disjoint = Vec::new();
        for pair in edges.windows(2) {
            open.extend(std::iter::from_fn(|| waiting.next_if(|next| next.time.start <= pair[0])));
            open.retain(|shortening| shortening.time.end > pair[0]);
            if let Some(factor) = open.iter().map(|shortening| shortening.factor).reduce(f64::min) {
                disjoint.push(Shortening { time: pair[0]..pair[1], factor });
            }
        }
        Self { disjoint, hint: Hint::new() }
    }

    /// The mean factor over `time`.
    #[inline]
    pub(crate) fn factor_on(&self, time: &Range<RankTime>) -> f64 {
        if self.disjoint.is_empty() || time.is_empty() {
            return 1.0;
        }
        let ended = self.hint.partition_point(&self.disjoint, |shortening| shortening.time.end <= time.start);
        let later = &self.disjoint[ended..];
        let mut saved = 0.0;
        for shortening in later.iter().take_while(|shortening| shortening.time.start < time.end) {
            saved += length(&intersection(&shortening.time, time)).0 as f64 * (1.0 - shortening.factor);
        }
        1.0 - saved / length(time).0 as f64
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn time_that_two_shortenings_share_is_saved_once() {
        let shortening = |start, end, factor| Shortening { time: RankTime(start)..RankTime(end), factor };
        let both = Shortenings::new(&[shortening(20, 60, 0.0), shortening(0, 40, 0.5)]);
        assert_eq!(both.factor_on(&(RankTime(0)..RankTime(100))), 0.5);
        assert_eq!(both.factor_on(&(RankTime(60)..RankTime(100))), 1.0);
    }
}
