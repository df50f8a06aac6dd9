//! `marey what-if`: the step time after some changes, by replay.

mod changes;
mod fixed_kinds;
mod fixed_ranks;
mod result;

use marey_format::Trace;
use marey_format::internal::{Nanos, WarningKind};
use marey_graph::{FEWEST_FULL_STEPS, Job, JobStep, Peers, RankNumber, Replay, Selection, mean, median};

use crate::history::{StepTime, timing_steps};
use crate::model::{Error, sorted};
use crate::rules::Context;
pub use changes::Changes;
use changes::{Plan, plan_changes};
pub use result::WhatIf;

pub fn what_if(trace: &Trace, selection: &Selection, asked: &Changes) -> Result<WhatIf, Error> {
    let mut result = WhatIf {
        fixed_ranks: sorted(asked.fixed_ranks.iter().copied().map(RankNumber)),
        only_fixes_ranks: asked.only_fixes_ranks(),
        ..WhatIf::default()
    };
    let mut measured = Durations::default();
    let mut predicted = Durations::default();
    let mut unmatched_patterns: Vec<&str> = asked.scales.iter().map(|(pattern, _)| pattern.as_str()).collect();
    let mut shows_only_in_full = false;
    for block in selection.blocks(trace)? {
        let job = Job::new(trace, &block)?;
        unmatched_patterns = patterns_that_fit_nothing(&job, unmatched_patterns)?;
        let Plan { edits, mut lines, warnings, is_partly_priced, needs_operators } =
            plan_changes(&Context::new(&Peers::new(&job)), asked)?;
        let replay = job.replay(&edits)?;
        measured.add(&job, job.baseline(), asked);
        predicted.add(&job, &replay, asked);

        let changes_steps = !replay.durations().eq(job.baseline().durations());
        result.is_best_case |= changes_steps && job.processes().iter().any(|process| process.may_lack_stream_waits);
        shows_only_in_full |= needs_operators;
        result.is_partly_priced |= is_partly_priced;
        result.warnings.add_new_kinds(&warnings);
        lines.retain(|line| !result.lines.contains(line));
        result.lines.extend(lines);
    }
    if let Some(&pattern) = unmatched_patterns.first() {
        return Err(Error::NothingToScale(pattern.to_owned()));
    }
    let uses_sample = shows_only_in_full && measured.has_sample();
    if uses_sample {
        let text =
            "these changes show only in full steps, so the times are of those, and include the cost of recording them";
        result.warnings.add(WarningKind::StepsLeftOut, text);
    }
    if !uses_sample && !asked.scales.is_empty() && measured.all.iter().any(|step| step.steady && !step.is_full) {
        let text = "`light` steps name no operators and few kernels, so a pattern changes little in them";
        result.warnings.add(WarningKind::MissingDetail, text);
    }
    (result.measured_step_ns, result.measured_mean_step_ns) = measured.median_and_mean(uses_sample);
    (result.predicted_step_ns, result.predicted_mean_step_ns) = predicted.median_and_mean(uses_sample);
    result.gain_ns = result.measured_mean_step_ns - result.predicted_mean_step_ns;
    Ok(result)
}

#[derive(Default)]
struct Durations {
    all: Vec<StepTime>,
    for_mean: Vec<Nanos>,
    /// Of the full steps that stand for the others.
    sampled_steady: Vec<Nanos>,
    sampled_for_mean: Vec<Nanos>,
}

impl Durations {
    fn add(&mut self, job: &Job, replay: &Replay, asked: &Changes) {
        let may_change_breaks =
            !asked.scales.is_empty() || !asked.without_breaks.is_empty() || !asked.fixed_kinds.is_empty();
        let is_in_mean = |step: &JobStep| if may_change_breaks { step.settled } else { step.steady };
        self.all.extend(StepTime::in_replay(job, replay));
        self.for_mean.extend(job.durations_where(replay, is_in_mean));
        self.sampled_steady.extend(job.durations_where(replay, |step| step.is_sampled && step.steady));
        self.sampled_for_mean.extend(job.durations_where(replay, |step| step.is_sampled && is_in_mean(step)));
    }

    /// Whether there are light steps, and enough full ones to stand for them.
    fn has_sample(&self) -> bool {
        self.sampled_steady.len() >= FEWEST_FULL_STEPS && self.all.iter().any(|step| step.steady && !step.is_full)
    }

    fn median_and_mean(self, uses_sample: bool) -> (Nanos, Nanos) {
        if uses_sample {
            return (median(self.sampled_steady).unwrap_or_default(), mean(self.sampled_for_mean));
        }
        (median(timing_steps(&self.all).map(|step| step.duration)).unwrap_or_default(), mean(self.for_mean))
    }
}

fn patterns_that_fit_nothing<'a>(job: &Job, patterns: Vec<&'a str>) -> Result<Vec<&'a str>, Error> {
    let mut unmatched = Vec::new();
    'patterns: for pattern in patterns {
        for process in job.processes() {
            if process.search_names(pattern)? {
                continue 'patterns;
            }
        }
        unmatched.push(pattern);
    }
    Ok(unmatched)
}
