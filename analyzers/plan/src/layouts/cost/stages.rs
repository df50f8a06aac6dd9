//! A candidate's units, as its pipeline shares them out. A job with no pipeline has one stage.

use super::device::Device;
use super::passes::{Resizer, UnitCost};
use crate::layouts::candidate::Candidate;
use crate::layouts::machines::Machines;
use crate::layouts::workload::{Weights, Workload};

pub(crate) struct Stages<'a> {
    pub(super) workload: &'a Workload,
    pub(super) candidate: &'a Candidate,
    pub(super) machines: &'a Machines,
    pub(super) device: &'a Device,
    /// Stage `s` is on the pipeline's rank `s % pipeline`.
    pub(super) stages: Vec<Vec<UnitCost>>,
    /// What a rank holds of the weights that the first and the last stage share.
    pub(super) tied: Weights,
}

impl<'a> Stages<'a> {
    pub(crate) fn new(
        workload: &'a Workload,
        candidate: &'a Candidate,
        machines: &'a Machines,
        device: &'a Device,
    ) -> Self {
        let resizer = Resizer::new(workload, candidate, machines, device);
        let blocks: Vec<_> = workload.blocks.iter().map(|block| resizer.cost(block, true)).collect();
        let mut stages = Vec::new();
        for range in candidate.stage_blocks(workload.block_count) {
            stages.push(range.map(|block| blocks[block % blocks.len()]).collect::<Vec<_>>());
        }

        let tied = workload.tied.times(resizer.split_share());
        let mut after = resizer.cost_with_loss(&workload.after);
        if candidate.degrees.pipeline == 1 {
            after.weights += tied.times(-1.0);
        }
        let last = stages.len() - 1;
        stages[0].insert(0, resizer.cost(&workload.before, false));
        stages[last].push(after);
        Self { workload, candidate, machines, device, stages, tied }
    }

    pub(super) fn ranks(&self) -> usize {
        self.candidate.degrees.pipeline as usize
    }

    pub(super) fn stages_on(&self, rank: usize) -> impl DoubleEndedIterator<Item = &Vec<UnitCost>> + Clone {
        self.stages.iter().skip(rank).step_by(self.ranks())
    }

    pub(super) fn units_on(&self, rank: usize) -> impl DoubleEndedIterator<Item = &UnitCost> + Clone {
        self.stages_on(rank).flatten()
    }

    pub(super) fn weights_on(&self, rank: usize) -> Weights {
        self.units_on(rank).fold(Weights::default(), |all, unit| all + unit.weights)
    }
}
