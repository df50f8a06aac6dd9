//! How far the models may be off, nine times in ten, as a share of the time that each gives.

use crate::base::Bounds;

/// The same job, run again.
pub(crate) const ANOTHER_RUN: f64 = 0.05;
pub(crate) const ANOTHER_GPU: f64 = 0.4;

/// For a transfer among `ranks`, on a link that was measured among `recorded_ranks` or is rated.
///
/// Two GPUs of a node may have a link of their own, and be five times as fast as any larger group.
pub(crate) fn transfer_bounds(recorded_ranks: i64, ranks: i64, is_from_a_pair_of_gpus: bool) -> Bounds {
    const A_LINK: f64 = 0.3;
    const EACH_DOUBLING: f64 = 0.2;
    const WITHOUT_THE_PAIRS_LINK: f64 = 5.5;
    let factor = 1.0 + A_LINK + EACH_DOUBLING * (ranks as f64 / recorded_ranks as f64).log2().abs();
    Bounds {
        low: factor.recip(),
        high: if is_from_a_pair_of_gpus { factor.max(WITHOUT_THE_PAIRS_LINK) } else { factor },
    }
}
