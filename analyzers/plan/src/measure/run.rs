//! One trace, with all that the planners ask of it.

use marey_format::Trace;
use marey_format::internal::{Device, Nanos};
use marey_graph::{Edits, Job, Selection, median};
use rayon::prelude::*;

use crate::base::config::LONGEST;
use crate::measure::collectives::Exchange;
use crate::measure::layout::Layout;
use crate::measure::operators::Operators;
use crate::model::batch::Load;
use crate::model::memory::Memory;
use crate::{Error, Notes, refuse, spread};

pub(crate) struct Run<'a> {
    pub job: Job<'a>,
    pub layout: Layout,
    pub exchanges: Vec<Exchange>,
    /// One for each of the job's parts.
    pub workers: Vec<Worker>,
}

pub(crate) struct Worker {
    pub rank: i32,
    pub batch_size: Option<i64>,
    /// Indices of its steady steps. A part with none says nothing of speed.
    pub steps: Vec<usize>,
    pub operators: Operators,
    pub load: Load,
    pub memory: Option<Memory>,
    pub device: Option<Device>,
}

impl<'a> Run<'a> {
    /// `batch_sizes` is empty, or has one for each trace.
    pub(crate) fn all(
        traces: &[&'a Trace],
        selection: &Selection,
        batch_sizes: &[i64],
        notes: &mut Notes,
    ) -> Result<Vec<Self>, Error> {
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
        let runs =
            traces.iter().enumerate().map(|(at, trace)| Self::of(trace, selection, batch_sizes.get(at).copied()));
        let runs = runs.collect::<Result<Vec<_>, _>>()?;
        if runs.iter().any(|run| run.layout.is_on_gpus != runs[0].layout.is_on_gpus) {
            refuse!("some of the traces ran on GPUs and some did not; give runs of one job");
        }
        let sizes: Vec<_> = runs.iter().filter_map(Run::gradient_elements).collect();
        if sizes.iter().any(|&size| size != sizes[0]) {
            notes.warn("the traces have different numbers of gradients; if they are not of one model, give only one's");
        }
        runs.iter().flat_map(|run| run.job.warnings.texts()).for_each(|warning| notes.warn(warning));
        Ok(runs)
    }

    fn of(trace: &'a Trace, selection: &Selection, batch_size: Option<i64>) -> Result<Self, Error> {
        let (job, extracts) =
            Job::with_extracts(trace, selection, |it| (Operators::of(&it.tables), Memory::of(&it.tables)))?;
        let layout = Layout::of(&job);
        let worker = |(index, (operators, memory)): (usize, (Operators, Option<Memory>))| {
            let (part, process) = (&job.parts[index], &trace.processes()[job.parts[index].process]);
            let steps: Vec<_> = (0..part.profile.len()).filter(|&step| job.is_steady(index, step)).collect();
            let used = part.devices();
            Worker {
                rank: part.rank,
                batch_size: batch_size.or(process.batch_size).filter(|&size| size > 0),
                load: Load::of(&job, &layout, index, &steps, &operators),
                device: process.devices.iter().find(|device| used.contains(&device.index)).cloned(),
                steps,
                operators,
                memory,
            }
        };
        let workers = extracts.into_par_iter().enumerate().map(worker).collect();
        Ok(Self { exchanges: Exchange::all(&job, &layout), job, layout, workers })
    }

    pub(crate) fn steady_workers(&self) -> impl Iterator<Item = &Worker> + Clone {
        self.workers.iter().filter(|worker| !worker.steps.is_empty())
    }

    pub(crate) fn batch_size(&self) -> Option<i64> {
        median(self.steady_workers().filter_map(|worker| worker.batch_size))
    }

    /// In one pass of the lowest rank, if it has the whole model.
    fn gradient_elements(&self) -> Option<i64> {
        let (worker, part) = (self.workers.first().filter(|_| self.layout.model_ranks == 1)?, &self.job.parts[0]);
        let step = worker.steps.iter().copied().find(|&step| part.profile[step].has_operators)?;
        let gradients = worker.operators.gradients.iter().filter(|it| part.step_at(it.ready) == Some(step));
        Some(gradients.map(|it| it.elements).fold(0, i64::saturating_add) / worker.load.passes)
            .filter(|&count| count > 0)
    }

    pub(crate) fn gpu_name(&self) -> Option<&str> {
        self.workers.iter().find_map(|worker| worker.device.as_ref()?.name.as_deref())
    }

    pub(crate) fn measured_step(&self) -> Nanos {
        median(self.job.steady_durations(&self.job.recorded)).unwrap_or_default()
    }

    /// The median steady step of a replay.
    pub(crate) fn step(&self, edits: &Edits) -> Nanos {
        let replay = self.job.replay(edits);
        // Past the end of the replay's clock, steps would have no length. Callers refuse a step that is endless.
        if replay.durations().fold(Nanos(0), |sum, length| sum + length) > LONGEST {
            return Nanos(i64::MAX);
        }
        median(self.job.steady_durations(&replay)).unwrap_or_default()
    }

    /// How much its steps differ from each other, as a share of one.
    pub(crate) fn unsteadiness(&self) -> f64 {
        let usual = self.measured_step().0.max(1) as f64;
        spread(self.job.steady_durations(&self.job.recorded).iter().map(|length| length.0 as f64 / usual - 1.0))
    }
}
