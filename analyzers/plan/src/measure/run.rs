//! One trace, with all that the planners ask of it.

use marey_format::Trace;
use marey_format::internal::{ModelGraph, Nanos, Recording};
use marey_graph::{Edits, Job, ProcessIndex, Selection, median};
use rayon::prelude::*;
use typed_index_collections::TiVec;

use super::collectives::{Collectives, measure_collectives};
use super::memory::Memory;
use super::operators::Operators;
use super::pipeline::Pipeline;
use super::rank_layout::Layout;
use super::worker::{Extract, Worker};
use crate::base::{Config, Error, LONGEST, Notes, Time, refuse, robust_deviation};

pub(crate) struct Run<'a> {
    pub job: Job<'a>,
    pub layout: Layout,
    pub collectives: Collectives,
    pub workers: TiVec<ProcessIndex, Worker>,
    pub pipeline: Option<Pipeline>,
}

/// Reads several runs of one job. `batch_sizes` is empty, or has one for each trace.
pub(crate) fn read_runs<'a>(
    traces: &[&'a Trace],
    selection: &Selection,
    batch_sizes: &[i64],
    notes: &mut Notes,
) -> Result<Vec<Run<'a>>, Error> {
    if traces.is_empty() {
        refuse!("there is no trace to start from");
    }
    if !batch_sizes.is_empty() && batch_sizes.len() != traces.len() {
        refuse!(
            "there are {} recorded batch sizes for {} trace(s); give one for each",
            batch_sizes.len(),
            traces.len()
        );
    }
    let mut runs = Vec::new();
    for (position, trace) in traces.iter().enumerate() {
        runs.push(Run::read(trace, selection, batch_sizes.get(position).copied())?);
    }

    if runs.iter().any(|run| run.layout.is_on_gpus != runs[0].layout.is_on_gpus) {
        refuse!("some of the traces ran on GPUs and some did not; give runs of one job");
    }
    let model_sizes: Vec<_> = runs.iter().filter_map(Run::gradient_elements).collect();
    if model_sizes.iter().any(|&size| size != model_sizes[0]) {
        notes.warn("the traces have different numbers of gradients; if they are not of one model, give only one's");
    }
    for warning in runs.iter().flat_map(|run| run.job.warnings().texts()) {
        notes.warn(warning);
    }
    Ok(runs)
}

impl<'a> Run<'a> {
    /// A `batch_size` overrides the recorded one.
    pub(crate) fn read(trace: &'a Trace, selection: &Selection, batch_size: Option<i64>) -> Result<Self, Error> {
        let extract = |recording: &Recording| Extract {
            operators: Operators::measure(&recording.tables),
            memory: Memory::measure(&recording.tables),
        };
        let (job, extracts) = Job::with_extracts(trace, &selection.preferring_full_steps(trace)?, extract)?;
        let layout = Layout::measure(&job)?;
        let workers: Vec<_> = (extracts.raw.into_par_iter().enumerate())
            .map(|(position, extract)| Worker::measure(&job, &layout, position.into(), extract, batch_size))
            .collect::<Result<_, _>>()?;
        Ok(Self {
            collectives: measure_collectives(&job, &layout),
            pipeline: Pipeline::measure(&job, &layout, &workers),
            workers: workers.into(),
            layout,
            job,
        })
    }

    pub(crate) fn steady_workers(&self) -> impl Iterator<Item = &Worker> + Clone {
        self.workers.iter().filter(|worker| worker.is_steady())
    }

    pub(crate) fn batch_size(&self) -> Option<i64> {
        median(self.steady_workers().filter_map(|worker| worker.batch_size))
    }

    /// The configuration in which it was recorded.
    pub(crate) fn config(&self) -> Config {
        Config {
            world_size: Some(self.layout.cluster.ranks),
            nodes: Some(self.layout.cluster.nodes),
            batch_size: self.batch_size(),
            microbatches: self.pipeline.map(|pipeline| pipeline.microbatches),
            gpu: self.workers.iter().find_map(Worker::gpu_name).map(str::to_owned),
            ..Config::default()
        }
    }

    /// The median steady step.
    pub(crate) fn measured_step(&self) -> Nanos {
        median(self.job.steady_durations(self.job.baseline())).unwrap_or_default()
    }

    /// The median steady step of a replay.
    pub(crate) fn replay_step(&self, edits: &Edits) -> Result<Nanos, Error> {
        let replay = self.job.replay(edits)?;
        // Past the end of the replay's clock, steps would have no length. Callers refuse a step that is endless.
        if replay.durations().sum::<Nanos>() > LONGEST {
            return Ok(Nanos(i64::MAX));
        }
        Ok(median(self.job.steady_durations(&replay)).unwrap_or_default())
    }

    /// How much its steps differ from each other, as a share of one.
    pub(crate) fn unsteadiness(&self) -> f64 {
        let usual = Time::at_least_one(self.measured_step());
        let steps = self.job.steady_durations(self.job.baseline());
        robust_deviation(steps.into_iter().map(|step| Time::from(step) / usual - 1.0))
    }

    /// For a planner that takes only the ranks' own times, to which doubts about waiting between ranks are nothing.
    pub(crate) fn note_warnings_about_own_times(&self, notes: &mut Notes) {
        let doubts = self.job.doubts().texts();
        for warning in self.job.warnings().texts().into_iter().filter(|warning| !doubts.contains(warning)) {
            notes.warn(warning);
        }
    }

    pub(crate) fn first_captured_graph(
        &self,
        is_wanted: impl Fn(&Worker) -> bool,
    ) -> Result<(&Worker, ModelGraph), Error> {
        for worker in self.workers.iter().filter(|worker| is_wanted(worker)) {
            if let Some(graph) = self.job.trace().model_graph(self.job.process(worker.process).index_in_trace)? {
                return Ok((worker, graph));
            }
        }
        refuse!("the trace has no graph of its model; record it with --graph, and uncompiled")
    }

    /// Whether some of a pipeline's messages pass over a rank, as those of an interleaved one do.
    pub(crate) fn skips_stages(&self) -> bool {
        let mut messages = self.collectives.iter().filter(|collective| collective.is_steady && collective.is_message);
        messages.any(|message| {
            let stages = message.processes.iter().map(|&process| self.layout.stage_of(self.workers[process].rank));
            stages.clone().max().unwrap_or(0) - stages.min().unwrap_or(0) > 1
        })
    }

    /// The elements of the gradients in one pass of the lowest rank, if that has the whole model.
    fn gradient_elements(&self) -> Option<i64> {
        let worker = self.workers.first().filter(|_| self.layout.model_ranks == 1)?;
        let process = self.job.process(worker.process);
        let step = worker.steady_steps.iter().copied().find(|&step| process.profile[step].has_operators)?;
        let in_step =
            worker.operators.gradients.iter().filter(|gradient| process.step_at(gradient.ready) == Some(step));
        let elements = in_step.map(|gradient| gradient.elements).fold(0, i64::saturating_add) / worker.load.passes;
        (elements > 0).then_some(elements)
    }
}
