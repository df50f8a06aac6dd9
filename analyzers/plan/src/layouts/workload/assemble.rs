//! The whole model, from the recorded ranks that hold its stages.

use marey_format::internal::ModelGraph;
use marey_gpus::{Gpu, Precision, find_gpu};
use marey_graph::Parallelism;
use marey_text::{count, percent};

use super::dataflow::Facts;
use super::model_unit::{Divided, Loss, Unit, Weights};
use super::recorded_stage::RecordedStage;
use crate::base::{Bytes, Error, Notes, Time, refuse};
use crate::layouts::request::{LayoutsRequest, MOST_BLOCKS};
use crate::measure::{ModuleTimes, Run, Worker};
use crate::model::{main_precision, pace_of_the_slowest, recorded_gpu, work_factors};

/// With more of the recorded step in loading and pauses, the user is told that they are left out.
const NOTABLE_PAUSES: f64 = 0.05;
/// With more of a CPU job's recorded step spent waiting for a core, its times may not hold for the planned ranks.
const NOTABLE_QUEUEING: f64 = 0.2;

pub(crate) struct Workload {
    pub before: Unit,
    /// Those that were recorded. A longer model repeats them in turn.
    pub blocks: Vec<Unit>,
    pub block_count: usize,
    pub after: Unit,
    pub loss: Loss,
    /// What both `before` and `after` hold.
    pub tied: Weights,
    pub facts: Facts,
    pub global_batch: i64,
    /// The samples in a recorded pass.
    pub pass_size: f64,
    /// Among how many ranks the recorded tensors were divided.
    pub recorded_cut: Divided<f64>,
    /// Then the backward times hold a second forward pass, and `kept` is only each block's input.
    pub was_checkpointed: bool,
    pub update_per_element: Time,
    /// `None` on CPUs, and for a GPU that the table lacks.
    pub gpu: Option<Gpu>,
    pub precision: Precision,
    /// What the recorded device had, unless another was asked for.
    pub device_memory: Option<Bytes>,
    pub is_on_gpus: bool,
    pub is_on_another_gpu: bool,
    pub unsteadiness: f64,
    /// The factor on all work for being the slowest of that many ranks.
    pub pace: f64,
}

pub(crate) fn read_workload(run: &Run, request: &LayoutsRequest, notes: &mut Notes) -> Result<Workload, Error> {
    let holders = holders_of_stages(run)?;
    let (first, first_graph) = &holders[0];
    let Some(batch_size) = first.batch_size else {
        refuse!(
            "the trace does not say what its batch size was; give --recorded-batch-size, or record with --batch-size"
        )
    };
    let (recorded, asked) = choose_gpus(run, first, request)?;

    let mut stages = Vec::new();
    let mut update = Time::ZERO;
    for (worker, graph) in &holders {
        let mut times = ModuleTimes::measure(run, worker, &graph.root, notes)?;
        if let (Some(from), Some(to)) = (&recorded, &asked) {
            times.scale(work_factors(worker, from, to));
        }
        if times.modules.values().all(|module| module.backward.total() <= Time::ZERO) {
            refuse!("{} has no backward pass in the trace, and layouts are for training", graph.root);
        }
        update += times.update;
        stages.push(RecordedStage::read(graph, &times)?);
    }
    let stage_count = stages.len();
    let RecordedStage { before, blocks, after, loss, tied, block_names, facts } = join(stages);
    if blocks.len() as i64 > MOST_BLOCKS {
        refuse!("the model has {} blocks, and the limit is {MOST_BLOCKS}", blocks.len());
    }

    let layout = &run.layout;
    let tensor = (layout.model_ranks / stage_count as i64).max(1) as f64;
    let scatters = first_graph.operators.iter().any(|operator| operator.name.contains("reduce_scatter"));
    let mut workload = Workload {
        block_count: request.blocks.map_or(blocks.len(), |count| count as usize),
        was_checkpointed: blocks.iter().all(keeps_only_its_result),
        before,
        blocks,
        after,
        loss,
        tied,
        facts,
        global_batch: request
            .global_batch
            .unwrap_or(batch_size.saturating_mul(layout.cluster.ranks / layout.model_ranks)),
        pass_size: first.pass_size(),
        recorded_cut: Divided { split: tensor, whole: if scatters { tensor } else { 1.0 } },
        update_per_element: Time::ZERO,
        precision: recorded.as_ref().map_or(Precision::Fp32, |gpu| main_precision(first, gpu)),
        device_memory: match &asked {
            Some(gpu) => Some(Bytes(gpu.memory_bytes())),
            None => first.device_memory().or(recorded.as_ref().map(|gpu| Bytes(gpu.memory_bytes()))),
        },
        is_on_gpus: layout.is_on_gpus,
        is_on_another_gpu: asked.is_some(),
        gpu: asked.or(recorded),
        pace: pace_of_the_slowest(run, request.world_size),
        unsteadiness: run.unsteadiness(),
    };
    let updated_elements = workload.recorded_weights().trained_elements / recorded_shards(run);
    workload.update_per_element = update / updated_elements.max(1.0);
    if layout.is_on_gpus && stage_count == 1 && !layout.has(Parallelism::ShardedData) {
        workload.agree_with_readings(first);
    }
    workload.describe(&first_graph.root, &block_names, run, first, notes);
    Ok(workload)
}

