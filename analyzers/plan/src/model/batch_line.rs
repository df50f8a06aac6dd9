//! A time or a size as a straight line in the samples of a pass, from the few batch sizes that were recorded.

use crate::base::{Bounds, Quantity, log_distance, mean};

/// Sizes closer than this ratio give a slope that is mostly noise.
const DISTINCT: f64 = 1.2;

/// A cost of one pass.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Line<Q> {
    pub base: Q,
    pub per_sample: Q,
    /// The nearest size that was measured, and the one that gave the slope.
    pub anchor: f64,
    pub second: Option<f64>,
}

/// A recorded cost of one pass.
#[derive(Clone, Copy)]
pub(super) struct Point<Q> {
    pub samples: f64,
    pub cost: Q,
}

impl<Q: Quantity> Line<Q> {
    /// Through the two sizes nearest to `samples`, one on each side if there are such. With only one size, the cost is
    /// taken as proportional.
    pub(super) fn near(samples: f64, points: &[Point<Q>]) -> Self {
        let Some(anchor) = nearest(samples, points, |_| true) else { return Self::default() };
        let is_distinct = |size: f64| log_distance(size, anchor.samples) >= DISTINCT.ln();
        let is_on_the_other_side = |size: f64| (size - samples) * (anchor.samples - samples) < 0.0;
        let opposite = nearest(samples, points, |size| is_distinct(size) && is_on_the_other_side(size));
        let second = opposite.or_else(|| nearest(samples, points, is_distinct));

        let proportional = anchor.cost / anchor.samples;
        let mut per_sample = match second {
            Some(second) => ((second.cost - anchor.cost) / (second.samples - anchor.samples)).max(Q::default()),
            None => proportional,
        };
        // A cost that grows faster than the batch must not be followed down to nothing.
        if samples < anchor.samples && opposite.is_none() {
            per_sample = per_sample.min(proportional);
        }
        Self {
            base: anchor.cost - per_sample * anchor.samples,
            per_sample,
            anchor: anchor.samples,
            second: second.map(|second| second.samples),
        }
    }

    pub(crate) fn at(self, samples: f64) -> Q {
        (self.base + self.per_sample * samples).max(Q::default())
    }

    /// The line through the same cost at the anchor, with another base.
    pub(super) fn with_base(self, base: Q) -> Self {
        Self { base, per_sample: (self.at(self.anchor) - base) / self.anchor, ..self }
    }

    /// Work that hardly grew was noise, or too small to fill its device, and will not stay flat.
    pub(super) fn unless_flat(self) -> Self {
        /// Of the cost at the larger size, the share that must depend on the batch.
        const LEAST_GROWTH: f64 = 0.15;
        let larger = self.second.unwrap_or(0.0).max(self.anchor);
        let is_flat = self.per_sample * larger < self.at(larger) * LEAST_GROWTH;
        if is_flat { Self { second: None, ..self.with_base(Q::default()) } } else { self }
    }

    pub(crate) fn without_negative_base(self) -> Self {
        if self.base < Q::default() { self.with_base(Q::default()) } else { self }
    }

    /// The bounds on `at(samples)`, which are the wider the further that is from what was measured.
    pub(crate) fn bounds(self, samples: f64) -> Bounds {
        /// The share of a cost that may not depend on the batch, for all that one size shows.
        const UNSEEN_BASE: f64 = 0.35;
        /// For each doubling away from a measured size.
        const BEND: f64 = 0.1;
        let ratio = samples / self.anchor;
        let bend = 1.0 + BEND * ratio.log2().abs();
        let with_base = if self.second.is_some() { 1.0 } else { (UNSEEN_BASE + (1.0 - UNSEEN_BASE) * ratio) / ratio };
        let proportional = self.at(self.anchor) * ratio;
        let halfway_to_proportional = (proportional.number() / self.at(samples).number().max(1e-9)).sqrt();
        Bounds { low: with_base.min(bend.recip()), high: with_base.max(bend).max(halfway_to_proportional) }
    }
}

/// The wanted size that is nearest to `samples`, with the mean of its costs.
fn nearest<Q: Quantity>(samples: f64, points: &[Point<Q>], is_wanted: impl Fn(f64) -> bool) -> Option<Point<Q>> {
    let sizes = points.iter().map(|point| point.samples).filter(|&size| is_wanted(size));
    let size = sizes.min_by(|&a, &b| log_distance(a, samples).total_cmp(&log_distance(b, samples)))?;
    let costs = points.iter().filter(|point| point.samples == size).map(|point| point.cost);
    Some(Point { samples: size, cost: mean(costs) })
}
