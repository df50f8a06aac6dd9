//! How near each rank is to the critical path.

use marey_format::internal::Nanos;
use typed_index_collections::{TiVec, ti_vec};

use crate::base::{JobTime, ProcessIndex, StepIndex};
use crate::job::Job;
use crate::replay::JobNode;

/// For each process and each of its steps, how much later it could have reached any one of its collectives before some
/// step would have ended later. In a step with no collective, this is how much later it could have ended.
pub fn slack(job: &Job) -> TiVec<ProcessIndex, TiVec<StepIndex, Nanos>> {
    let baseline = job.baseline();
    let latest = latest_times(job);
    let mut slack = TiVec::with_capacity(job.processes().len());
    for (index, process) in job.processes().iter_enumerated() {
        let slack_at = |node| {
            let node = baseline.numbering.job_node(index, node);
            (latest[node] - baseline.times[node]).max(Nanos(0))
        };
        // All ranks leave their last collective together, so the ends of steps say little where there is one.
        let mut at_calls: TiVec<StepIndex, Option<Nanos>> = ti_vec![None; process.profile.len()];
        for (call, nodes) in process.calls.iter().zip(&process.skeleton.calls) {
            let at_call = slack_at(nodes.start);
            at_calls[call.step] = Some(at_calls[call.step].map_or(at_call, |least| least.min(at_call)));
        }
        let steps = at_calls.into_iter().zip(&process.skeleton.steps);
        slack.push(steps.map(|(at_calls, nodes)| at_calls.unwrap_or_else(|| slack_at(nodes.end))).collect());
    }
    slack
}

/// The latest time of each node at which every step would still end when it did.
fn latest_times(job: &Job) -> TiVec<JobNode, JobTime> {
    let baseline = job.baseline();
    let mut latest: TiVec<JobNode, _> = ti_vec![JobTime(i64::MAX); baseline.times.len()];
    for (step, replayed) in job.steps().iter().zip(&baseline.steps) {
        for member in &step.members {
            let end = job.process(member.process).skeleton.steps[member.step].end;
            latest[baseline.numbering.job_node(member.process, end)] = replayed.time.end;
        }
    }
    for &node in job.decisions().order.iter().rev() {
        for edge in job.decisions().edges_into(node) {
            latest[edge.from] = latest[edge.from].min(latest[node] + (Nanos(0) - edge.length));
        }
    }
    latest
}
