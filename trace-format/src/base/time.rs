//! Times and durations, with the unit and the clock in the type.

use std::iter::Sum;
use std::ops::{Add, AddAssign, Sub};

use serde::{Deserialize, Serialize};

/// A length of time in nanoseconds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Nanos(pub i64);

/// A moment in nanoseconds, on the clock of the process that recorded it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct RankTime(pub i64);

impl Nanos {
    pub const fn from_millis(millis: i64) -> Self {
        Self(millis * 1_000_000)
    }
}

// The arithmetic saturates because these values come from files, which may hold anything.
macro_rules! operator {
    ($trait:ident $method:ident $saturating:ident: $left:ident, $right:ident -> $output:ident) => {
        impl $trait<$right> for $left {
            type Output = $output;
            fn $method(self, other: $right) -> $output {
                $output(self.0.$saturating(other.0))
            }
        }
    };
}
operator!(Add add saturating_add: Nanos, Nanos -> Nanos);
operator!(Sub sub saturating_sub: Nanos, Nanos -> Nanos);
operator!(Add add saturating_add: RankTime, Nanos -> RankTime);
operator!(Sub sub saturating_sub: RankTime, Nanos -> RankTime);
operator!(Sub sub saturating_sub: RankTime, RankTime -> Nanos);

impl AddAssign for Nanos {
    fn add_assign(&mut self, other: Self) {
        *self = *self + other;
    }
}

impl Sum for Nanos {
    fn sum<I: Iterator<Item = Self>>(parts: I) -> Self {
        parts.fold(Self(0), Add::add)
    }
}

impl RankTime {
    /// This machine's, to compare with a running job's heartbeats.
    pub fn wall_clock() -> Self {
        Self(std::time::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos() as i64)
    }
}
