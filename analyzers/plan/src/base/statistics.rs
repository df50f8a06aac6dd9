//! Averages of times, sizes and plain numbers, and the intervals around an estimate.

use marey_graph::{mean_f64, median_f64};

use super::units::Quantity;

/// Intervals are meant to hold nine times in ten, which is this many standard deviations to each side.
pub(crate) const NINE_IN_TEN: f64 = 1.645;

/// Zero if there are no values.
pub(crate) fn mean<Q: Quantity>(values: impl IntoIterator<Item = Q>) -> Q {
    Q::from_number(mean_f64(values.into_iter().map(Q::number)))
}

/// The middle value, or the mean of the two in the middle. Zero if there are no values.
pub(crate) fn median<Q: Quantity>(values: impl IntoIterator<Item = Q>) -> Q {
    Q::from_number(median_f64(values.into_iter().map(Q::number)))
}

/// A standard deviation around zero that outliers do not move.
pub(crate) fn robust_deviation(deviations: impl IntoIterator<Item = f64>) -> f64 {
    /// For a normal distribution, the standard deviation over the median absolute deviation.
    const TO_STANDARD: f64 = 1.4826;
    TO_STANDARD * median(deviations.into_iter().map(f64::abs))
}

/// How far apart two positive numbers are, as the natural logarithm of the larger over the smaller.
pub(crate) fn log_distance(a: f64, b: f64) -> f64 {
    (a / b).ln().abs()
}

/// Factors on an estimate, between which the truth is likely to lie.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Bounds {
    pub low: f64,
    pub high: f64,
}

impl Bounds {
    pub(crate) const EXACT: Self = Self { low: 1.0, high: 1.0 };

    pub(crate) fn on(self, side: Side) -> f64 {
        match side {
            Side::Low => self.low,
            Side::High => self.high,
        }
    }
}

/// One end of an interval.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Side {
    Low,
    High,
}

impl Side {
    pub(crate) fn sign(self) -> f64 {
        match self {
            Self::Low => -1.0,
            Self::High => 1.0,
        }
    }
}
