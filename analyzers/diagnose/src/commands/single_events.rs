//! What the analysis knows of single events, for other tools to draw or query.

use std::ops::Range;
use std::sync::Arc;

use marey_format::Trace;
use marey_format::internal::{Nanos, RankTime};
use marey_graph::{
    ClockFit, CollectiveIndex, Job, JobTime, RankNumber, Selection, StepNumber, TimedCall, TimedCollective, query,
};

use super::critical_path::{StepPath, selected_paths};
use crate::model::Error;
use crate::verdict::Bandwidth;

pub struct Results {
    /// What every [`JobTime`] counts from, on the lowest rank's clock.
    pub origin: RankTime,
    /// Each fit, after the position of its process in [`Trace::processes`].
    pub clocks: Vec<(usize, ClockFit)>,
    pub paths: Vec<StepPath>,
    /// The members of a collective follow each other, in the order of their arrival.
    pub collectives: Vec<CollectiveResult>,
    pub warnings: Vec<String>,
}

impl Results {
    /// A time as the lowest rank's clock would show it.
    pub fn rank_time(&self, time: JobTime) -> RankTime {
        self.origin + Nanos(time.0)
    }
}

/// One rank's part in one collective.
pub struct CollectiveResult {
    pub collective: CollectiveIndex,
    /// The position of its process in [`Trace::processes`].
    pub process: usize,
    pub rank: RankNumber,
    pub step: StepNumber,
    pub launch_id: Option<i64>,
    pub op: Arc<str>,
    pub group_name: Option<Arc<str>>,
    pub bytes: Option<i64>,
    pub start: JobTime,
    pub duration: Nanos,
    /// The rest is unknown for a collective that was not matched.
    pub wait: Option<Nanos>,
    pub transfer: Option<Nanos>,
    pub last_rank: Option<RankNumber>,
    pub bandwidth: Option<Bandwidth>,
}

/// All ranks are analysed, since each one's path and waits depend on the others.
pub fn results(trace: &Trace, steps: Option<Range<i64>>) -> Result<Results, Error> {
    let selection = Selection { ranks: None, steps };
    let job = Job::new(trace, &selection)?;
    let mut collectives = Vec::new();
    for collective in query::collectives(&job) {
        let group_size = collective.group_size(&job);
        for member in collective.members.iter().filter(|member| selection.has_step(member.step.0)) {
            collectives.push(member_result(&job, &collective, member, group_size));
        }
    }
    let mut clocks = Vec::new();
    for (index, process) in job.processes().iter_enumerated() {
        clocks.extend(job.clock(index).map(|fit| (process.index_in_trace, fit)));
    }
    let paths = selected_paths(&job)?;
    Ok(Results { origin: job.origin(), clocks, paths, collectives, warnings: job.warnings().texts() })
}

fn member_result(job: &Job, collective: &TimedCollective, member: &TimedCall, group_size: usize) -> CollectiveResult {
    let call = member.call;
    let is_matched = collective.is_matched;
    let transfer = is_matched.then(|| member.end - member.transfer_start);
    CollectiveResult {
        collective: collective.index,
        process: job.process(member.process).index_in_trace,
        rank: member.rank,
        step: member.step,
        launch_id: call.launch_id,
        op: call.op.clone(),
        group_name: call.group.clone(),
        bytes: call.bytes,
        start: member.start,
        duration: member.end - member.start,
        wait: is_matched.then_some(member.wait),
        transfer,
        last_rank: is_matched.then(|| collective.last_to_arrive()),
        bandwidth: transfer.and_then(|transfer| Bandwidth::new(&call.op, call.bytes, group_size, transfer)),
    }
}
