//! How large and how frequent a difference between ranks must be to count. Shares are of the mean step.
//!
//! A rank is *behind* in a step when it spends more on something than its peers do, by 5% of the median step and at
//! least 0.5 ms. It is reported when its excess in those steps, averaged over all steady steps, and the gain from
//! removing it both reach a share of the mean step:
//!
//! - 3% for loading, GC, more work, stalls that last a quarter of the median step or come in nine steps of ten, GPUs'
//!   kernels, stages and links, a stage with 1.5 times the others' work, and a link that changed with 8 steps on each
//!   side.
//! - 10% for what varies between healthy ranks: contention for a CPU, shorter stalls, and Gloo's other stages and
//!   links. It also holds for pauses of a rank that has no peer, and for the gain from pauses that move between all
//!   ranks.
//! - 15% for other slow work on a CPU.
//!
//! No single step may hold more than two thirds of the excess, so a pause that happened once is no finding. Work,
//! stalls and contention must also be one-sided: the rank may not lead in other steps by more than a quarter of what it
//! lags. A rank that is short of CPU also sleeps on locks, so its stalls are left out while they are under half its
//! queueing. A rank that works longer than its peers may queue longer by the same factor. Stages that all queue for
//! shared cores must differ by a fifth of the step, since that depends on how their turns overlap.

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
