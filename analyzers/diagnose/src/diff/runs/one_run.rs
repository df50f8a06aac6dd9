//! One run of a comparison: its steps after warm-up, and all that is compared of them.

use std::collections::{BTreeMap, BTreeSet};

use marey_format::Trace;
use marey_format::internal::{Nanos, RankTime, Table, WarningKind, Warnings, words};
use marey_graph::{Error, FEWEST_FULL_STEPS, Job, Selection, StepNumber};

use super::quiet::{QuietStep, quiet_steps};
use super::setup::Setup;
use super::spending::{ListedStep, Spending};
use super::workload::Workload;
use crate::diff::noise::{Figure, Position, Sample, Samples};
use crate::history::{StepTime, after_warm_up, read_history};
use crate::tables::input::read_each;

/// With fewer steady steps in a run, nothing is known of its noise.
pub(crate) const FEWEST_STEPS: usize = 5;

#[derive(Default)]
pub(crate) struct Run {
    steps: Vec<Step>,
    /// When the first step began.
    pub began: Option<RankTime>,
    /// Most steps are `light`.
    pub is_light: bool,
    pub has_kernels: bool,
    pub ranks: BTreeSet<i32>,
    pub spending: Spending,
    /// Empty unless there is a gate.
    pub workload: Workload,
    pub setup: Setup,
    pub warnings: Warnings,
}

pub(crate) struct Step {
    number: StepNumber,
    pub position: Position,
    duration: Nanos,
    is_steady: bool,
    /// The step's rows were deleted to keep the trace within a size, and only its mark is left.
    is_deleted: bool,
    is_light: bool,
    /// Zero unless there is a gate.
    quiet: QuietStep,
}

impl Step {
    /// The median is of the steady steps. The mean is of all, so that it stands for the time that the run takes.
    fn counts_for(&self, figure: Figure) -> bool {
        self.is_steady || figure == Figure::Mean
    }
}

/// What the replays of a run's blocks give.
#[derive(Default)]
struct Replayed {
    steps: Vec<StepTime>,
    /// By step number. Empty unless there is a gate.
    quiet: BTreeMap<StepNumber, QuietStep>,
}

impl Run {
    pub(crate) fn read(trace: &Trace, selection: &Selection, has_gate: bool) -> Result<Self, Error> {
        let mut run = Self::default();
        let blocks = selection.blocks(trace)?;
        let mut replayed = Replayed::default();
        for block in &blocks {
            run.replay_block(&Job::new(trace, block)?, has_gate, &mut replayed)?;
        }
        run.steps = steps_after_warm_up(trace, selection, &replayed)?;
        run.read_marks(trace, selection)?;
        run.find_usual_detail();
        for block in &blocks {
            run.read_spending(trace, block)?;
        }
        run.setup.describe_run(run.ranks.len(), run.is_light, run.has_kernels);
        Ok(run)
    }

    pub(crate) fn steady_step_count(&self) -> usize {
        self.steps.iter().filter(|step| step.is_steady).count()
    }

    /// The steps whose rows are compared: those with the run's usual detail. Others name other things, and recording
    /// costs them another amount.
    pub(crate) fn listed_steps(&self) -> impl Iterator<Item = &Step> {
        self.steps.iter().filter(|step| !step.is_deleted && step.is_light == self.is_light)
    }

    /// The measured duration of each step that counts for the figure.
    pub(crate) fn durations(&self, figure: Figure) -> Samples {
        let steps = self.steps.iter().filter(|step| step.counts_for(figure));
        steps.map(|step| Sample { position: step.position, time: step.duration }).collect()
    }

    /// A time from each listed step that counts for the figure, as replayed with no time in the run queue.
    pub(crate) fn quiet_samples(&self, figure: Figure, time: impl Fn(&QuietStep) -> Nanos) -> Samples {
        let steps = self.listed_steps().filter(|step| step.counts_for(figure));
        steps.map(|step| Sample { position: step.position, time: time(&step.quiet) }).collect()
    }

