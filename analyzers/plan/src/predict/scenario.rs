//! One configuration, as edits to the nearest recorded run.

use marey_format::internal::Nanos;
use marey_graph::{Cost, Edits};
use marey_text::{bytes, count};

use super::{PredictRequest, Prediction, recorded_config};
use crate::base::config::{Config, MOST_RANKS, check_count, check_length};
use crate::measure::collectives::{MeasuredLink, Network, Reach};
use crate::measure::layout::Cluster;
use crate::measure::run::{Run, Worker};
use crate::model::batch::{Factors, History};
use crate::model::buckets::rebucket;
use crate::model::gpus::{Gpu, find_gpu, task_factors};
use crate::model::memory::{USABLE_SHARE, activations};
use crate::model::pipeline::Pipeline;
use crate::{Error, NINE_IN_TEN, Notes, mean, nanos, refuse, spread};

/// How far each of these may be off, nine times in ten: the same job run again, the time on another GPU, the same
/// where no kernel has a name, and a transfer's time on a link as it is measured or rated.
const ANOTHER_RUN: f64 = 0.05;
const ANOTHER_GPU: f64 = 0.4;
const UNNAMED_KERNELS: f64 = 0.3;
const A_LINK: f64 = 0.08;
/// On top of that, for each doubling of the ranks on the link.
const MORE_RANKS: f64 = 0.3;

/// Factors that push one of the uncertain costs to a bound.
#[derive(Clone, Copy)]
struct Lean {
    /// An index into [`crate::model::batch::Line::bounds`].
    batch: Option<usize>,
    gpu: f64,
    links: f64,
    /// Gloo's threads no longer take the core from the work.
    is_unqueued: bool,
}

const UPRIGHT: Lean = Lean { batch: None, gpu: 1.0, links: 1.0, is_unqueued: false };

/// What changes for one of the run's parts.
struct Change {
    factors: Factors,
    bounds: [f64; 2],
    /// Empty on the same GPU.
    on_gpu: Vec<f64>,
    peak_bytes: Option<f64>,
    capacity_bytes: Option<f64>,
}

pub(super) struct Scenario<'a> {
    run: &'a Run<'a>,
    asked: &'a Config,
    cluster: Cluster,
    pipeline: Option<Pipeline<'a>>,
    gpu: Option<Gpu>,
    changes: Vec<Change>,
    gpu_doubt: f64,
    /// With the communication changed, and nothing else.
    transfers: Edits,
}

