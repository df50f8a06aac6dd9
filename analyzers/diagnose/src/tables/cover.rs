//! Sets of moments, and the division of a stretch of time among them.

use std::ops::Range;

use marey_format::internal::{Nanos, RankTime};

pub(super) type Stretch = Range<RankTime>;

/// `None` for work that never finished, or that ends before it starts.
pub(super) fn stretch(start: RankTime, duration: Option<Nanos>) -> Option<Stretch> {
    duration.filter(|duration| duration.0 >= 0).map(|duration| start..start + duration)
}

pub(super) fn length(time: &Stretch) -> Nanos {
    (time.end - time.start).max(Nanos(0))
}

pub(super) fn common(a: &Stretch, b: &Stretch) -> Stretch {
    a.start.max(b.start)..a.end.min(b.end)
}

/// Disjoint stretches, in order.
#[derive(Clone, Default)]
pub(super) struct Cover(Vec<Stretch>);

impl FromIterator<Stretch> for Cover {
    fn from_iter<I: IntoIterator<Item = Stretch>>(times: I) -> Self {
        let mut times: Vec<_> = times.into_iter().filter(|time| !time.is_empty()).collect();
        times.sort_by_key(|time| time.start);
        times.dedup_by(|next, kept| {
            let joins = next.start <= kept.end;
            if joins {
                kept.end = kept.end.max(next.end);
            }
            joins
        });
        Self(times)
    }
}

impl Cover {
    pub(super) fn within(&self, time: &Stretch) -> impl DoubleEndedIterator<Item = Stretch> {
        let rest = &self.0[self.0.partition_point(|own| own.end <= time.start)..];
        let met = &rest[..rest.partition_point(|own| own.start < time.end)];
        met.iter().map(move |own| common(own, time)).filter(|part| !part.is_empty())
    }

    pub(super) fn length_in(&self, time: &Stretch) -> Nanos {
        self.within(time).map(|part| length(&part)).sum()
    }

    pub(super) fn gaps_in(&self, time: &Stretch) -> impl Iterator<Item = Stretch> {
        let mut edge = time.start;
        let parts = self.within(time).chain(std::iter::once(time.end..time.end));
        parts.map(move |part| std::mem::replace(&mut edge, part.end)..part.start).filter(|gap| !gap.is_empty())
    }
}

/// Claims on time, in which the earlier wins. Each cover includes those before it.
#[derive(Default)]
pub(super) struct Claims(Vec<(&'static str, Cover)>);

impl Claims {
    pub(super) fn add(&mut self, claimant: &'static str, times: impl IntoIterator<Item = Stretch>) {
        let earlier = self.0.last().into_iter().flat_map(|(_, cover)| cover.0.iter().cloned());
        self.0.push((claimant, earlier.chain(times).collect()));
    }

    /// Each claimant's part, and what is left for `rest`. Parts of no length are left out.
    pub(super) fn divide(&self, time: &Stretch, rest: &'static str) -> impl Iterator<Item = (&'static str, Nanos)> {
        let totals = self.0.iter().map(|(claimant, cover)| (*claimant, cover.length_in(time)));
        let mut given = Nanos(0);
        let parts = totals.chain([(rest, length(time))]);
        parts.map(move |(who, total)| (who, total - std::mem::replace(&mut given, total))).filter(|part| part.1.0 > 0)
    }
}
