//! What the analysis knows of single events, for other tools to draw or query.

use std::sync::Arc;

use marey_format::Trace;
use marey_format::internal::{Nanos, RankTime};
use marey_graph::{ClockFit, Job, JobTime, Selection};

use crate::Error;
use crate::bandwidth::{group_size, rates};
use crate::critical_path::{StepPath, paths};

pub struct Results {
    /// What every [`JobTime`] counts from, on the lowest rank's clock.
    pub origin: RankTime,
    /// By index into [`Trace::processes`].
    pub clocks: Vec<(usize, ClockFit)>,
    pub paths: Vec<StepPath>,
    /// The members of a communication follow each other, in the order of their arrival.
    pub collectives: Vec<CollectiveResult>,
    pub warnings: Vec<String>,
}

pub struct CollectiveResult {
    /// The same for all members of one communication.
    pub communication: usize,
    pub process: usize,
    pub rank: i32,
    pub step: i64,
    pub launch_id: Option<i64>,
    pub op: Arc<str>,
    pub group_name: Option<Arc<str>>,
    pub bytes: Option<i64>,
    pub start: JobTime,
    pub duration: Nanos,
    /// These are unknown for one that was not matched.
    pub wait: Option<Nanos>,
    pub transfer: Option<Nanos>,
    pub last_rank: Option<i32>,
    /// In bytes a second: the algorithm's, and the bus's.
    pub bandwidths: Option<(f64, f64)>,
}

/// All ranks are analysed, since each one's path and waits depend on the others.
pub fn results(trace: &Trace, steps: Option<std::ops::Range<i64>>) -> Result<Results, Error> {
    let selection = Selection { ranks: None, steps };
    let job = Job::new(trace, &selection)?;
    let mut collectives = Vec::new();
    for (index, communication) in job.communications().enumerate() {
        let (members, size) = (&communication.members, group_size(&job, &communication));
        let is_matched = communication.is_matched;
        collectives.extend(members.iter().filter(|member| selection.has_step(member.step)).map(|member| {
            let (call, transfer) = (member.call, is_matched.then(|| member.end - member.transfer_start));
            CollectiveResult {
                communication: index,
                process: job.parts[member.part].process,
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
                last_rank: is_matched.then(|| members[members.len() - 1].rank),
                bandwidths: transfer.and_then(|transfer| rates(&call.op, call.bytes, size, transfer)),
            }
        }));
    }
    let selected: Vec<_> = (0..job.steps.len()).filter(|&index| job.steps[index].selected).collect();
    let clocks = job.parts.iter().enumerate().filter_map(|(index, part)| Some((part.process, job.clock(index)?)));
    Ok(Results {
        origin: job.origin(),
        clocks: clocks.collect(),
        paths: paths(&job, &selected),
        collectives,
        warnings: job.warnings.texts(),
    })
}
