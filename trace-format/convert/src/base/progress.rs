//! How far an import or an export has come.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use marey_format::internal::Interrupt;

use crate::base::error::Error;

const ROWS_PER_REPORT: u64 = 1 << 14;

/// Lets another thread watch an import, and stop it.
pub struct Progress {
    /// Each byte of a file counts twice: when it is read, and when its rows are written.
    total: AtomicU64,
    done: AtomicU64,
    interrupt: Interrupt,
}

impl Default for Progress {
    fn default() -> Self {
        Self::stopped_by(Interrupt::of_this_thread())
    }
}

impl Progress {
    pub fn stopped_by(interrupt: Interrupt) -> Self {
        Self { total: AtomicU64::new(0), done: AtomicU64::new(0), interrupt }
    }

    /// From 0 to 1.
    pub fn fraction(&self) -> f64 {
        (self.done.load(Relaxed) as f64 / self.total.load(Relaxed).max(1) as f64).min(1.0)
    }

    pub(crate) fn check(&self) -> Result<(), Error> {
        if self.interrupt.is_raised() { Err(Error::Cancelled) } else { Ok(()) }
    }

    pub(crate) fn expect(&self, bytes: u64) {
        self.total.fetch_add(2 * bytes, Relaxed);
    }

    pub(crate) fn advance(&self, bytes: u64) {
        self.done.fetch_add(bytes, Relaxed);
    }

    pub(crate) fn meter(&self, bytes: u64, rows: u64) -> Meter<'_> {
        Meter { progress: self, bytes_left: bytes, bytes_per_report: bytes / (rows / ROWS_PER_REPORT + 1), rows: 0 }
    }
}

/// Counts one file's bytes as its rows are written.
pub(crate) struct Meter<'a> {
    progress: &'a Progress,
    bytes_left: u64,
    bytes_per_report: u64,
    rows: u64,
}

impl Meter<'_> {
    #[inline]
    pub(crate) fn tick(&mut self) -> Result<(), Error> {
        self.rows += 1;
        if !self.rows.is_multiple_of(ROWS_PER_REPORT) {
            return Ok(());
        }
        let bytes = self.bytes_per_report.min(self.bytes_left);
        self.bytes_left -= bytes;
        self.progress.advance(bytes);
        self.progress.check()
    }
}

impl Drop for Meter<'_> {
    fn drop(&mut self) {
        self.progress.advance(self.bytes_left);
    }
}
