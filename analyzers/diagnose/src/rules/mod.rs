//! The rules. Each looks at a job and proposes an edit, which `verdict` prices with the one replay.
//!
//! - A rule in `job` finds a *bottleneck*: something that slows all ranks.
//! - A rule in `rank` finds a *fault*: something that makes some ranks hold up the others.
//!
//! A rule is one file, with its detector, its evidence, its edit, its advice and its test. It never imports another
//! rule; what several need is in `compare`, `look` and the files beside this one. `docs/contributing.md` shows how to
//! add one.

mod breaks;
mod candidate;
mod context;
mod fault;
mod job;
mod lagging;
mod rank;
mod shared_advice;

pub(crate) use candidate::{Candidate, JobRule, Remedy, Statement};
pub(crate) use context::Context;
pub(crate) use fault::{Description, Fault, Hardware};
pub(crate) use job::JOB_RULES;

/// What the rank rules find. Whether any of it slows the job is for the replay to say.
pub(crate) fn find_faults<'a>(context: &'a Context) -> Vec<Box<dyn Fault + 'a>> {
    let mut unexplained = context.lags().iter().collect();
    rank::RANK_RULES.iter().filter_map(|rule| rule.claim(context, &mut unexplained)).collect()
}
