//! One microbatch's passes through a unit, and what the unit holds, on one rank of a candidate.

use super::device::Device;
use crate::base::{Bytes, Time};
use crate::layouts::candidate::{Candidate, Sharding};
use crate::layouts::machines::Machines;
use crate::layouts::workload::{Divided, Loss, Unit, Weights, Workload};
use crate::measure::Work;

/// Adding a gradient to the sum so far reads two tensors and writes one.
const MOVES_TO_ACCUMULATE: f64 = 3.0;
/// Ranks that work in step wait for the slowest, and their kernels are smaller. This is the share of the computing that
/// is lost so, for each doubling of the tensor degree, and in a pipeline of any length.
pub(super) const LOST_IN_LOCKSTEP: f64 = 0.045;
/// PyTorch's tensor parallelism runs through DTensor, whose Python takes about this long for each split matrix in a
/// forward or a backward pass. A GPU works meanwhile, and a CPU cannot.
const DISPATCH_OF_A_MATRIX: Time = Time(0.75e6);

#[derive(Clone, Copy, Default)]
pub(super) struct UnitCost {
    /// Each with the sums of tensor parallelism, and the backward one with any recomputation.
    pub forward: Time,
    pub backward: Time,
    /// The parts of both together that are not the model's own work.
    pub summing: Time,
    pub recomputing: Time,
    /// The part that the GPU waits for its host.
    pub launching: Time,
    pub weights: Weights,
    /// For each microbatch in flight.
    pub kept: Bytes,
    /// On top of that, while its backward pass runs.
    pub working: Bytes,
    /// What a rank sends if a stage ends with this unit.
    pub output: Bytes,
}

pub(super) struct Resizer<'a> {
    workload: &'a Workload,
    candidate: &'a Candidate,
    machines: &'a Machines,
    device: &'a Device,
    /// Factors on what was recorded: on the samples of a pass, and on a rank's share of each tensor.
    samples: f64,
    shares: Divided<f64>,
}

impl<'a> Resizer<'a> {
    pub(super) fn new(
        workload: &'a Workload,
        candidate: &'a Candidate,
        machines: &'a Machines,
        device: &'a Device,
    ) -> Self {
        let tensor = candidate.degrees.tensor as f64;
        let whole_cut = if candidate.sequence_parallel { tensor } else { 1.0 };
        let shares =
            Divided { split: workload.recorded_cut.split / tensor, whole: workload.recorded_cut.whole / whole_cut };
        let samples = candidate.microbatch_size as f64 / workload.pass_size;
        Self { workload, candidate, machines, device, samples, shares }
    }

    pub(super) fn split_share(&self) -> f64 {
        self.shares.split
    }

    /// Only a block can be checkpointed.
    pub(super) fn cost(&self, unit: &Unit, is_block: bool) -> UnitCost {
        let weights = unit.weights.held(self.shares.split);
        let forward = self.compute(unit, unit.forward);
        let backward = self.compute(unit, unit.backward) + self.accumulating(weights);
        let lockstep = LOST_IN_LOCKSTEP * (self.candidate.degrees.tensor as f64).log2();
        let dispatching = self.dispatching(unit);
        let forward_sums = self.summing(&unit.forward_sums) + forward * lockstep + dispatching;
        let backward_sums = self.summing(&unit.backward_sums) + backward * lockstep + dispatching;

        let is_checkpointed = is_block && self.candidate.checkpointing;
        let adds_a_pass = is_checkpointed && !self.workload.was_checkpointed;
        let once_more = |time: Time, is_repeated: bool| if is_repeated { time } else { Time::ZERO };
        let recomputing = once_more(forward, adds_a_pass);
        let repeated_sums = once_more(forward_sums, is_checkpointed);

        // The host takes as long to launch a pass of any size, and the GPU cannot run ahead of it.
        let on_device = [forward + forward_sums, backward + backward_sums + recomputing + repeated_sums];
        let on_host =
            [unit.forward.launching, unit.backward.launching + once_more(unit.forward.launching, adds_a_pass)];
        let device_time = on_device[0] + on_device[1];
        let launching = (on_host[0] + on_host[1] - device_time).max(Time::ZERO);
        let stretch = 1.0 + launching / device_time.max(Time::NANOSECOND);

        let output = unit.output * self.samples * self.shares.whole;
        let activations = if is_checkpointed && !adds_a_pass { unit.streamed } else { unit.kept };
        let activations = (activations.scaled(self.shares) + self.gathered_inputs(unit)) * self.samples
            + unit.cast_weights * self.shares.split;
        UnitCost {
            forward: on_device[0] * stretch,
            backward: on_device[1] * stretch,
            summing: forward_sums + backward_sums + repeated_sums,
            recomputing,
            launching,
            weights,
            kept: if is_checkpointed { output } else { activations },
            // The gradients that flow through a unit take about half as much as its activations.
            working: activations * if is_checkpointed { 1.5 } else { 0.5 },
            output,
        }
    }

