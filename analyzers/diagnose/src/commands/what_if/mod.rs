//! `marey what-if`: the step time after some changes, by replay.

mod changes;
mod fixed_kinds;
mod fixed_ranks;
mod result;

use marey_format::Trace;
use marey_format::internal::Nanos;
use marey_graph::{Job, Peers, RankNumber, Replay, Selection, mean, median};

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
    for block in selection.blocks(trace)? {
        let job = Job::new(trace, &block)?;
        unmatched_patterns = patterns_that_fit_nothing(&job, unmatched_patterns)?;
        let Plan { edits, mut lines, warnings, is_partly_priced } =
            plan_changes(&Context::new(&Peers::new(&job)), asked)?;
        let replay = job.replay(&edits)?;
        measured.add(&job, job.baseline(), asked);
        predicted.add(&job, &replay, asked);

        let changes_steps = !replay.durations().eq(job.baseline().durations());
        result.is_best_case |= changes_steps && job.processes().iter().any(|process| process.may_lack_stream_waits);
        result.is_partly_priced |= is_partly_priced;
        result.warnings.add_new_kinds(&warnings);
        lines.retain(|line| !result.lines.contains(line));
        result.lines.extend(lines);
    }
    if let Some(&pattern) = unmatched_patterns.first() {
        return Err(Error::NothingToScale(pattern.to_owned()));
    }
    result.measured_step_ns = median(measured.for_median).unwrap_or_default();
    result.predicted_step_ns = median(predicted.for_median).unwrap_or_default();
    result.measured_mean_step_ns = mean(measured.for_mean);
    result.predicted_mean_step_ns = mean(predicted.for_mean);
    result.gain_ns = result.measured_mean_step_ns - result.predicted_mean_step_ns;
    Ok(result)
}

#[derive(Default)]
struct Durations {
    for_median: Vec<Nanos>,
    for_mean: Vec<Nanos>,
}

impl Durations {
    fn add(&mut self, job: &Job, replay: &Replay, asked: &Changes) {
        self.for_median.extend(job.steady_durations(replay));
        let may_change_breaks =
            !asked.scales.is_empty() || !asked.without_breaks.is_empty() || !asked.fixed_kinds.is_empty();
        self.for_mean.extend(if may_change_breaks {
            job.settled_durations(replay)
        } else {
            job.steady_durations(replay)
        });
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
