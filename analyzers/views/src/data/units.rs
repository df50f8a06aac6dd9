//! The numbers and names in the page's data.

use marey_graph::index_types;

const LONGEST_TEXT: usize = 20_000;

/// A length, or a time since the step began, in units of the step's `tick_ns`. Digits finer than anyone can zoom would
/// only make the file large.
pub(crate) type Ticks = i64;

index_types! {
    /// One of a step's `texts`.
    #[cfg_attr(test, derive(ts_rs::TS))]
    pub(crate) struct TextIndex;
    /// One of a step's `bands`.
    #[cfg_attr(test, derive(ts_rs::TS))]
    pub(crate) struct BandIndex;
    /// One of a step's `rows`.
    #[cfg_attr(test, derive(ts_rs::TS))]
    pub(crate) struct RowIndex;
    /// One of a row's `cells`.
    #[cfg_attr(test, derive(ts_rs::TS))]
    pub(crate) struct CellIndex;
    /// One of the operations in a step's flow, counted through all of its lanes.
    #[cfg_attr(test, derive(ts_rs::TS))]
    pub(crate) struct LeafIndex;
}

/// The names of templated kernels run to thousands of characters, and are kept whole. This bounds a damaged one.
pub(crate) fn shortened(name: &str) -> &str {
    match name.char_indices().nth(LONGEST_TEXT) {
        Some((end, _)) => &name[..end],
        None => name,
    }
}
