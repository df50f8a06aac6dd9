//! How large and how frequent a difference between ranks must be to count. Shares are of the mean step.

use marey_graph::Peers;

/// The least gain that is reported, where the cost is measured exactly: pauses, input sizes and kernels.
pub(crate) const EXACT: f64 = 0.03;
/// The least gain where the cost differs between healthy ranks too, as the time in a CPU's run queue does.
pub(crate) const NOISY: f64 = 0.10;
/// Cores that are shared with other machines differ in speed by more still, for seconds on end.
pub(crate) const CPU_SPEED: f64 = 0.15;

/// A rank is behind in a step if it loses this share of the median step.
pub(crate) const BEHIND: f64 = 0.05;

/// Fewer steps cannot tell what recurs from what happened once.
pub(crate) const FEWEST_STEPS: usize = 4;

/// A stage that works this many times as long as the others is more than a little uneven.
pub(crate) const UNEVEN_STAGE: f64 = 1.5;

/// The least gain for a fault that shows in the time of the model's work, which is steady only on GPUs.
pub(crate) fn for_model_work(peers: &Peers) -> f64 {
    if peers.has_kernels { EXACT } else { NOISY }
}