impl Workload {
    /// The weights of the whole model, on a rank that is split as the recorded ones were.
    pub(crate) fn all_weights(&self) -> Divided<Weights> {
        let blocks = self.blocks.iter().cycle().take(self.block_count);
        let mut all = Divided { split: self.tied.times(-1.0), whole: Weights::default() };
        for unit in blocks.chain([&self.before, &self.after]) {
            all.split += unit.weights.split;
            all.whole += unit.weights.whole;
        }
        all
    }

    /// For one step of the whole job. A backward pass has twice the operations of a forward one.
    pub(crate) fn model_flops(&self) -> f64 {
        let units = self.blocks.iter().cycle().take(self.block_count).chain([&self.before, &self.after]);
        let in_a_pass: f64 = units.map(|unit| unit.forward_flops).sum();
        3.0 * in_a_pass * self.recorded_cut.split * self.global_batch as f64 / self.pass_size
    }

    pub(crate) fn recorded_units(&self) -> impl Iterator<Item = &Unit> {
        self.blocks.iter().chain([&self.before, &self.after])
    }

    fn recorded_weights(&self) -> Weights {
        self.recorded_units().fold(self.tied.times(-1.0), |all, unit| all + unit.weights.held(1.0))
    }

    /// The allocator's readings show what the graph cannot: state that an optimizer keeps for copies of the weights,
    /// and a loss that takes more than was guessed.
    fn agree_with_readings(&mut self, worker: &Worker) {
        let Some(memory) = worker.memory else { return };
        let weights = self.recorded_weights();
        let unexplained = memory.resting - weights.bytes - weights.gradient_bytes;
        if weights.optimizer_bytes <= Bytes::ZERO && unexplained > Bytes::ZERO {
            let per_element = unexplained / weights.trained_elements.max(1.0);
            let units = self.blocks.iter_mut().chain([&mut self.before, &mut self.after]);
            let sides = units.flat_map(|unit| [&mut unit.weights.split, &mut unit.weights.whole]);
            for side in sides.chain([&mut self.tied]) {
                side.optimizer_bytes = per_element * side.trained_elements;
            }
        }
        // The peak may also be the update's, which takes as much scratch as there are weights.
        let kept: Bytes = self.recorded_units().map(|unit| unit.kept.total() + unit.cast_weights).sum();
        let explained = memory.resting + weights.gradient_bytes + kept.max(weights.bytes);
        self.loss.peak = self.loss.peak.max(memory.peak - explained);
    }

