//! The job's graph, and the one replay: each moment happens as early as its edges allow.

use std::ops::Range;

use marey_format::internal::{Nanos, stop_if_interrupted};

use crate::calls::Pattern;
use crate::clocks::JobTime;
use crate::costs::Edits;
use crate::job::Job;
use crate::matching::Member;
use crate::skeleton::Skeleton;
use crate::transfer_edits::change_lengths;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Edge {
    pub from: usize,
    pub to: usize,
    pub length: Nanos,
    /// Whose time it is.
    pub part: usize,
    /// Set for a transfer.
    pub call: Option<CallInMeeting>,
}

/// Indices into a part's calls and into the job's meetings. They are narrow, because a large job has millions of edges.
#[derive(Clone, Copy, Debug)]
pub(crate) struct CallInMeeting {
    pub call: u32,
    pub meeting: u32,
}

impl CallInMeeting {
    pub(crate) fn new(call: usize, meeting: usize) -> Self {
        Self { call: call as u32, meeting: meeting as u32 }
    }
}

#[derive(Debug, Default)]
pub struct Replay {
    pub(crate) times: Vec<JobTime>,
    /// Ordered by `to`. This, `causes` and `order` are kept only in [`Job::recorded`].
    pub(crate) edges: Vec<Edge>,
    /// The number here of each part's first node.
    pub(crate) firsts: Vec<usize>,
    /// For each node, the edge that decided its time.
    pub(crate) causes: Vec<Option<usize>>,
    /// The nodes, each after all that it depends on.
    pub(crate) order: Vec<usize>,
    /// In the order of [`Job::steps`].
    pub(crate) steps: Vec<ReplayedStep>,
    pub(crate) broken_cycles: usize,
}

/// A replay, and when each part's calls run in it.
pub struct Rerun {
    pub replay: Replay,
    pub calls: Vec<Vec<Range<JobTime>>>,
}

#[derive(Debug)]
pub(crate) struct ReplayedStep {
    pub time: Range<JobTime>,
    /// The node that ended it, and that node's part.
    pub last: (usize, usize),
}

/// One member's end of a communication.
pub(crate) struct Transfer {
    pub meeting: usize,
    pub member: Member,
    /// The member's own readiness, and the arrival of all whom it needs.
    pub after: [usize; 2],
    pub end: usize,
    pub length: Nanos,
}

