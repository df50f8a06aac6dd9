//! How much of an import's rows may stay in memory.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

/// The bytes that are left. Clones draw on the same ones, and by default there are none.
#[derive(Clone, Default)]
pub(crate) struct Budget(Arc<AtomicU64>);

impl Budget {
    pub(crate) fn of(bytes: u64) -> Self {
        Self(Arc::new(AtomicU64::new(bytes)))
    }

    /// Whether so many bytes were left. Once some do not fit, none are.
    pub(crate) fn take(&self, bytes: u64) -> bool {
        let before = self.0.fetch_update(Relaxed, Relaxed, |left| Some(left.saturating_sub(bytes)));
        before.is_ok_and(|left| bytes < left)
    }
}
