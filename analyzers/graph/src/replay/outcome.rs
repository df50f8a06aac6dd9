//! What a replay finds: when each step, and each node of each skeleton, happens.

use std::ops::Range;

use marey_format::internal::Nanos;
use typed_index_collections::TiVec;

use super::job_graph::JobNode;
use crate::base::{CallIndex, JobStepIndex, JobTime, ProcessIndex};
use crate::rank::graph::{Skeleton, SkeletonNode};

pub(super) type Skeletons<'a> = TiVec<ProcessIndex, &'a Skeleton>;

#[derive(Debug)]
pub struct Replay {
    pub(crate) times: TiVec<JobNode, JobTime>,
    pub(crate) numbering: Numbering,
    pub(crate) steps: TiVec<JobStepIndex, ReplayedStep>,
}

#[derive(Debug)]
pub(crate) struct ReplayedStep {
    pub time: Range<JobTime>,
    /// The node that ended the step.
    pub last_node: JobNode,
    pub last_process: ProcessIndex,
}

/// The job's graph begins with the nodes of each skeleton in turn. This converts between their two numbers.
#[derive(Debug, Default)]
pub(crate) struct Numbering {
    pub(super) first_nodes: TiVec<ProcessIndex, JobNode>,
}

impl Numbering {
    #[inline]
    pub(crate) fn job_node(&self, process: ProcessIndex, node: SkeletonNode) -> JobNode {
        (self.first_nodes[process].get() + node.get()).into()
    }

    /// For a node that the job's graph added, this is past the end of the process's skeleton.
    pub(crate) fn skeleton_node(&self, process: ProcessIndex, node: JobNode) -> SkeletonNode {
        (node.get() - self.first_nodes[process].get()).into()
    }
}

impl Replay {
    /// The duration of each of the job's steps.
    pub fn durations(&self) -> impl Iterator<Item = Nanos> + '_ {
        self.steps.iter().map(|step| step.time.end - step.time.start)
    }

    pub fn step_time(&self, step: JobStepIndex) -> Range<JobTime> {
        self.steps[step].time.clone()
    }

    pub(crate) fn time_of(&self, process: ProcessIndex, node: SkeletonNode) -> JobTime {
        self.times[self.numbering.job_node(process, node)]
    }
}

/// A replay, and when each call of each process runs in it.
pub struct Rerun {
    pub replay: Replay,
    pub calls: TiVec<ProcessIndex, TiVec<CallIndex, Range<JobTime>>>,
}

impl Rerun {
    /// The skeletons must be those that were replayed.
    pub(crate) fn new(replay: Replay, skeletons: &Skeletons) -> Self {
        let mut calls = TiVec::with_capacity(skeletons.len());
        for (process, skeleton) in skeletons.iter_enumerated() {
            let time_of = |node| replay.time_of(process, node);
            calls.push(skeleton.calls.iter().map(|call| time_of(call.start)..time_of(call.end)).collect());
        }
        Self { replay, calls }
    }
}