impl<'a> Scenario<'a> {
    /// It starts from the first of the runs.
    pub(super) fn new(
        runs: &[&'a Run<'a>],
        links: &[MeasuredLink],
        asked: &'a Config,
        request: &PredictRequest,
        notes: &mut Notes,
    ) -> Result<Self, Error> {
        let (run, layout) = (runs[0], &runs[0].layout);
        let (cluster, pipeline) = (choose_cluster(run, asked, notes)?, Pipeline::of(run));
        match (&pipeline, asked.microbatches) {
            (None, Some(_)) => refuse!("the trace shows no pipeline, so there are no microbatches to change"),
            (Some(pipeline), Some(count)) if count != pipeline.microbatches => {
                pipeline.check()?;
                notes.assume(format!("the schedule stays {}", pipeline.schedule.in_words()));
            }
            _ => {}
        }
        if asked.batch_size.is_some() && run.steady_workers().any(|worker| worker.batch_size.is_none()) {
            refuse!(
                "the trace does not say what its batch size was; give --recorded-batch-size, or record with --batch-size"
            );
        }
        if let Some((count, size)) =
            asked.microbatches.zip(asked.batch_size.or(run.batch_size())).filter(|(count, size)| count > size)
        {
            refuse!("a batch of {size} cannot be cut into {count} microbatches");
        }
        if asked.strategy.is_some() && layout.shards_over_replicas() {
            refuse!("the job shards its parameters, and a strategy is for the all-reduces of whole gradients");
        }
        if asked.gpu.is_some() && !layout.is_on_gpus {
            refuse!("the trace has no kernels, and a CPU's times say nothing of a GPU's; record the job on any GPU");
        }
        let gpu = asked.gpu.as_ref().map(|name| find_gpu(name, None, &request.gpus)).transpose()?;
        let mut scenario = Self {
            run,
            asked,
            cluster,
            pipeline,
            gpu,
            changes: Vec::new(),
            gpu_doubt: 0.0,
            transfers: Edits::default(),
        };

        let history = History::of(runs.iter().copied().filter(|other| other.layout.model_ranks == layout.model_ranks));
        let pace = pace_of_the_slowest(run, cluster.ranks);
        scenario.changes = run.workers.iter().map(|worker| scenario.change(worker, &history, pace, notes)).collect();
        scenario.move_to_gpu(request, notes)?;

        let batch_ratio =
            asked.batch_size.zip(run.batch_size()).map_or(1.0, |(after, before)| after as f64 / before as f64);
        // In a sweep that leaves one node, the rate is the network's in every row.
        let leaves_node = request.configs.iter().any(|it| layout.resized(it.world_size, it.nodes).nodes > 1);
        let rated = if leaves_node { Reach::BetweenNodes } else { Reach::WithinNode };
        let network = Network { layout, measured: links, asked, cluster, batch_ratio, rated };
        if asked.bucket_bytes.is_some()
            || (layout.cluster.ranks == layout.model_ranks && cluster.ranks > layout.model_ranks)
        {
            rebucket(run, &network, &mut scenario.transfers, notes)?;
        }
        network.reprice(run, &mut scenario.transfers, notes)?;
        let is_about_links =
            asked.bandwidth_bytes_per_second.is_some() || asked.latency_ns.is_some() || asked.strategy.is_some();
        if is_about_links && request.configs.len() == 1 && !scenario.changes_transfers() {
            notes.warn("no communication is affected by the link or the strategy that was given");
        }
        Ok(scenario)
    }

    fn changes_transfers(&self) -> bool {
        !self.transfers.prices.is_empty() || !self.transfers.added.is_empty()
    }

    fn change(&self, worker: &Worker, history: &History, pace: f64, notes: &mut Notes) -> Change {
        let (layout, passes) = (&self.run.layout, self.asked.microbatches.unwrap_or(worker.load.passes));
        let size = self.asked.batch_size.or(worker.batch_size).unwrap_or(1) as f64 / passes as f64;
        let (mut factors, mut bounds) = (Factors::UNCHANGED, [1.0; 2]);
        if (size != worker.pass_size() || passes != worker.load.passes) && !worker.steps.is_empty() {
            let curves = history.curves(worker, size);
            (factors, bounds) = (Factors::of(&worker.load, curves, size, passes), curves.variable.bounds(size));
            match curves.variable.second {
                Some(_) => notes.assume("work follows the line through the two nearest recorded sizes"),
                None if size == worker.pass_size() => {}
                None => notes.warn(
                    "with one recorded size, or none at which the work differs, all work but that on parameters is taken to grow with the batch; a trace at \
                     another size would show how much does",
                ),
            }
            if layout.is_on_gpus {
                notes.assume("the host takes as long to launch a pass of any size");
            }
        }
        let shard =
            if layout.shards_over_replicas() { layout.cluster.ranks as f64 / self.cluster.ranks as f64 } else { 1.0 };
        let held = self.pipeline.as_ref().map_or(1.0, |pipeline| {
            let in_flight = |count: i64| {
                pipeline.schedule.in_flight(pipeline.stage_of(worker.rank), layout.stages.len(), count as usize)
            };
            in_flight(passes) as f64 / in_flight(worker.load.passes) as f64
        });
        let own = worker.device.as_ref().and_then(|device| device.memory_bytes).map(|bytes| bytes as f64);
        Change {
            factors: Factors { update: shard, pace, ..factors },
            bounds,
            on_gpu: Vec::new(),
            peak_bytes: worker
                .memory
                .map(|memory| memory.resting * shard + activations(history, worker, size).at(size) * held),
            capacity_bytes: self.gpu.as_ref().map(Gpu::memory_bytes).or(own),
        }
    }

