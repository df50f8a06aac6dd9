//! What a table sums, and the sums that several tables have.

use marey_format::internal::Nanos;
use marey_graph::median;

use crate::tables::result::{Column, Value};

/// The figures of one row, while they are being summed.
pub(crate) trait Figures: Default + Send {
    const COLUMNS: &[Column];

    /// Adds the same row of another recording.
    fn merge(&mut self, other: Self);

    /// One for each of the [`Self::COLUMNS`].
    fn values(self) -> Vec<Value>;
}

/// Values that are all kept, so that their median is exact.
#[derive(Default)]
pub(crate) struct Sample<T = Nanos>(Vec<T>);

impl<T: Ord + Copy + std::iter::Sum> Sample<T> {
    pub(crate) fn push(&mut self, value: T) {
        self.0.push(value);
    }

    pub(crate) fn merge(&mut self, mut other: Self) {
        self.0.append(&mut other.0);
    }

    pub(crate) fn count(&self) -> usize {
        self.0.len()
    }

    pub(crate) fn total(&self) -> T {
        self.0.iter().copied().sum()
    }

    pub(crate) fn min(&self) -> Option<T> {
        self.0.iter().copied().min()
    }

    pub(crate) fn median(&self) -> Option<T> {
        median(self.0.iter().copied())
    }

    pub(crate) fn max(&self) -> Option<T> {
        self.0.iter().copied().max()
    }
}

/// An amount, such as bytes or FLOPs, and the time that it took.
#[derive(Clone, Copy, Default)]
pub(crate) struct Throughput {
    pub amount: f64,
    pub time: Nanos,
}

impl Throughput {
    /// Leaves out an amount that took no time, which has no rate.
    pub(crate) fn merge(&mut self, other: Self) {
        if other.time > Nanos(0) {
            self.amount += other.amount;
            self.time += other.time;
        }
    }

    /// `None` if no time passed.
    pub(crate) fn per_second(self) -> Option<f64> {
        if self.time > Nanos(0) { Some(self.amount * 1e9 / self.time.0 as f64) } else { None }
    }
}

/// A sum of sizes, which is unknown if any of them is.
#[derive(Clone, Copy, Default)]
pub(crate) struct ByteCount {
    known: i64,
    lacks_a_size: bool,
}

impl ByteCount {
    pub(crate) fn add(&mut self, bytes: Option<i64>) {
        match bytes {
            Some(bytes) => self.known = self.known.saturating_add(bytes),
            None => self.lacks_a_size = true,
        }
    }

    pub(crate) fn total(self) -> Option<i64> {
        if self.lacks_a_size { None } else { Some(self.known) }
    }
}
