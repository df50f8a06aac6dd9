//! The rules. Each looks at a job and proposes an edit, which `verdict` prices with the one replay.
//!
//! - A rule in `job` finds a *bottleneck*: something that slows all ranks.
//! - A rule in `rank` finds a *fault*: something that makes some ranks hold up the others.
//!
//! A rule is one file, with its detector, its evidence, its edit, its advice, its test and, at the top, its entry in
//! the manual. It never imports another rule; what several need is in `compare`, `look` and the files beside this one.
//! `docs/contributing.md` shows how to add one.
//!
//! | To see | A rule in `job` uses |
//! |---|---|
//! | Kernels and copies, or on a CPU the outermost operators | `step.work`, `step.work_named(test)` |
//! | What the host did, and where it waited for its GPU | `step.host()`, `step.waits` |
//! | Collectives and annotations | `step.calls`, `step.annotations(start_of_name)` |
//! | The shapes and types of one step's operators | `context.sample()` |
//! | Each rank's time in each steady step, by cost | `context.peers.profiles()` |
//!
//! | To price | It uses |
//! |---|---|
//! | A kernel or an operator that gets faster, or with a factor of 0 goes | `found.shorten(work, factor)` |
//! | Some of the host's time | `found.shorten_host(time, factor)` |
//! | Waits for the GPU, or a collective, that go away | `found.skip_waits(waits)`, `found.drop_call(index)` |
//! | A whole cost on all ranks, with no survey | `Edits::without([Cost::Gc])`, as in `job/gc.rs` |
//!
//! `found.count` counts occurrences. A survey asks for `Steps::WithOperators`, unless light steps show the cause too.

mod breaks;
mod candidate;
mod context;
mod entries;
mod fault;
mod job;
mod lagging;
mod rank;
mod shared_advice;

pub(crate) use candidate::{Candidate, JobRule, Remedy, Statement};
pub(crate) use context::Context;
pub use entries::{BOTTLENECK_ENTRIES, STRAGGLER_ENTRIES};
pub(crate) use fault::{Description, Fault, Hardware};
pub(crate) use job::JOB_RULES;

/// What the rank rules find. Whether any of it slows the job is for the replay to say.
pub(crate) fn find_faults<'a>(context: &'a Context) -> Vec<Box<dyn Fault + 'a>> {
    let mut unexplained = context.lags().iter().collect();
    rank::RANK_RULES.iter().filter_map(|rule| rule.claim(context, &mut unexplained)).collect()
}
