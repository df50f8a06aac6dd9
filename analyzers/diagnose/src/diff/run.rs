//! One run of a comparison: its steps after warm-up, and all that is compared of them.

use std::collections::{BTreeMap, BTreeSet};

use marey_format::Trace;
use marey_format::internal::{Nanos, RankTime, Table, WarningKind, Warnings, words};
use marey_graph::{Error, Job, Selection};

use super::interval::{Comparison, Figure, Sample, Series, compare};
use super::machine::{QuietStep, Workload, quiet_steps};
use super::setup::Setup;
use super::uses::{Uses, uses_in};
use crate::history::{StepTime, history};
use crate::tables::view::{View, each_view};
use crate::wall_time::after_warm_up;

/// With fewer steady steps in a run, nothing is known of its noise.
pub(super) const FEWEST_STEPS: usize = 5;

#[derive(Default)]
pub(super) struct Run {
    pub steps: Vec<Step>,
    /// When its first step began.
    pub began: Option<RankTime>,
    /// Most of its steps are `light`.
    pub is_light: bool,
    pub has_device_work: bool,
    pub ranks: BTreeSet<i32>,
    pub uses: Uses,
    /// Empty unless there is a gate.
    pub workload: Workload,
    pub setup: Setup,
    pub warnings: Warnings,
}

pub(super) struct Step {
    number: i64,
    /// Its number, counted from the start of the selection.
    pub position: i64,
    duration: Nanos,
    is_steady: bool,
    /// Only its mark is left, to keep the trace within a size.
    is_retired: bool,
    is_light: bool,
    /// Zero unless there is a gate.
    pub quiet: QuietStep,
}

impl Step {
    /// The median is of the steady steps. The mean is of all, so that it stands for the time that the run takes.
    pub(super) fn counts_for(&self, figure: Figure) -> bool {
        self.is_steady || figure == Figure::Mean
    }
}

impl Run {
    pub(super) fn read(trace: &Trace, selection: &Selection, is_gated: bool) -> Result<Self, Error> {
        let mut run = Self::default();
        let blocks = selection.blocks(trace)?;
        run.add_steps(trace, selection, &blocks, is_gated)?;
        run.add_marks(trace, selection)?;
        for block in &blocks {
            run.add_uses(trace, block)?;
        }
        run.setup.describe_run(run.ranks.len(), run.is_light, run.has_device_work);
        Ok(run)
    }

    fn add_steps(
        &mut self,
        trace: &Trace,
        selection: &Selection,
        blocks: &[Selection],
        is_gated: bool,
    ) -> Result<(), Error> {
        let mut replayed = Vec::new();
        let mut quiet = BTreeMap::new();
        for block in blocks {
            let job = Job::new(trace, block)?;
            replayed.extend(StepTime::of_selected(&job));
            if is_gated {
                let steps = job.steps.iter().zip(quiet_steps(&job)).filter(|(step, _)| step.selected);
                quiet.extend(steps.map(|(step, quiet)| (step.number, quiet)));
                self.workload.add(&job);
            }
            // Each block of a long run repeats the warnings of the first, with other counts.
            let fresh: Vec<_> = job.warnings.into_iter().filter(|warning| !self.warnings.has(warning.kind)).collect();
            self.warnings.extend(fresh);
        }

        let is_steady: BTreeMap<i64, bool> = replayed.iter().map(|step| (step.number, step.steady)).collect();
        let first_selected = selection.steps.as_ref().map_or(0, |steps| steps.start.max(0));
        let attempt = history(trace, selection)?.pop().ok_or(Error::Empty)?;
        for (number, duration) in after_warm_up(&attempt, &replayed) {
            self.steps.push(Step {
                number,
                position: number.saturating_sub(first_selected),
                duration,
                is_steady: is_steady.get(&number) == Some(&true),
                is_retired: number <= trace.steps().start && is_steady.get(&number) != Some(&true),
                is_light: false,
                quiet: quiet.get(&number).copied().unwrap_or_default(),
            });
        }
        Ok(())
    }

    /// Notes when the run began, and which steps are `light`.
    fn add_marks(&mut self, trace: &Trace, selection: &Selection) -> Result<(), Error> {
        let mut light = BTreeSet::new();
        for process in selection.processes(trace)? {
            for row in trace.read_table(process, "steps")?.tables.steps.rows() {
                let Some(number) = row.step.filter(|&number| selection.has_step(number)) else { continue };
                self.began = Some(self.began.unwrap_or(row.start_ns).min(row.start_ns));
                if row.detail == Some(words::LIGHT) {
                    light.insert(number);
                }
            }
        }
        for step in &mut self.steps {
            step.is_light = light.contains(&step.number);
        }
        let kept = self.steps.iter().filter(|step| !step.is_retired);
        let light_count = kept.clone().filter(|step| step.is_light).count();
        self.is_light = 2 * light_count >= kept.count();
        if !self.is_light && light_count > 0 {
            let text = format!("{light_count} `light` step(s) are in the step times and not in the lists of changes");
            self.warnings.add(WarningKind::StepsLeftOut, text);
        }
        Ok(())
    }

    fn add_uses(&mut self, trace: &Trace, block: &Selection) -> Result<(), Error> {
        let places: BTreeMap<i64, usize> = self.listed_steps().map(|step| step.number).zip(0..).collect();
        let look = |view: &View| (view.process.rank, uses_in(view, &places), Setup::of(view), view.has_device_work());
        // The job's warnings include the trace's, and the tables' own are about figures that are not shown here.
        let (views, _) = each_view(trace, block, look)?;
        for (rank, uses, setup, has_device_work) in views {
            if !uses.is_empty() {
                self.ranks.insert(rank);
            }
            self.setup.merge(&setup);
            self.has_device_work |= has_device_work;
            for (section, things) in uses {
                for (name, uses) in things {
                    self.uses.entry(section).or_default().entry(name).or_default().extend(uses);
                }
            }
        }
        Ok(())
    }

    pub(super) fn steps_for(&self, figure: Figure) -> impl Iterator<Item = &Step> {
        self.steps.iter().filter(move |step| step.counts_for(figure))
    }

    /// The steps whose rows are compared: those with the run's usual detail. Others name other things, and recording
    /// costs them another amount.
    pub(super) fn listed_steps(&self) -> impl Iterator<Item = &Step> {
        self.steps.iter().filter(|step| !step.is_retired && step.is_light == self.is_light)
    }

    fn durations(&self, figure: Figure) -> Series {
        self.steps_for(figure).map(|step| Sample { position: step.position, time: step.duration }).collect()
    }
}

/// The steps of both sides as they were measured.
pub(super) fn compare_steps(before: &[Run], after: &[Run], figure: Figure) -> Comparison {
    let side = |runs: &[Run]| -> Vec<Series> { runs.iter().map(|run| run.durations(figure)).collect() };
    compare(&side(before), &side(after), figure)
}
