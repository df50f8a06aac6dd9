//! A candidate's step: in a closed form to prune with, and by the replay to report.

use marey_format::internal::Nanos;
use serde::Serialize;

use super::passes::{LOST_IN_LOCKSTEP, UnitCost};
use super::stages::Stages;
use super::transfers::{DataCosts, Exposure, data_costs, exposed_in_replay, roughly_exposed};
use crate::base::{Bytes, Time};
use crate::model::{Stage, replay_schedule};

pub(crate) struct Step {
    pub length: Nanos,
    pub breakdown: Breakdown,
}

/// Where the time goes on the pipeline's busiest rank. The parts add up to the step.
#[derive(Clone, Copy, Debug, Default, Serialize)]
pub struct Breakdown {
    /// The passes and the optimizer.
    pub compute_ns: Nanos,
    pub recomputation_ns: Nanos,
    pub tensor_communication_ns: Nanos,
    /// What is exposed of it, with its copies.
    pub data_communication_ns: Nanos,
    /// Messages, and waiting for other stages.
    pub pipeline_ns: Nanos,
    /// The GPU waits for its host.
    pub launching_ns: Nanos,
}

/// The busiest rank works without a break, and the first microbatch goes through the other stages.
pub(crate) fn rough_step(stages: &Stages) -> Time {
    let timed = Timed::new(stages, roughly_exposed);
    let ranks = 0..stages.ranks();
    let busiest = ranks.clone().map(|rank| timed.pass_on(rank)).fold(Time::ZERO, Time::max);
    let all: Time = ranks.map(|rank| timed.pass_on(rank)).sum();
    let candidate = stages.candidate;
    busiest * candidate.microbatches as f64 + (all - busiest) / candidate.chunks as f64 + timed.stages[0].update.into()
}

pub(crate) fn replay_step(stages: &Stages) -> Step {
    let candidate = stages.candidate;
    let timed = Timed::new(stages, exposed_in_replay);
    let length = replay_schedule(candidate.schedule(), &timed.stages, candidate.microbatches as usize);

    let ranks = 0..stages.ranks();
    let busiest = ranks.max_by(|&a, &b| timed.pass_on(a).total_cmp(&timed.pass_on(b))).unwrap_or(0);
    let microbatches = candidate.microbatches as f64;
    let in_a_step = |part: fn(&UnitCost) -> Time| stages.units_on(busiest).map(part).sum::<Time>() * microbatches;
    let data = timed.data[busiest];
    let mut breakdown = Breakdown {
        recomputation_ns: in_a_step(|unit| unit.recomputing).rounded(),
        tensor_communication_ns: in_a_step(|unit| unit.summing).rounded(),
        data_communication_ns: ((data.forward + data.backward) * microbatches + data.once).rounded(),
        launching_ns: in_a_step(|unit| unit.launching).rounded(),
        ..Breakdown::default()
    };
    let rest = length - breakdown.parts().into_iter().map(|(_, part)| part).sum::<Nanos>();
    let passes = in_a_step(|unit| unit.forward + unit.backward - unit.recomputing - unit.summing - unit.launching);
    let computing = (passes + updating(stages, busiest)).rounded();
    breakdown.compute_ns = if stages.ranks() == 1 { rest } else { computing.min(rest) };
    breakdown.pipeline_ns = rest - breakdown.compute_ns;
    Step { length, breakdown }
}

impl Breakdown {
    pub(crate) fn parts(&self) -> [(&'static str, Nanos); 6] {
        [
            ("computing", self.compute_ns),
            ("recomputation", self.recomputation_ns),
            ("tensor-parallel sums", self.tensor_communication_ns),
            ("data-parallel transfers", self.data_communication_ns),
            ("bubbles and messages", self.pipeline_ns),
            ("waiting for launches", self.launching_ns),
        ]
    }
}

/// The times that the schedule is laid out with.
struct Timed {
    stages: Vec<Stage>,
    /// For each rank of the pipeline.
    data: Vec<DataCosts>,
}

impl Timed {
    fn new(all: &Stages, exposed: Exposure) -> Self {
        let degrees = &all.candidate.degrees;
        let ranks = all.ranks();
        let data: Vec<_> = (0..ranks).map(|rank| data_costs(all, rank, exposed)).collect();
        let pair = |from: usize, to: usize| all.machines.pair(degrees, (from % ranks) as i64, (to % ranks) as i64);
        let tied_sum =
            if ranks > 1 { pair(0, ranks - 1).time("all_reduce", all.tied.gradient_bytes) } else { Time::ZERO };
        let lockstep = if ranks > 1 { LOST_IN_LOCKSTEP } else { 0.0 };

        // The frameworks' schedules wait for each message, so it takes the sender's time and delays the receiver.
        let mut stages = Vec::with_capacity(all.stages.len());
        let mut to_previous = Time::ZERO;
        for (index, units) in all.stages.iter().enumerate() {
            let output = units.last().filter(|_| index + 1 < all.stages.len()).map_or(Bytes::ZERO, |last| last.output);
            let to_next = pair(index, index + 1).time("send", output);
            let rank = index % ranks;
            let mut update = Time::ZERO;
            // A rank's last backward pass is that of its first stage.
            if index == rank {
                let holds_tied = rank == 0 || rank + 1 == ranks;
                update = data[rank].once + updating(all, rank) + if holds_tied { tied_sum } else { Time::ZERO };
            }
            let passes = |time: fn(&UnitCost) -> Time| units.iter().map(time).sum::<Time>() * (1.0 + lockstep);
            stages.push(Stage {
                forward: (passes(|unit| unit.forward) + data[rank].forward + to_next).rounded(),
                backward: (passes(|unit| unit.backward) + data[rank].backward + to_previous).rounded(),
                message: Nanos(0),
                update: update.rounded(),
            });
            to_previous = to_next;
        }
        Self { stages, data }
    }

    /// One microbatch's passes through all the stages of a rank.
    fn pass_on(&self, rank: usize) -> Time {
        let own = self.stages.iter().skip(rank).step_by(self.data.len());
        own.map(|stage| Time::from(stage.forward) + stage.backward.into()).sum()
    }
}

fn updating(stages: &Stages, rank: usize) -> Time {
    let elements = stages.weights_on(rank).trained_elements / stages.candidate.degrees.shards as f64;
    stages.workload.update_per_element * elements * stages.device.pace
}
