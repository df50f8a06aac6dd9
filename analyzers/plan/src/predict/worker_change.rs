//! What a configuration changes for one recorded worker: its load, its kernels and its memory.

use marey_gpus::Gpu;

use super::request::PredictRequest;
use crate::base::{Bounds, Bytes, Config, Error, Notes};
use crate::measure::{Cluster, Run, Worker};
use crate::model::{Factors, History, MovedKernels, activations, move_kernels, pace_of_the_slowest, recorded_gpu};

pub(super) struct WorkerChange {
    pub factors: Factors,
    /// On `factors.variable`.
    pub bounds: Bounds,
    /// `None` on the same GPU.
    pub moved: Option<MovedKernels>,
    pub peak_memory: Option<Bytes>,
    pub device_memory: Option<Bytes>,
}

/// What is the same for all workers.
pub(super) struct Resizing<'a> {
    run: &'a Run<'a>,
    asked: &'a Config,
    history: History<'a>,
    /// The factor on each rank's share of the parameters.
    shard_factor: f64,
    pace: f64,
}

impl<'a> Resizing<'a> {
    /// The first of the runs is resized, and all that split the model alike tell how work grows with the batch.
    pub(super) fn new(runs: &[&'a Run<'a>], asked: &'a Config, cluster: Cluster) -> Self {
        let run = runs[0];
        let layout = &run.layout;
        let alike = runs.iter().copied().filter(|other| other.layout.model_ranks == layout.model_ranks);
        let shard_factor =
            if layout.shards_over_replicas() { layout.cluster.ranks as f64 / cluster.ranks as f64 } else { 1.0 };
        Self { run, asked, history: History::new(alike), shard_factor, pace: pace_of_the_slowest(run, cluster.ranks) }
    }

    pub(super) fn change(&self, worker: &Worker, notes: &mut Notes) -> WorkerChange {
        let passes = self.asked.microbatches.unwrap_or(worker.load.passes);
        let samples = self.asked.batch_size.or(worker.batch_size).unwrap_or(1) as f64 / passes as f64;

        let mut factors = Factors::UNCHANGED;
        let mut bounds = Bounds::EXACT;
        if worker.is_steady() && (samples != worker.pass_size() || passes != worker.load.passes) {
            let curves = self.history.curves(worker, samples);
            factors = Factors::for_batch(&worker.load, curves, samples, passes);
            bounds = curves.variable.bounds(samples);
            if curves.variable.second.is_some() {
                notes.assume("work follows the line through the two nearest recorded sizes");
            } else if samples != worker.pass_size() {
                notes.warn(
                    "with one recorded size, or none at which the work differs, all work but that on parameters is taken to \
                     grow with the batch; a trace at another size would show how much does",
                );
            }
            if self.run.layout.is_on_gpus {
                notes.assume("the host takes as long to launch a pass of any size");
            }
        }

        let peak_memory = worker.memory.map(|memory| {
            let of_one_pass = activations(&self.history, worker, samples).at(samples);
            memory.resting * self.shard_factor + of_one_pass * self.in_flight_factor(worker, passes)
        });
        WorkerChange {
            factors: Factors { update: self.shard_factor, pace: self.pace, ..factors },
            bounds,
            moved: None,
            peak_memory,
            device_memory: worker.device_memory(),
        }
    }

    /// The factor on the number of passes whose activations the worker holds at once.
    fn in_flight_factor(&self, worker: &Worker, passes: i64) -> f64 {
        let Some(pipeline) = self.run.pipeline else { return 1.0 };
        let layout = &self.run.layout;
        let in_flight = |passes: i64| {
            pipeline.schedule.in_flight(layout.stage_of(worker.rank), layout.stages.len(), passes as usize) as f64
        };
        in_flight(passes) / in_flight(worker.load.passes)
    }
}

impl WorkerChange {
    pub(super) fn move_to_gpu(
        &mut self,
        worker: &Worker,
        to: &Gpu,
        request: &PredictRequest,
        notes: &mut Notes,
    ) -> Result<(), Error> {
        let from = recorded_gpu(worker, request.recorded_gpu.as_deref(), &request.gpus)?;
        let rated_memory = Bytes(to.memory_bytes());
        if from == *to {
            self.device_memory.get_or_insert(rated_memory);
            return Ok(());
        }
        let moved = move_kernels(worker, &from, to);
        notes.assume(format!(
            "kernels move from {} to {} in the same precision; the host and the links stay",
            from.name, to.name
        ));
        if moved.unnamed_share > 0.5 {
            notes.warn(
                "most kernels have no name, so they count as a usual mix in half precision; record a step in full",
            );
        }
        self.moved = Some(moved);
        self.device_memory = Some(rated_memory);
        Ok(())
    }
}
