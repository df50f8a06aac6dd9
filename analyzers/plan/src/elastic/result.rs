//! The answer.

use marey_format::internal::Nanos;
use marey_graph::RankNumber;
use serde::Serialize;

#[derive(Debug, Serialize)]
pub struct Elastic {
    pub global_batch: i64,
    /// For the recorded ranks.
    #[serde(flatten)]
    pub plan: Plan,
    pub even_step_ns: Nanos,
    pub periods: Vec<Period>,
    pub resizes: Vec<Resize>,
    pub finish_ns: Option<Nanos>,
    pub assumptions: Vec<String>,
    pub warnings: Vec<String>,
}

/// The global batch, shared among one set of ranks.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Plan {
    /// By rank, with zero for one that is absent or left out.
    pub batch_sizes: Vec<i64>,
    pub accumulation: Vec<i64>,
    pub left_out: Vec<RankNumber>,
    pub predicted_step_ns: Nanos,
    pub ranks: Vec<RankPlan>,
}

#[derive(Clone, Debug, Serialize)]
pub struct RankPlan {
    pub rank: RankNumber,
    pub batch_size: i64,
    /// The passes into which the batch is cut.
    pub accumulation: i64,
    /// The rank's own time in a step, with no waiting or communication.
    pub busy_ns: Nanos,
}

impl Plan {
    /// The ranks are in order.
    pub(super) fn new(ranks: Vec<RankPlan>, predicted_step_ns: Nanos) -> Self {
        let count = ranks.last().map_or(0, |highest| highest.rank.0 as usize + 1);
        let mut batch_sizes = vec![0; count];
        let mut accumulation = vec![0; count];
        let mut left_out = Vec::new();
        for plan in &ranks {
            batch_sizes[plan.rank.0 as usize] = plan.batch_size;
            accumulation[plan.rank.0 as usize] = plan.accumulation;
            if plan.batch_size == 0 {
                left_out.push(plan.rank);
            }
        }
        Self { batch_sizes, accumulation, left_out, predicted_step_ns, ranks }
    }
}

/// From a start or a restart to the next. Times count from now.
#[derive(Debug, Serialize)]
pub struct Period {
    pub start_ns: Nanos,
    pub end_ns: Nanos,
    pub steps: i64,
    #[serde(flatten)]
    pub plan: Plan,
}

/// A change of the ranks at hand, and whether to follow it.
#[derive(Debug, Serialize)]
pub struct Resize {
    pub time_ns: Nanos,
    pub joining: Vec<RankNumber>,
    pub leaving: Vec<RankNumber>,
    /// Whether the plan restarts here.
    pub pays: bool,
    /// How much sooner the job ends with a restart here than without. `None` if it cannot end without.
    pub gain_ns: Option<Nanos>,
}
