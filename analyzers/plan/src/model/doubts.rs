//! How far the models may be off, nine times in ten, as a share of the time that each gives.

/// The same job, run again.
pub(crate) const ANOTHER_RUN: f64 = 0.05;
pub(crate) const ANOTHER_GPU: f64 = 0.4;

/// For a transfer among `ranks`, on a link that was measured among `recorded_ranks` or is rated.
pub(crate) fn transfer_doubt(recorded_ranks: i64, ranks: i64) -> f64 {
    const A_LINK: f64 = 0.15;
    const EACH_DOUBLING: f64 = 0.3;
    A_LINK + EACH_DOUBLING * (ranks as f64 / recorded_ranks as f64).log2().abs()
}