    fn describe(&self, root: &str, names: &[String], run: &Run, worker: &Worker, notes: &mut Notes) {
        let blocks = count(self.block_count, "block");
        notes.assume(match names {
            [first, ..] if self.block_count != names.len() => {
                format!("the model is {root} with {blocks}, like the {} recorded from {first} on", names.len())
            }
            _ => format!("the model is {root} with {blocks}, from {} on", names[0]),
        });
        if self.was_checkpointed {
            notes.warn("the job was recorded with activation checkpointing, so every layout has it; record without it to search both");
        }
        let pauses = (worker.load.loading + worker.load.pauses) / Time::at_least_one(run.measured_step());
        if pauses > NOTABLE_PAUSES {
            notes.warn(format!("loading and pauses took {} of the recorded step, and are left out", percent(pauses)));
        }
        let queueing = worker.load.queueing / Time::at_least_one(run.measured_step());
        if !self.is_on_gpus && queueing > NOTABLE_QUEUEING {
            notes.warn(format!(
                "the job waited for a core for {} of the recorded step, and these steps are too long unless its ranks \
                 will too. Record it on free cores, with the ranks' OMP_NUM_THREADS; torchrun sets that to 1",
                percent(queueing)
            ));
        }
    }
}

/// For each stage of the recorded pipeline, or for the one of a job that has none, a rank with its graph.
fn holders_of_stages<'a>(run: &'a Run) -> Result<Vec<(&'a Worker, ModelGraph)>, Error> {
    if run.layout.stages.is_empty() {
        return Ok(vec![run.first_captured_graph(|_| true)?]);
    }
    let mut holders = Vec::new();
    for ranks in &run.layout.stages {
        let (worker, graph) = run.first_captured_graph(|worker| ranks.contains(&worker.rank))?;
        holders.push((worker, graph));
    }
    if run.skips_stages() {
        refuse!(
            "the recorded pipeline is interleaved, so a rank's graph has only part of its blocks; record it with 1F1B"
        );
    }
    Ok(holders)
}

/// The recorded GPU, and another if one was asked for.
fn choose_gpus(run: &Run, worker: &Worker, request: &LayoutsRequest) -> Result<(Option<Gpu>, Option<Gpu>), Error> {
    let recorded = recorded_gpu(worker, request.recorded_gpu.as_deref(), &request.gpus);
    let Some(name) = &request.gpu else {
        let recorded = if request.recorded_gpu.is_some() { Some(recorded?) } else { recorded.ok() };
        return Ok((recorded.filter(|_| run.layout.is_on_gpus), None));
    };
    if !run.layout.is_on_gpus {
        refuse!("the trace has no kernels, and a CPU's times say nothing of a GPU's; record the job on any GPU");
    }
    let recorded = recorded?;
    let asked = Some(find_gpu(name, None, &request.gpus)?).filter(|asked| *asked != recorded);
    Ok((Some(recorded), asked))
}

/// What lies outside the blocks of a middle stage is the schedule's own work, and is left out.
fn join(mut stages: Vec<RecordedStage>) -> RecordedStage {
    let mut whole = stages.remove(0);
    for stage in stages {
        whole.blocks.extend(stage.blocks);
        whole.block_names.extend(stage.block_names);
        whole.after = stage.after;
        whole.loss = stage.loss;
        whole.facts.obstacle = whole.facts.obstacle.or(stage.facts.obstacle);
        whole.facts.divided_sizes.extend(stage.facts.divided_sizes);
    }
    whole
}

fn keeps_only_its_result(block: &Unit) -> bool {
    block.matrices.len() > 1 && block.kept.split <= Bytes::ZERO && block.kept.whole <= block.output
}

/// Among how many ranks the recorded optimizer's work was shared.
fn recorded_shards(run: &Run) -> f64 {
    let layout = &run.layout;
    let ranks = if layout.shards_over_replicas() { layout.cluster.ranks } else { layout.ranks_in_a_copy() };
    (ranks / layout.model_ranks) as f64
}
