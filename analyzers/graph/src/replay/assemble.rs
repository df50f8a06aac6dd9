//! Puts the job's graph together, replays it, and reads off the steps.

use marey_format::internal::stop_if_interrupted;
use typed_index_collections::TiVec;

use super::job_graph::{Decisions, JobEdge, JobGraph};
use super::outcome::{Numbering, Replay, ReplayedStep, Skeletons};
use super::transfers::add_transfers;
use crate::edit::Edits;
use crate::join::{JobStep, JoinedRanks};

/// The skeletons must have been reduced under these edits. What is left to apply here are the edits of transfers.
pub(crate) fn replay(ranks: &JoinedRanks, skeletons: &Skeletons, edits: &Edits) -> (Replay, Decisions) {
    stop_if_interrupted();
    let mut graph = JobGraph::default();
    let delay_count: usize = skeletons.iter().map(|skeleton| skeleton.delays.len()).sum();
    let call_count: usize = skeletons.iter().map(|skeleton| skeleton.calls.len()).sum();
    graph.edges.reserve_exact(delay_count + 4 * call_count);
    let numbering = add_skeletons(&mut graph, ranks, skeletons);
    add_transfers(&mut graph, ranks, skeletons, &numbering, edits);

    let (times, decisions) = graph.propagate();
    let mut replay = Replay { times, numbering, steps: TiVec::with_capacity(ranks.steps.len()) };
    for step in &ranks.steps {
        replay.steps.push(next_step(&replay, step, skeletons));
    }
    (replay, decisions)
}

fn add_skeletons(graph: &mut JobGraph, ranks: &JoinedRanks, skeletons: &Skeletons) -> Numbering {
    let mut numbering = Numbering::default();
    for (process, skeleton) in skeletons.iter_enumerated() {
        numbering.first_nodes.push(graph.times.next_key());
        graph.times.extend(skeleton.times.iter().map(|&time| ranks.align(process, time)));
        for delay in &skeleton.delays {
            // The process's clock may run at another rate.
            let start = skeleton.times[delay.from];
            graph.edges.push(JobEdge {
                from: numbering.job_node(process, delay.from),
                to: numbering.job_node(process, delay.to),
                length: ranks.align(process, start + delay.length) - ranks.align(process, start),
                process,
                transfer: None,
            });
        }
    }
    numbering
}

/// A step ends when its last rank does. It starts where the one before ended, or else with its first rank.
fn next_step(replay: &Replay, step: &JobStep, skeletons: &Skeletons) -> ReplayedStep {
    let nodes = || step.members.iter().map(|member| (member.process, skeletons[member.process].steps[member.step]));
    let start = if step.opens_window {
        nodes().filter_map(|(process, nodes)| Some(replay.time_of(process, nodes.opening?))).min()
    } else {
        replay.steps.last().map(|previous| previous.time.end)
    };
    let start = start.unwrap_or_default();
    let ends = nodes().map(|(process, nodes)| (process, replay.numbering.job_node(process, nodes.end)));
    let (last_process, last_node) = ends.max_by_key(|&(_, node)| replay.times[node]).unwrap_or_default();
    ReplayedStep { time: start..replay.times[last_node].max(start), last_node, last_process }
}