    fn move_to_gpu(&mut self, request: &PredictRequest, notes: &mut Notes) -> Result<(), Error> {
        let Some(to) = &self.gpu else { return Ok(()) };
        for ((worker, part), change) in self.run.workers.iter().zip(&self.run.job.parts).zip(&mut self.changes) {
            let device = worker.device.clone().unwrap_or_default();
            let Some(name) = request.recorded_gpu.as_ref().or(device.name.as_ref()).filter(|name| !name.is_empty())
            else {
                refuse!("the trace does not name the GPU of rank {}; give --recorded-gpu", worker.rank)
            };
            let from = find_gpu(name, device.memory_bytes, &request.gpus).map_err(|error| {
                Error::Refused(format!(
                    "rank {} ran on an unknown GPU, which --recorded-gpu can name: {error}",
                    worker.rank
                ))
            })?;
            if from == *to {
                change.capacity_bytes = device.memory_bytes.map(|bytes| bytes as f64).or(change.capacity_bytes);
                continue;
            }
            let unnamed;
            (change.on_gpu, unnamed) = task_factors(part, &worker.operators, &from, to);
            self.gpu_doubt = self.gpu_doubt.max(ANOTHER_GPU + UNNAMED_KERNELS * unnamed);
            notes.assume(format!(
                "kernels move from {} to {} in the same precision; the host and the links stay",
                from.name, to.name
            ));
            if unnamed > 0.5 {
                notes.warn(
                    "most kernels have no name, so they count as a usual mix in half precision; record a step in full",
                );
            }
        }
        Ok(())
    }

    /// The step, and the mean time that a rank computes in it.
    fn replay(&self, lean: Lean) -> (Nanos, f64) {
        let Run { job, workers, exchanges, .. } = self.run;
        let mut edits = Edits { transfer_factor: Some(lean.links), ..self.transfers.clone() };
        edits.removed.extend(lean.is_unqueued.then_some(Cost::RunQueue));
        let mut busy = vec![0.0; workers.len()];
        for (index, ((worker, part), change)) in workers.iter().zip(&job.parts).zip(&self.changes).enumerate() {
            let variable = change.factors.variable * lean.batch.map_or(1.0, |side| change.bounds[side]);
            let factors = Factors { variable, ..change.factors };
            let mut edit = worker.edit(part, factors);
            edit.task_factors.iter_mut().zip(&change.on_gpu).for_each(|(factor, on_gpu)| *factor *= on_gpu * lean.gpu);
            busy[index] = worker.busy(part, factors, &edit);
            edit.hooks = edits.parts.remove(&index).map(|edit| edit.hooks).unwrap_or_default();
            edits.parts.insert(index, edit);
        }
        let mut step = self.run.step(&edits);
        // The graph has the recorded microbatches, grown to hold the new work. Another count changes the bubble.
        if let Some((pipeline, count)) = self.pipeline.as_ref().zip(self.asked.microbatches) {
            let work = |part: usize| {
                (busy[part] - workers[part].load.fixed)
                    .max(workers[part].load.feeding * self.changes[part].factors.feeding)
            };
            let message = |index: usize| {
                nanos(edits.prices.get(&index).map_or(exchanges[index].length(), |it| it.total()).0 as f64 * lean.links)
            };
            let laid_out = pipeline.step(count, &work, &message);
            let bubble_change = laid_out - pipeline.step(pipeline.microbatches, &work, &message);
            // No schedule is shorter than the busiest rank's work.
            step = (step + bubble_change).max(nanos(busy.iter().copied().fold(0.0, f64::max)).min(step));
        }
        (step, mean(workers.iter().zip(busy).filter(|(worker, _)| !worker.steps.is_empty()).map(|(_, busy)| busy)))
    }

