//! Another Python thread holds the GIL while the model wants to run, so each operator waits for its turn.

use marey_format::internal::{Nanos, RankTime};
use marey_graph::{Cost, Error, HostState, ratio};
use marey_text::time;

use crate::look::{Found, Step, Steps, places_of_stacks};
use crate::rules::candidate::{Advice, Candidate, JobRule};
use crate::rules::context::Context;

pub(super) const RULE: JobRule = JobRule { kind: "gil_contention", takes_from: &["host_code", "host_bound"], detect };

const FEWEST_SAMPLES: f64 = 4.0;
const ASLEEP: &str = "asleep";

const ADVICE: Advice = Advice {
    text: "Move that thread's work into another process, or run it less often.",
    example: "pool = concurrent.futures.ProcessPoolExecutor(1); pool.submit(work, values)",
};

fn detect(context: &Context) -> Result<Option<Candidate>, Error> {
    if !context.has_cost(Cost::Stall) {
        return Ok(None);
    }
    let Some(seen) = context.survey(Steps::WithOperators, look)? else { return Ok(None) };
    if seen.count * (seen.step_count as f64) < FEWEST_SAMPLES {
        return Ok(None);
    }
    // One step has too few samples to go by, so each loses the same share of its sleep.
    let for_the_gil = ratio(seen.time, seen.tally(ASLEEP)).min(1.0);
    let wake = |step: &Step, found: &mut Found| {
        found.edit.scale(step.profile.number, Cost::Stall, 1.0 - for_the_gil);
        found.charge(step.time.clone(), marey_graph::share(step.profile.costs[Cost::Stall], for_the_gil));
    };
    let Some(survey) = context.survey(Steps::WithOperators, wake)? else { return Ok(None) };

    let process = context.job.process(seen.process);
    let detail = process.load_detail()?;
    let steps = context.surveyor()?.settled_steps(seen.process);
    let holders = steps.iter().flat_map(|&step| detail.gil_holders_within(process.step_time(step)));
    let places = places_of_stacks(detail, holders.map(|holder| (holder.stack, holder.stands_for)), steps.len());
    let claim =
        format!("the model waits {} a step for the GIL, which another thread holds; without that", time(survey.time));
    Ok(Some(Candidate::from_survey(survey, claim, ADVICE).at(places)))
}

fn look(step: &Step, found: &mut Found) {
    found.tally(ASLEEP, step.profile.costs[Cost::Stall]);
    for holder in step.detail.gil_holders_within(step.time.clone()).filter(|holder| needs_the_gil(step, holder.time)) {
        found.count += 1;
        found.charge(holder.time..holder.time + Nanos(1), holder.stands_for);
    }
}

/// An operator runs without the GIL. Outside the model and the optimizer, the thread may be asleep of its own accord.
fn needs_the_gil(step: &Step, moment: RankTime) -> bool {
    let piece = step.detail.host_piece_at(moment);
    let is_in_model = piece.module.is_some() && !step.is_in_backward(moment);
    matches!(piece.state, HostState::Working | HostState::Asleep)
        && piece.operator.is_none()
        && (is_in_model || step.is_in_optimizer(moment))
}
