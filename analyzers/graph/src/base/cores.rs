//! Work on one process that goes side by side when there are cores to spare.

use rayon::slice::ParallelSliceMut;

/// A thread that waits for shared work takes on other tasks meanwhile. So work is shared only where that cannot bring
/// more processes into memory than there are threads, and never under a lock.
#[derive(Clone, Copy, PartialEq)]
pub enum Cores {
    OneEach,
    Spare,
}

impl Cores {
    pub fn for_processes(count: usize) -> Self {
        if count < rayon::current_num_threads() { Self::Spare } else { Self::OneEach }
    }

    /// The sort is stable.
    pub(crate) fn sort_by_key<T: Send, K: Ord>(self, items: &mut [T], key: impl Fn(&T) -> K + Sync) {
        match self {
            Self::OneEach => items.sort_by_key(key),
            Self::Spare => items.par_sort_by_key(key),
        }
    }

    pub fn join<A: Send, B: Send>(self, a: impl FnOnce() -> A + Send, b: impl FnOnce() -> B + Send) -> (A, B) {
        match self {
            Self::OneEach => (a(), b()),
            Self::Spare => rayon::join(a, b),
        }
    }
}
