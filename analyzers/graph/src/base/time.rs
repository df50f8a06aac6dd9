//! Time on the job's clock. Lengths, and times on a process's own clock, are the format's `Nanos` and `RankTime`.

use std::ops::{Add, Sub};

use marey_format::internal::Nanos;
use serde::Serialize;

/// Nanoseconds since the job's first step began, on the lowest rank's clock.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct JobTime(pub i64);

impl Add<Nanos> for JobTime {
    type Output = Self;
    fn add(self, length: Nanos) -> Self {
        Self(self.0.saturating_add(length.0))
    }
}

impl Sub for JobTime {
    type Output = Nanos;
    fn sub(self, earlier: Self) -> Nanos {
        Nanos(self.0.saturating_sub(earlier.0))
    }
}

/// The product, rounded to the nearest nanosecond. A factor of 1 is exact even for lengths that no `f64` can hold.
#[inline]
pub(crate) fn scaled(length: Nanos, factor: f64) -> Nanos {
    if factor == 1.0 {
        return length;
    }
    let exact = length.0 as f64 * factor;
    // `f64::round` is a call into libm, and this runs for every edge.
    Nanos((exact + 0.5_f64.copysign(exact)) as i64)
}
