//! Times, sizes and rates that a model computes with, and that are therefore fractional.
//!
//! A trace and a replay count whole [`Nanos`]. A [`Time`] is rounded to those where it enters a replay or a result.

use std::cmp::Ordering;
use std::iter::Sum;
use std::ops::{Add, AddAssign, Div, Mul, MulAssign, Sub, SubAssign};

use marey_format::internal::Nanos;
use serde::{Deserialize, Serialize};

/// A number with a unit, or with none, for the statistics and fits that work on any.
pub(crate) trait Quantity:
    Copy
    + Default
    + PartialOrd
    + Add<Output = Self>
    + Sub<Output = Self>
    + Mul<f64, Output = Self>
    + Div<f64, Output = Self>
{
    fn from_number(number: f64) -> Self;
    fn number(self) -> f64;

    fn max(self, other: Self) -> Self {
        Self::from_number(self.number().max(other.number()))
    }

    fn min(self, other: Self) -> Self {
        Self::from_number(self.number().min(other.number()))
    }
}

impl Quantity for f64 {
    fn from_number(number: f64) -> Self {
        number
    }

    fn number(self) -> f64 {
        self
    }
}

/// Declares a unit that adds to itself, is scaled by plain numbers, and gives a plain number when divided by itself.
macro_rules! unit {
    ($(#[$doc:meta])* $name:ident) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, PartialOrd, Serialize, Deserialize)]
        pub struct $name(pub f64);

        impl $name {
            pub const ZERO: Self = Self(0.0);

            pub fn max(self, other: Self) -> Self {
                Self(self.0.max(other.0))
            }

            pub fn min(self, other: Self) -> Self {
                Self(self.0.min(other.0))
            }

            pub fn total_cmp(&self, other: &Self) -> Ordering {
                self.0.total_cmp(&other.0)
            }
        }

        impl Quantity for $name {
            fn from_number(number: f64) -> Self {
                Self(number)
            }

            fn number(self) -> f64 {
                self.0
            }
        }

        impl Sum for $name {
            fn sum<I: Iterator<Item = Self>>(parts: I) -> Self {
                Self(parts.map(|part| part.0).sum())
            }
        }

        impl Div for $name {
            type Output = f64;
            fn div(self, other: Self) -> f64 {
                self.0 / other.0
            }
        }

        impl Mul<f64> for $name {
            type Output = Self;
            fn mul(self, factor: f64) -> Self {
                Self(self.0 * factor)
            }
        }

        impl Div<f64> for $name {
            type Output = Self;
            fn div(self, divisor: f64) -> Self {
                Self(self.0 / divisor)
            }
        }

        impl AddAssign for $name {
            fn add_assign(&mut self, other: Self) {
                self.0 += other.0;
            }
        }

        impl SubAssign for $name {
            fn sub_assign(&mut self, other: Self) {
                self.0 -= other.0;
            }
        }

        impl MulAssign<f64> for $name {
            fn mul_assign(&mut self, factor: f64) {
                self.0 *= factor;
            }
        }

        operator!(Add add: $name, $name -> $name);
        operator!(Sub sub: $name, $name -> $name);
    };
}

macro_rules! operator {
    ($trait:ident $method:ident: $left:ident, $right:ident -> $output:ident) => {
        impl $trait<$right> for $left {
            type Output = $output;
            fn $method(self, other: $right) -> $output {
                $output(self.0.$method(other.0))
            }
        }
    };
}

unit! {
    /// A length of time in nanoseconds.
    Time
}
unit! {
    /// A size in memory or on a link.
    Bytes
}
unit! {
    /// Bytes a second.
    Rate
}
unit! {
    /// Nanoseconds for each byte: the inverse of a [`Rate`], which is zero for a link that costs nothing.
    TimePerByte
}
operator!(Mul mul: Bytes, TimePerByte -> Time);
operator!(Div div: Time, Bytes -> TimePerByte);

const NS_PER_SECOND: f64 = 1e9;

impl Time {
    /// The least that a time is taken as where something is divided by it.
    pub const NANOSECOND: Self = Self(1.0);

    pub fn from_seconds(seconds: f64) -> Self {
        Self(seconds * NS_PER_SECOND)
    }

    pub fn rounded(self) -> Nanos {
        Nanos(self.0.round() as i64)
    }

    /// A recorded length as a divisor, which is never zero.
    pub fn at_least_one(length: Nanos) -> Self {
        Self(length.0.max(1) as f64)
    }
}

impl From<Nanos> for Time {
    fn from(length: Nanos) -> Self {
        Self(length.0 as f64)
    }
}

impl Bytes {
    /// The least that a size is taken as where something is divided by it.
    pub const ONE: Self = Self(1.0);
    pub const UNLIMITED: Self = Self(f64::INFINITY);

    /// Rounds towards zero.
    pub fn whole(self) -> i64 {
        self.0 as i64
    }

    pub fn in_words(self) -> String {
        marey_text::bytes(self.whole())
    }
}

impl From<i64> for Bytes {
    fn from(count: i64) -> Self {
        Self(count as f64)
    }
}

impl From<u64> for Bytes {
    fn from(count: u64) -> Self {
        Self(count as f64)
    }
}

impl Rate {
    pub fn time_per_byte(self) -> TimePerByte {
        TimePerByte(NS_PER_SECOND / self.0)
    }

    pub fn time_for(self, bytes: Bytes) -> Time {
        Time::from_seconds(bytes.0 / self.0)
    }

    pub fn in_words(self) -> String {
        marey_text::rate(self.0)
    }
}

impl TimePerByte {
    pub fn rate(self) -> Rate {
        Rate(NS_PER_SECOND / self.0)
    }
}
