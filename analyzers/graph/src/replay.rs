//! The job's graph, and the one replay: each moment happens as early as its edges allow.

use std::ops::Range;

use marey_format::internal::Nanos;
use rustc_hash::FxHashMap;

use crate::calls::Pattern;
use crate::clocks::JobTime;
use crate::job::Job;
use crate::matching::Member;
use crate::median;
use crate::rank_graph::Lane;
use crate::skeleton::Skeleton;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Edge {
    pub from: usize,
    pub to: usize,
    pub lane: Lane,
    pub length: Nanos,
    /// Whose time it is. The call is set for a transfer.
    pub part: usize,
    pub call: Option<usize>,
}

#[derive(Debug, Default)]
pub struct Replay {
    pub(crate) times: Vec<JobTime>,
    pub(crate) edges: Vec<Edge>,
    /// For each node, the edge that decided its time.
    pub(crate) causes: Vec<Option<usize>>,
    /// In the order of [`Job::steps`].
    pub(crate) steps: Vec<ReplayedStep>,
    pub(crate) broken_cycles: usize,
}

#[derive(Debug)]
pub(crate) struct ReplayedStep {
    pub time: Range<JobTime>,
    /// The node that ended it, and that node's part.
    pub last: (usize, usize),
}

impl Replay {
    /// Of all the job's steps.
    pub fn durations(&self) -> impl Iterator<Item = Nanos> + '_ {
        self.steps.iter().map(|step| step.time.end - step.time.start)
    }

    pub(crate) fn run(job: &Job, skeletons: &[&Skeleton], median_transfers: bool) -> Self {
        let mut replay = Self::default();
        let mut firsts = Vec::with_capacity(skeletons.len());
        for (part, skeleton) in skeletons.iter().enumerate() {
            let first = replay.times.len();
            firsts.push(first);
            replay.times.extend(skeleton.times.iter().map(|&time| job.clocks.align(part, time)));
            replay.edges.extend(skeleton.delays.iter().map(|delay| {
                let (from, to) = (first + delay.from, first + delay.to);
                Edge { from, to, lane: delay.lane, length: delay.length, part, call: None }
            }));
        }
        for meeting in &job.meetings {
            replay.join(meeting, skeletons, &firsts);
        }
        if median_transfers {
            replay.even_out_transfers(skeletons);
        }
        replay.propagate();

        for step in &job.steps {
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

    /// Makes each member's end follow the arrivals that it needs, by its recorded time after the last of them.
    fn join(&mut self, meeting: &[Member], skeletons: &[&Skeleton], firsts: &[usize]) {
        // Node `arrived + n` is when the first `n + 1` members have all arrived.
        let arrived = self.times.len();
        for (index, &Member { part, call }) in meeting.iter().enumerate() {
            let (start, to) = (firsts[part] + skeletons[part].call_nodes[call].start, arrived + index);
            self.times.push(self.times[start]);
            for from in [start].into_iter().chain((index > 0).then(|| to - 1)) {
                self.edges.push(Edge { from, to, lane: Lane::Order, length: Nanos(0), part, call: None });
            }
        }
        for &Member { part, call } in meeting {
            let nodes = skeletons[part].call_nodes[call];
            let (ready, to) = (firsts[part] + nodes.ready, firsts[part] + nodes.end);
            let needed = match skeletons[part].calls[call].pattern {
                Pattern::Barrier | Pattern::Receive => meeting.len(),
                Pattern::Rooted | Pattern::Send => self.times[arrived..].partition_point(|&at| at <= self.times[to]),
            };
            let all_there = arrived + needed.max(1) - 1;
            let length = self.times[to] - self.times[all_there].max(self.times[ready]);
            for from in [ready, all_there] {
                self.edges.push(Edge { from, to, lane: Lane::Link, length, part, call: Some(call) });
            }
        }
    }

    fn even_out_transfers(&mut self, skeletons: &[&Skeleton]) {
        let mut alike = FxHashMap::<_, Vec<&mut Nanos>>::default();
        for edge in &mut self.edges {
            if let Some(call) = edge.call.map(|call| &skeletons[edge.part].calls[call]) {
                alike.entry((&call.op, call.bytes)).or_default().push(&mut edge.length);
            }
        }
        for lengths in alike.into_values() {
            let usual = median(lengths.iter().map(|length| **length)).unwrap_or_default();
            lengths.into_iter().for_each(|length| *length = usual);
        }
    }

    /// A depth-first walk against the edges, with its own stack because a lane is as deep as the run is long.
    fn propagate(&mut self) {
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