    /// The unit after the blocks, with the loss.
    pub(super) fn cost_with_loss(&self, after: &Unit) -> UnitCost {
        let Loss { forward, backward, input, peak } = self.workload.loss;
        let has_head = !after.matrices.is_empty();
        let recorded_cut = if has_head { self.workload.recorded_cut.split } else { 1.0 };
        let factor = self.samples * if self.candidate.loss_parallel { self.shares.split } else { recorded_cut };

        let mut cost = self.cost(after, false);
        cost.forward += forward.scaled([factor * self.device.pace; 3]).total();
        cost.backward += backward.scaled([factor * self.device.pace; 3]).total();
        cost.working = cost.working.max(peak * factor);
        if has_head && !self.candidate.loss_parallel && self.candidate.degrees.tensor > 1 {
            let gathering = self.machines.tensor_group(&self.candidate.degrees).time("all_gather", input * factor);
            cost.forward += gathering;
            cost.summing += gathering;
            cost.kept += input * factor;
        }
        cost
    }

    /// Sequence parallelism gathers the input of a product, and PyTorch's keeps all of that for the backward pass.
    /// Megatron keeps only its share. A layout must fit under both, so this is what the share leaves out.
    fn gathered_inputs(&self, unit: &Unit) -> Bytes {
        unit.kept_inputs * (1.0 - self.shares.whole)
    }

    fn compute(&self, unit: &Unit, work: Work) -> Time {
        let has_matrices = !unit.matrices.is_empty();
        let other_products = self.samples * if has_matrices { self.shares.split } else { 1.0 };
        let weight_products = self.device.product_factor(&unit.matrices, self.samples, self.shares.split);

        let recorded_bytes = unit.streamed.total() + unit.streamed_weights;
        let bytes = unit.streamed.scaled(self.shares) * self.samples + unit.streamed_weights * self.shares.split;
        let streaming = if recorded_bytes > Bytes::ZERO { bytes / recorded_bytes } else { self.samples };

        let factors = [weight_products, other_products, streaming].map(|factor| factor * self.device.pace);
        work.scaled(factors).total()
    }

    /// The mean over the microbatches, of which the first adds to nothing.
    fn accumulating(&self, weights: Weights) -> Time {
        let Candidate { degrees, microbatches, .. } = self.candidate;
        let shards = if degrees.sharding == Sharding::Parameters { degrees.shards as f64 } else { 1.0 };
        let share_of_passes = (microbatches - 1) as f64 / *microbatches as f64;
        self.device.time_to_move(weights.gradient_bytes * MOVES_TO_ACCUMULATE * share_of_passes / shards)
    }

    /// A recording that was split has this in its times already.
    fn dispatching(&self, unit: &Unit) -> Time {
        let is_newly_split = self.candidate.degrees.tensor > 1 && self.workload.recorded_cut.split <= 1.0;
        if is_newly_split && !self.workload.is_on_gpus {
            DISPATCH_OF_A_MATRIX * unit.matrices.len() as f64
        } else {
            Time::ZERO
        }
    }

    /// Sequence parallelism moves the same bytes, as a scatter and a gather.
    fn summing(&self, sums: &[Bytes]) -> Time {
        let group = self.machines.tensor_group(&self.candidate.degrees);
        sums.iter().map(|&size| group.time("all_reduce", size * self.samples)).sum()
    }
}
