//! The GPUs at hand, the jobs that want them, and how well any assignment serves those jobs.
//!
//! A GPU has two *slots*, each for one worker of one job.

use marey_graph::index_types;
use typed_index_collections::{TiVec, ti_vec};

use crate::base::Score;

/// What the speed of two workers that cannot share a GPU is taken as, so that a walk can pass through such a state.
const SPEED_IF_UNFIT: f64 = 0.5;

pub(super) struct Problem {
    pub nodes: usize,
    pub gpus_per_node: usize,
    pub tenants: TiVec<TenantId, Tenant>,
    pub speeds: PairSpeeds,
    /// No job may be slowed to less than this.
    pub least_speed: f64,
}

/// A job that is to be given GPUs.
pub(super) struct Tenant {
    pub workers: usize,
    /// What the step grows by, as a share of itself, if the workers are on several nodes.
    pub spread_cost: f64,
}

index_types! {
    pub(super) struct TenantId;
    pub(super) struct Slot;
    pub(super) struct NodeId;
}

/// By job and partner. `None` if the two cannot share.
pub(super) type PairSpeeds = TiVec<TenantId, TiVec<TenantId, Option<f64>>>;

/// The job whose worker has each slot.
pub(super) type Assignment = TiVec<Slot, Option<TenantId>>;

impl Slot {
    /// GPUs are counted through all nodes.
    pub(super) fn on_gpu(gpu: usize) -> [Self; 2] {
        [Self::from(2 * gpu), Self::from(2 * gpu + 1)]
    }

    pub(super) fn gpu(self) -> usize {
        self.get() / 2
    }

    /// The other slot of the same GPU.
    pub(super) fn neighbour(self) -> Self {
        Self::from(self.get() ^ 1)
    }
}

/// What an assignment comes to.
pub(super) struct Outcome {
    /// `None` for a job that waits.
    pub speeds: TiVec<TenantId, Option<f64>>,
    pub broken_limits: usize,
}

/// What a job's slots so far say of it.
#[derive(Clone, Copy)]
struct Standing {
    slowest: f64,
    first_node: NodeId,
    is_spread: bool,
}

impl Problem {
    pub(super) fn gpus(&self) -> usize {
        self.nodes * self.gpus_per_node
    }

    pub(super) fn node_of(&self, slot: Slot) -> NodeId {
        NodeId::from(slot.gpu() / self.gpus_per_node)
    }

    pub(super) fn nothing_assigned(&self) -> Assignment {
        ti_vec![None; 2 * self.gpus()]
    }

    /// Workers wait for each other, so a job has the speed of its slowest.
    pub(super) fn outcome(&self, assignment: &Assignment) -> Outcome {
        let mut standings: TiVec<TenantId, Option<Standing>> = ti_vec![None; self.tenants.len()];
        let mut broken_limits = 0;
        for (slot, &job) in assignment.iter_enumerated() {
            let Some(job) = job else { continue };
            let speed = match assignment[slot.neighbour()] {
                None => Some(1.0),
                Some(partner) if partner == job => None,
                Some(partner) => self.speeds[job][partner],
            };
            broken_limits += usize::from(speed.is_none());
            let node = self.node_of(slot);
            let standing =
                standings[job].get_or_insert(Standing { slowest: f64::MAX, first_node: node, is_spread: false });
            standing.slowest = standing.slowest.min(speed.unwrap_or(SPEED_IF_UNFIT));
            standing.is_spread |= node != standing.first_node;
        }
        let with_network = |(standing, tenant): (Option<Standing>, &Tenant)| {
            let Standing { slowest, is_spread, .. } = standing?;
            Some(if is_spread { (slowest.recip() + tenant.spread_cost).recip() } else { slowest })
        };
        let speeds: TiVec<_, _> = standings.into_iter().zip(&self.tenants).map(with_network).collect();
        broken_limits += speeds.iter().flatten().filter(|&&speed| speed < self.least_speed - 1e-12).count();
        Outcome { speeds, broken_limits }
    }

    /// In GPUs' worth of work.
    pub(super) fn total_speed(&self, outcome: &Outcome) -> f64 {
        let jobs = outcome.speeds.iter().zip(&self.tenants);
        jobs.filter_map(|(&speed, tenant)| Some(speed? * tenant.workers as f64)).sum()
    }

    /// Waiting is the worst slowdown of all, so as many jobs as possible run. Only a broken limit is worse.
    pub(super) fn score(&self, assignment: &Assignment) -> Score {
        let outcome = self.outcome(assignment);
        let broken = outcome.broken_limits as f64;
        let waiting = outcome.speeds.iter().filter(|speed| speed.is_none()).count() as f64;
        let cost = -self.total_speed(&outcome);
        Score { excess: broken * 1e6 + waiting, cost, energy: cost + waiting + 1.5 * broken }
    }
}
