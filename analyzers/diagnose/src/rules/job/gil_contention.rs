//! `gil_contention`: Another Python thread holds the GIL while the model wants to run. Move its work to another
//! process.
//!
//! ```diff
//! -pool = concurrent.futures.ThreadPoolExecutor(1)
//! +pool = concurrent.futures.ProcessPoolExecutor(1)
//! ```
//!
//! Only marey's own recordings show this, since their samples of Python's stacks say which thread held the GIL. The
//! gain is that of never waiting for it.

use marey_format::internal::Nanos;
use marey_graph::{Cost, Error, HostState, length, share};
use marey_text::time;

use crate::look::{Found, Step, Steps, places_of_stacks};
use crate::rules::candidate::{Advice, Candidate, JobRule};
use crate::rules::context::Context;

pub(super) const RULE: JobRule = JobRule { kind: "gil_contention", takes_from: &["host_code", "host_bound"], detect };

const FEWEST_SAMPLES: usize = 4;
/// Python makes a thread give up the GIL 5 ms after another has asked for it.
const LONGEST_TURN: Nanos = Nanos::from_millis(6);

const ADVICE: Advice = Advice {
    text: "Move that thread's work into another process, or run it less often.",
    example: "pool = concurrent.futures.ProcessPoolExecutor(1); pool.submit(work, values)",
};

fn detect(context: &Context) -> Result<Option<Candidate>, Error> {
    if !context.has_cost(Cost::Stall) {
        return Ok(None);
    }
    let Some(survey) = context.survey(Steps::WithOperators, look)? else { return Ok(None) };

    // The counters say how long the thread slept, and the samples whether another one had the GIL for that long.
    let process = context.job.process(survey.process);
    let detail = process.load_detail()?;
    let steps = context.surveyor()?.settled_steps(survey.process);
    let holders: Vec<_> = steps.iter().flat_map(|&step| detail.gil_holders_within(process.step_time(step))).collect();
    let held: Nanos = holders.iter().map(|holder| holder.stands_for).sum();
    if holders.len() < FEWEST_SAMPLES || held < share(survey.time, 0.5 * steps.len() as f64) {
        return Ok(None);
    }
    let places = places_of_stacks(detail, holders.iter().map(|holder| (holder.stack, holder.stands_for)), steps.len());
    let claim =
        format!("the model waits {} a step for the GIL, which another thread holds; without that", time(survey.time));
    Ok(Some(Candidate::from_survey(survey, claim, ADVICE).at(places)))
}

fn look(step: &Step, found: &mut Found) {
    for nap in step.host().filter(|piece| piece.state == HostState::Asleep) {
        // Outside the model, a longer sleep may be of the thread's own accord.
        if nap.module.is_some() || step.is_in_optimizer(nap.time.start) || length(&nap.time) <= LONGEST_TURN {
            found.shorten_host(nap.time, 0.0);
        }
    }
}