    /// Each uncertain cost goes to its bounds in turn, and the effects add as independent errors do.
    fn interval(&self, step: Nanos) -> [Nanos; 2] {
        let doublings = (self.cluster.ranks as f64 / self.run.layout.cluster.ranks as f64).log2().abs();
        let link_doubt = if self.changes_transfers() { A_LINK + MORE_RANKS * doublings } else { 0.0 };
        let has_batch_doubt = self.changes.iter().any(|change| change.bounds != [1.0; 2]);
        let noise = ANOTHER_RUN.hypot(NINE_IN_TEN * self.run.unsteadiness())
            + if self.run.job.doubts.is_empty() { 0.0 } else { ANOTHER_RUN };
        [(0, -1.0), (1, 1.0)].map(|(side, sign)| {
            let leans = [
                has_batch_doubt.then_some(Lean { batch: Some(side), ..UPRIGHT }),
                (self.gpu_doubt > 0.0).then(|| Lean { gpu: (1.0 + self.gpu_doubt).powf(sign), ..UPRIGHT }),
                (link_doubt > 0.0).then(|| Lean { links: (1.0 + link_doubt).powf(sign), ..UPRIGHT }),
                (side == 0 && !self.transfers.added.is_empty()).then_some(Lean { is_unqueued: true, ..UPRIGHT }),
            ];
            let effects = leans
                .into_iter()
                .flatten()
                .map(|lean| (self.replay(lean).0.0.max(1) as f64 / step.0.max(1) as f64).ln());
            nanos(step.0 as f64 * (sign * effects.fold(noise, f64::hypot)).exp())
        })
    }

    pub(super) fn predict(&self, notes: &mut Notes) -> Result<Prediction, Error> {
        let ((step, busy), layout) = (self.replay(UPRIGHT), &self.run.layout);
        check_length("run that way, the trace's steps", step)?;
        let [low_step_ns, high_step_ns] = self.interval(step);
        check_length("run that way, the trace's steps", high_step_ns)?;
        let without_transfers = self.replay(Lean { links: 0.0, ..UPRIGHT }).0.min(step);
        let compute_ns = nanos(busy).min(without_transfers);
        let recorded = recorded_config(self.run);
        let config = Config {
            world_size: Some(self.cluster.ranks),
            nodes: Some(self.cluster.nodes),
            batch_size: self.asked.batch_size.or(recorded.batch_size),
            microbatches: self.asked.microbatches.or(recorded.microbatches),
            gpu: self.gpu.as_ref().map(|gpu| gpu.name.clone()).or(recorded.gpu.clone()),
            ..self.asked.clone()
        };
        let on_host = self.run.workers.iter().zip(&self.changes).filter(|(worker, _)| !worker.steps.is_empty()).map(
            |(worker, change)| {
                worker.load.feeding * change.factors.feeding
                    + worker.load.loading * change.factors.loading
                    + worker.load.pauses
            },
        );
        let is_host_bound = layout.is_on_gpus && on_host.fold(0.0, f64::max) > busy.max(0.75 * step.0 as f64);
        if is_host_bound {
            notes.warn(
                "the host bounds the step: it takes longer to load and launch the work than the GPU takes to do it. Its \
                 time is as recorded, the profiler's own cost included",
            );
        }
        let share = |change: &Change| Some(change.peak_bytes? / change.capacity_bytes.unwrap_or(f64::MAX));
        let fullest =
            self.changes.iter().filter_map(|change| Some((share(change)?, change))).max_by(|a, b| a.0.total_cmp(&b.0));
        let [peak_memory_bytes, device_memory_bytes] = fullest
            .map_or([None; 2], |(_, it)| [it.peak_bytes, it.capacity_bytes])
            .map(|it| it.map(|bytes| bytes as i64));
        let fits = fullest.zip(device_memory_bytes).map(|((share, _), _)| share <= USABLE_SHARE || config == recorded);
        match (peak_memory_bytes.zip(device_memory_bytes), fits) {
            (Some((peak, capacity)), Some(false)) => notes.warn(format!(
                "it will probably not fit: tensors would need {} of the GPU's {}",
                bytes(peak),
                bytes(capacity)
            )),
            _ if fullest.is_none() && layout.is_on_gpus && config != recorded => {
                notes.warn("the trace has no memory readings, so nothing says that it fits; record with marey, or with profile_memory=True");
            }
            _ => {}
        }
        let samples = match self.asked.batch_size {
            Some(size) => Some(size as f64),
            None => config
                .batch_size
                .map(|_| mean(self.run.steady_workers().filter_map(|it| it.batch_size).map(|size| size as f64))),
        };
        Ok(Prediction {
            predicted_step_ns: step,
            exposed_communication_ns: step - without_transfers,
            idle_ns: without_transfers - compute_ns,
            samples_per_second: samples
                .map(|size| size * (self.cluster.ranks / layout.model_ranks) as f64 * 1e9 / step.0.max(1) as f64),
            recorded: Some(recorded),
            measured_step_ns: Some(self.run.measured_step()),
            config,
            low_step_ns,
            high_step_ns,
            compute_ns,
            peak_memory_bytes,
            device_memory_bytes,
            fits,
            is_host_bound,
        })
    }
}

