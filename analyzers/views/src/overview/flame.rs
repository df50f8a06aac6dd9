//! Flame graphs of the hosts: the time of each stack in the average step.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::iter::Peekable;
use std::slice::Iter;

use marey_format::internal::Nanos;
use marey_graph::{Error, Frame, JobStepIndex, RankNumber, StackIndex, StepMember, length, query};
use rayon::prelude::*;

use crate::data::{Flame, FlameNode, StackSource, shortened};
use crate::scene::{HostCall, Scene, frame_in_words, frames_worth_drawing, span_calls};

const MOST_STEPS: usize = 200;
/// A node with less than this part of a step could not be seen.
const NODES_IN_STEP: i64 = 500;

/// Those that have any nodes: for each rank, Python's functions and then the spans.
pub(super) fn flames(scene: &Scene, ranks: &[RankNumber], steady: &[JobStepIndex]) -> Result<Vec<Flame>, Error> {
    // Only some steps of a light recording have operators, and the others would dilute them.
    let full: Vec<_> = steady.iter().copied().filter(|&step| scene.job.step(step).has_operators).collect();
    let steps_of_spans = if full.is_empty() { steady } else { &full };
    let of_rank = |&rank: &RankNumber| Ok([of_python(scene, rank, steady)?, of_spans(scene, rank, steps_of_spans)?]);
    let flames: Vec<_> = ranks.par_iter().map(of_rank).collect::<Result<_, Error>>()?;
    Ok(flames.into_iter().flatten().filter(|flame| !flame.nodes.is_empty()).collect())
}

/// A sample counts for all the time that it stands for, as in the table of functions.
fn of_python(scene: &Scene, rank: RankNumber, steps: &[JobStepIndex]) -> Result<Flame, Error> {
    let members = own_steps(scene, rank, steps);
    let mut root = Totals::default();
    let mut source = StackSource::Python;
    for of_process in members.chunk_by(|a, b| a.process == b.process) {
        let process = scene.job.process(of_process[0].process);
        let detail = process.load_detail()?;
        if detail.has_sampled_stacks() {
            source = StackSource::Samples;
        }
        let mut times = BTreeMap::<StackIndex, Nanos>::new();
        for (stack, time) in of_process.iter().flat_map(|member| detail.stacks_within(process.step_time(member.step))) {
            *times.entry(stack).or_default() += time;
        }
        for (stack, time) in times {
            let mut caller = &mut root;
            for frame in frames_worth_drawing(detail, stack) {
                caller = caller.add(frame, time);
            }
        }
    }
    Ok(root.into_flame(scene, rank, source, &members))
}

fn of_spans(scene: &Scene, rank: RankNumber, steps: &[JobStepIndex]) -> Result<Flame, Error> {
    let members = own_steps(scene, rank, steps);
    let mut root = Totals::default();
    for &member in &members {
        let calls = span_calls(scene, member.process, query::marked_time(scene.job, member))?;
        root.add_calls(&mut calls.iter().peekable(), 0);
    }
    Ok(root.into_flame(scene, rank, StackSource::Spans, &members))
}

/// One rank's part in some of these steps, spread over them.
fn own_steps(scene: &Scene, rank: RankNumber, steps: &[JobStepIndex]) -> Vec<StepMember> {
    let sampled = steps.iter().step_by(steps.len().div_ceil(MOST_STEPS).max(1));
    let members = sampled.flat_map(|&step| &scene.job.step(step).members).copied();
    members.filter(|member| scene.job.process(member.process).rank == rank).collect()
}

#[derive(Default)]
struct Totals {
    time: Nanos,
    callees: BTreeMap<String, Totals>,
}

impl Totals {
    /// Gives the callee's totals.
    fn add(&mut self, frame: Frame, time: Nanos) -> &mut Self {
        let callee = self.callees.entry(shortened(&frame_in_words(frame)).to_owned()).or_default();
        callee.time += time;
        callee
    }

    /// Takes the calls at this depth, with all inside them, until a shallower one comes.
    fn add_calls(&mut self, calls: &mut Peekable<Iter<HostCall>>, depth: usize) {
        while let Some(call) = calls.next_if(|call| call.depth == depth) {
            self.add(call.frame, length(&call.time)).add_calls(calls, depth + 1);
        }
    }

    fn into_flame(self, scene: &Scene, rank: RankNumber, source: StackSource, members: &[StepMember]) -> Flame {
        let whole: Nanos = members.iter().map(|&member| length(&query::marked_time(scene.job, member))).sum();
        let step_count = members.len().max(1) as i64;
        let nodes = self.into_nodes(Nanos(whole.0 / NODES_IN_STEP), step_count);
        Flame { rank: rank.0, source, step_count, step_ns: whole.0 / step_count, nodes }
    }

    /// The longest first.
    fn into_nodes(self, least: Nanos, step_count: i64) -> Vec<FlameNode> {
        let mut nodes = Vec::new();
        for (name, callee) in self.callees.into_iter().filter(|(_, callee)| callee.time > least) {
            let time_ns = callee.time.0 / step_count;
            nodes.push(FlameNode { name, time_ns, children: callee.into_nodes(least, step_count) });
        }
        nodes.sort_by_key(|node| Reverse(node.time_ns));
        nodes
    }
}