    fn replay_block(&mut self, job: &Job, has_gate: bool, replayed: &mut Replayed) -> Result<(), Error> {
        replayed.steps.extend(StepTime::replayed(job));
        if has_gate {
            replayed.quiet.extend(quiet_steps(job)?);
            self.workload.add(job);
        }
        self.warnings.add_new_kinds(job.warnings());
        Ok(())
    }

    /// Notes when the run began, and which steps are `light`.
    fn read_marks(&mut self, trace: &Trace, selection: &Selection) -> Result<(), Error> {
        let mut light_steps = BTreeSet::new();
        for process in selection.processes(trace)? {
            for row in trace.read_table(process, "steps")?.tables.steps.rows() {
                let Some(number) = row.step.filter(|&number| selection.has_step(number)) else { continue };
                self.began = Some(self.began.unwrap_or(row.start_ns).min(row.start_ns));
                if row.detail == Some(words::LIGHT) {
                    light_steps.insert(number);
                }
            }
        }
        for step in &mut self.steps {
            step.is_light = light_steps.contains(&step.number.0);
        }
        Ok(())
    }

    fn find_usual_detail(&mut self) {
        let kept = || self.steps.iter().filter(|step| !step.is_deleted);
        let light_count = kept().filter(|step| step.is_light).count();
        // Only full steps show which operators changed, so a run of them is preferred, however few they are of all.
        let details: Vec<_> = kept().map(|step| step.is_light).collect();
        let has_full_run = details.chunk_by(|a, b| a == b).any(|run| !run[0] && run.len() >= FEWEST_FULL_STEPS);
        self.is_light = 2 * light_count >= kept().count() && !has_full_run;
        if !self.is_light && light_count > 0 {
            let text = format!("{light_count} `light` step(s) are in the step times and not in the lists of changes");
            self.warnings.add(WarningKind::StepsLeftOut, text);
        }
    }

    fn read_spending(&mut self, trace: &Trace, block: &Selection) -> Result<(), Error> {
        struct OfProcess {
            rank: i32,
            spending: Spending,
            setup: Setup,
            has_kernels: bool,
        }
        let listed: BTreeMap<i64, ListedStep> =
            self.listed_steps().enumerate().map(|(index, step)| (step.number.0, ListedStep(index))).collect();
        let read = read_each(trace, block, |input| OfProcess {
            rank: input.process.rank,
            spending: Spending::measure(input, &listed),
            setup: Setup::of_process(input.process, input.tables),
            has_kernels: input.has_kernels(),
        })?;
        // The job's warnings include the trace's, and the tables' own are about figures that are not shown here.
        for process in read.results {
            if !process.spending.is_empty() {
                self.ranks.insert(process.rank);
            }
            self.spending.merge(process.spending);
            self.setup.merge(&process.setup);
            self.has_kernels |= process.has_kernels;
        }
        Ok(())
    }
}

fn steps_after_warm_up(trace: &Trace, selection: &Selection, replayed: &Replayed) -> Result<Vec<Step>, Error> {
    let steady: BTreeMap<StepNumber, bool> = replayed.steps.iter().map(|step| (step.number, step.steady)).collect();
    let first_selected = selection.steps.as_ref().map_or(0, |steps| steps.start.max(0));
    let attempt = read_history(trace, selection)?.pop().ok_or(Error::Empty)?;
    let mut steps = Vec::new();
    for StepTime { number, duration, .. } in after_warm_up(&attempt, &replayed.steps) {
        let is_steady = steady.get(&number) == Some(&true);
        steps.push(Step {
            number,
            position: Position(number.0.saturating_sub(first_selected)),
            duration,
            is_steady,
            is_deleted: number.0 <= trace.steps().start && !is_steady,
            is_light: false,
            quiet: replayed.quiet.get(&number).copied().unwrap_or_default(),
        });
    }
    Ok(steps)
}