fn choose_cluster(run: &Run, asked: &Config, notes: &mut Notes) -> Result<Cluster, Error> {
    let layout = &run.layout;
    let (cluster, unit) = (layout.resized(asked.world_size, asked.nodes), layout.unit());
    if cluster == layout.cluster {
        return Ok(cluster);
    }
    check_count("world size", cluster.ranks, MOST_RANKS)?;
    if cluster.ranks % unit != 0 {
        refuse!(
            "one copy of the model takes {unit} ranks, so the world size must be a multiple of that, and {} is not",
            cluster.ranks
        );
    }
    if layout.is_unexplained() {
        notes.warn("the trace does not show for sure how the job is split; it is taken to be data parallel");
    }
    if !layout.knows_nodes && layout.cluster.ranks > 1 {
        notes.assume(format!(
            "the trace, which does not name all hosts, ran on {}",
            count(layout.cluster.nodes as usize, "node")
        ));
    }
    if cluster.ranks > layout.cluster.ranks {
        notes.assume("more ranks are more copies of the model, each with the same batch and as fast as those recorded");
    }
    if !layout.is_on_gpus && cluster.ranks_in_a_node() > layout.cluster.ranks_in_a_node() {
        notes.warn("more ranks share a machine than were recorded, and each is taken to have cores of its own; --nodes spreads them");
    }
    Ok(cluster)
}

/// A step waits for its slowest rank, and the slowest of more ranks is slower.
fn pace_of_the_slowest(run: &Run, ranks: i64) -> f64 {
    let cost = if run.layout.is_on_gpus { Cost::Device } else { Cost::Work };
    let deviations = run.workers.iter().zip(&run.job.parts).flat_map(|(worker, part)| {
        let times: Vec<_> = worker.steps.iter().map(|&step| part.profile[step].costs[cost].0 as f64).collect();
        let usual = crate::middle(times.iter().copied()).max(1.0);
        times.into_iter().map(move |time| time / usual - 1.0)
    });
    // The expected largest of so many normal draws, by Blom's formula and Tukey's approximation of the quantile.
    let largest = |count: i64| {
        let share = (count as f64 - 0.375) / (count as f64 + 0.25);
        4.91 * (share.powf(0.14) - (1.0 - share).powf(0.14))
    };
    (spread(deviations).min(0.25) * (largest(ranks) - largest(run.layout.cluster.ranks))).exp()
}
