//! Binary searches that start near the answer. One that starts in the middle of a long list misses the cache.

use std::cell::Cell;

/// Where the last search of one list ended, for searches that come in about the list's order.
pub(crate) struct Hint(Cell<usize>);

impl Hint {
    pub(crate) const fn new() -> Self {
        Self(Cell::new(0))
    }

    #[inline]
    pub(crate) fn partition_point<T>(&self, items: &[T], is_before: impl Fn(&T) -> bool) -> usize {
        self.0.set(partition_near(items, self.0.get(), is_before));
        self.0.get()
    }
}

/// `partition_point`, for a walk that finds its next place near the end of what is left.
pub(crate) fn partition_near_end<T>(items: &[T], is_before: impl Fn(&T) -> bool) -> usize {
    let mut reach = 4;
    while reach < items.len() && !is_before(&items[items.len() - reach]) {
        reach *= 4;
    }
    let first = items.len().saturating_sub(reach);
    first + items[first..].partition_point(is_before)
}

/// `partition_point`, for a place that is likely to be near `guess`.
#[inline]
pub(crate) fn partition_near<T>(items: &[T], guess: usize, is_before: impl Fn(&T) -> bool) -> usize {
    let guess = guess.min(items.len());
    if items.get(guess).is_none_or(|item| !is_before(item)) {
        return partition_near_end(&items[..guess], is_before);
    }
    let later = &items[guess..];
    let mut reach = 4;
    while later.get(reach).is_some_and(&is_before) {
        reach *= 4;
    }
    guess + later[..reach.min(later.len())].partition_point(is_before)
}