impl Replay {
    /// Of all the job's steps.
    pub fn durations(&self) -> impl Iterator<Item = Nanos> + '_ {
        self.steps.iter().map(|step| step.time.end - step.time.start)
    }

    /// The step is an index into [`Job::steps`].
    pub fn step_time(&self, step: usize) -> Range<JobTime> {
        self.steps[step].time.clone()
    }

    pub(crate) fn run(job: &Job, skeletons: &[&Skeleton], edits: &Edits) -> Self {
        stop_if_interrupted();
        let (mut replay, members) = (Self::default(), job.meetings.iter().map(Vec::len).sum::<usize>());
        replay.edges.reserve_exact(skeletons.iter().map(|it| it.delays.len()).sum::<usize>() + 4 * members);
        for (part, skeleton) in skeletons.iter().enumerate() {
            let (first, align) = (replay.times.len(), |time| job.clocks.align(part, time));
            replay.firsts.push(first);
            replay.times.extend(skeleton.times.iter().map(|&time| align(time)));
            replay.edges.extend(skeleton.delays.iter().map(|delay| {
                // The part's clock may run at another rate.
                let start = skeleton.times[delay.from];
                let length = align(start + delay.length) - align(start);
                Edge { from: first + delay.from, to: first + delay.to, length, part, call: None }
            }));
        }
        let mut transfers = Vec::with_capacity(members);
        (0..job.meetings.len()).for_each(|meeting| replay.gather(job, meeting, skeletons, &mut transfers));
        replay.measure(&mut transfers);
        change_lengths(job, edits, &mut transfers);
        replay.take_turns(job, edits, &mut transfers);
        replay.add_transfers(skeletons, edits);
        for Transfer { meeting, member: Member { part, call }, after, end: to, length } in transfers {
            let call = CallInMeeting::new(call, meeting);
            replay.edges.extend(after.map(|from| Edge { from, to, length, part, call: Some(call) }));
        }
        replay.propagate();
        if !job.recorded.times.is_empty() {
            (replay.edges, replay.causes, replay.order) = Default::default();
        }

        for step in &job.steps {
            let firsts = &replay.firsts;
            let nodes = || step.members.iter().map(|&(part, step)| (part, skeletons[part].step_nodes[step]));
            let ends = nodes().map(|(part, nodes)| (firsts[part] + nodes.end, part));
            let last = ends.max_by_key(|&(node, _)| replay.times[node]).unwrap_or_default();
            let opening = nodes().filter_map(|(part, nodes)| Some(replay.times[firsts[part] + nodes.opening?])).min();
            let previous_end = replay.steps.last().map(|previous| previous.time.end);
            let start = if step.opens_window { opening } else { previous_end }.unwrap_or_default();
            replay.steps.push(ReplayedStep { time: start..replay.times[last.0].max(start), last });
        }
        replay
    }

    /// Makes each member's end follow the arrivals that it needs.
    fn gather(&mut self, job: &Job, meeting: usize, skeletons: &[&Skeleton], transfers: &mut Vec<Transfer>) {
        // Node `arrived + n` is when the first `n + 1` members have all arrived.
        let (members, arrived) = (&job.meetings[meeting], self.times.len());
        for (index, &Member { part, call }) in members.iter().enumerate() {
            let (start, to) = (self.firsts[part] + skeletons[part].call_nodes[call].start, arrived + index);
            self.times.push(self.times[start]);
            for from in [start].into_iter().chain((index > 0).then(|| to - 1)) {
                self.edges.push(Edge { from, to, length: Nanos(0), part, call: None });
            }
        }
        for &member in members {
            let (first, nodes) = (self.firsts[member.part], skeletons[member.part].call_nodes[member.call]);
            let end = first + nodes.end;
            let needed = match member.of(&job.parts).pattern {
                Pattern::Barrier | Pattern::Receive => members.len(),
                Pattern::Rooted | Pattern::Send => self.times[arrived..].partition_point(|&at| at <= self.times[end]),
            };
            let after = [first + nodes.ready, arrived + needed.max(1) - 1];
            transfers.push(Transfer { meeting, member, after, end, length: Nanos(0) });
        }
    }

    /// A transfer lasts from the last arrival. A kernel that carries several calls needs the arrivals of them all.
    fn measure(&self, transfers: &mut [Transfer]) {
        let mut began = vec![JobTime(i64::MIN); self.times.len()];
        for Transfer { after, end, .. } in &*transfers {
            began[*end] = after.iter().map(|&node| self.times[node]).fold(began[*end], Ord::max);
        }
        transfers.iter_mut().for_each(|transfer| transfer.length = self.times[transfer.end] - began[transfer.end]);
    }

    /// A depth-first walk against the edges, with its own stack because a lane is as deep as the run is long.
    pub(crate) fn propagate(&mut self) {
        #[derive(Clone, Copy, PartialEq)]
        enum State {
            Unseen,
            Open,
            Done,
        }
        self.edges.sort_by_key(|edge| edge.to);
        let count = self.times.len();
        let mut next_edge = vec![usize::MAX; count];
        self.edges.iter().enumerate().rev().for_each(|(index, edge)| next_edge[edge.to] = index);
        let mut states = vec![State::Unseen; count];
        self.causes = vec![None; count];
        let mut stack = Vec::new();
        for root in 0..count {
            stack.extend((states[root] == State::Unseen).then_some(root));
            while let Some(&node) = stack.last() {
                states[node] = State::Open;
                let Some(edge) = self.edges.get(next_edge[node]).filter(|edge| edge.to == node) else {
                    states[node] = State::Done;
                    self.order.push(node);
                    stack.pop();
                    continue;
                };
                match states[edge.from] {
                    State::Unseen => {
                        stack.push(edge.from);
                        continue;
                    }
                    // Only a damaged or mismatched trace has a cycle.
                    State::Open => self.broken_cycles += 1,
                    State::Done => {
                        let time = self.times[edge.from] + edge.length;
                        if self.causes[node].is_none() || time > self.times[node] {
                            (self.times[node], self.causes[node]) = (time, Some(next_edge[node]));
                        }
                    }
                }
                next_edge[node] += 1;
            }
        }
    }
}
