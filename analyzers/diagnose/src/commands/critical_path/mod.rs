//! `marey critical-path`: the critical path of each step, and what it is made of.

mod paths;
mod result;
mod text;
mod totals;

use std::cmp::Reverse;
use std::collections::BTreeMap;

use marey_format::Trace;
use marey_format::internal::Nanos;
use marey_graph::{Job, ProcessIndex, RankNumber, Selection, StepIndex, TiVec, mean, query};

use crate::model::Error;
pub(super) use paths::selected_paths;
pub(super) use result::KindShare;
pub use result::{CriticalPath, Segment, StepPath};
use result::{Label, NamedShare, Part, RankShare};
use totals::PathTotals;

pub fn critical_path(trace: &Trace, selection: &Selection) -> Result<CriticalPath, Error> {
    let job = Job::new(trace, selection)?;
    let (steps, slack) = rayon::join(|| selected_paths(&job), || query::slack(&job));
    let steps = steps?;
    let totals = PathTotals::new(&steps);

    let mut parts = Vec::new();
    for ((rank, kind, name), duration) in totals.by(|label| Some((label.rank, label.kind, &label.name))) {
        parts.push(Part { rank, kind, name: name.clone(), duration });
    }
    Ok(CriticalPath {
        origin_ns: job.origin().0.to_string(),
        kinds: totals.kinds(),
        ranks: rank_shares(&job, &totals, &slack),
        operators: named_shares(&totals, |label| label.operator.as_ref()),
        modules: named_shares(&totals, |label| label.module.as_ref()),
        parts,
        steps,
        warnings: job.warnings().clone(),
    })
}

fn rank_shares(job: &Job, totals: &PathTotals, slack: &TiVec<ProcessIndex, TiVec<StepIndex, Nanos>>) -> Vec<RankShare> {
    let mut slacks = BTreeMap::<RankNumber, Vec<Nanos>>::new();
    for member in job.steady_steps().flat_map(|step| &step.members) {
        slacks.entry(job.process(member.process).rank).or_default().push(slack[member.process][member.step]);
    }
    let on_path: BTreeMap<_, _> = totals.by(|label| Some(label.rank)).into_iter().collect();
    let mut shares = Vec::new();
    for (rank, slacks) in slacks {
        shares.push(RankShare {
            rank,
            duration_ns: on_path.get(&rank).copied().unwrap_or_default(),
            slack_ns: mean(slacks),
        });
    }
    shares.sort_by_key(|share| (Reverse(share.duration_ns), share.slack_ns));
    shares
}

fn named_shares(totals: &PathTotals, name: fn(&Label) -> Option<&String>) -> Vec<NamedShare> {
    totals.by(name).into_iter().map(|(name, duration_ns)| NamedShare { name: name.clone(), duration_ns }).collect()
}
