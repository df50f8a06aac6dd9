//! The union of intervals of time.

use std::ops::{Range, Sub};

use marey_format::internal::{Nanos, RankTime};

/// A set of moments on one clock, as disjoint intervals in order. Collecting any intervals gives their union.
#[derive(Clone, Debug, Default)]
pub struct Intervals<T = RankTime>(Vec<Range<T>>);

/// The length of an interval, or zero if it ends before it starts.
#[inline]
pub fn length<T: Copy + Sub<Output = Nanos>>(time: &Range<T>) -> Nanos {
    (time.end - time.start).max(Nanos(0))
}

/// The time that two intervals share. If they share none, it ends before it starts.
#[inline]
pub fn intersection<T: Copy + Ord>(a: &Range<T>, b: &Range<T>) -> Range<T> {
    a.start.max(b.start)..a.end.min(b.end)
}

impl<T: Copy + Ord + Sub<Output = Nanos>> FromIterator<Range<T>> for Intervals<T> {
    fn from_iter<I: IntoIterator<Item = Range<T>>>(times: I) -> Self {
        let mut times: Vec<_> = times.into_iter().filter(|time| !time.is_empty()).collect();
        // The stable sort makes use of the long stretches that are in order already.
        times.sort_by_key(|time| time.start);
        times.dedup_by(|next, kept| extend_over(kept, next, Nanos(0)));
        Self(times)
    }
}

/// Extends `kept` over `next` if no more than `gap` lies between them, and says whether it did.
#[inline]
fn extend_over<T: Copy + Ord + Sub<Output = Nanos>>(kept: &mut Range<T>, next: &Range<T>, gap: Nanos) -> bool {
    let joins = next.start - kept.end <= gap;
    if joins {
        kept.end = kept.end.max(next.end);
    }
    joins
}

impl<T: Copy + Ord + Sub<Output = Nanos>> Intervals<T> {
    /// Adds an interval that starts no earlier than those added before it. An empty one is kept, as a single moment.
    pub fn push(&mut self, time: Range<T>) {
        self.push_bridging(time, Nanos(0));
    }

    /// Like [`Self::push`], but also fills the gap before the interval if that is no longer than `gap`.
    pub fn push_bridging(&mut self, time: Range<T>, gap: Nanos) {
        if !self.0.last_mut().is_some_and(|last| extend_over(last, &time, gap)) {
            self.0.push(time);
        }
    }

    pub fn as_slice(&self) -> &[Range<T>] {
        &self.0
    }

    pub fn iter(&self) -> impl DoubleEndedIterator<Item = Range<T>> + Clone {
        self.0.iter().cloned()
    }

    pub fn total_length(&self) -> Nanos {
        self.0.iter().map(length).sum()
    }

    /// The position of the interval that holds this moment or ends at it.
    pub fn position_at(&self, moment: T) -> Option<usize> {
        let position = self.0.partition_point(|interval| interval.end < moment);
        (self.0.get(position)?.start <= moment).then_some(position)
    }

    /// The parts of the set that lie in `time`, in order.
    pub fn within(&self, time: &Range<T>) -> impl DoubleEndedIterator<Item = Range<T>> {
        let later = &self.0[self.0.partition_point(|interval| interval.end <= time.start)..];
        let overlapping = &later[..later.partition_point(|interval| interval.start < time.end)];
        overlapping.iter().map(move |interval| intersection(interval, time)).filter(|part| !part.is_empty())
    }

    /// How much of `time` is in the set.
    pub fn length_in(&self, time: &Range<T>) -> Nanos {
        self.within(time).map(|part| length(&part)).sum()
    }

    /// The parts of `time` that are not in the set, in order.
    pub fn gaps_in(&self, time: &Range<T>) -> impl Iterator<Item = Range<T>> {
        let mut previous_end = time.start;
        let parts = self.within(time).chain(std::iter::once(time.end..time.end));
        let gaps = parts.map(move |part| std::mem::replace(&mut previous_end, part.end)..part.start);
        gaps.filter(|gap| !gap.is_empty())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn between(start: i64, end: i64) -> Range<RankTime> {
        RankTime(start)..RankTime(end)
    }

    #[test]
    fn a_union_counts_shared_time_once() {
        let times = [between(20, 30), between(0, 5), between(3, 10), between(10, 12), between(15, 15), between(22, 23)];
        let union: Intervals = times.into_iter().collect();
        assert_eq!(union.as_slice(), [between(0, 12), between(20, 30)]);
        assert_eq!(union.total_length(), Nanos(22));
        assert_eq!(union.length_in(&between(10, 25)), Nanos(7));
        assert_eq!(union.gaps_in(&between(10, 40)).collect::<Vec<_>>(), [between(12, 20), between(30, 40)]);
        assert_eq!([12, 13, 20].map(|moment| union.position_at(RankTime(moment))), [Some(0), None, Some(1)]);
    }

    #[test]
    fn only_short_gaps_are_bridged() {
        let mut union = Intervals::default();
        for time in [between(0, 5), between(7, 9), between(12, 13)] {
            union.push_bridging(time, Nanos(2));
        }
        assert_eq!(union.as_slice(), [between(0, 9), between(12, 13)]);
    }
}
