//! The order in which the nodes of a graph of costs run. A node is known here by its index in the file.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::iter::successors;

use marey_format::internal::{CostEdge, CostGraph};
use typed_index_collections::TiVec;

use crate::base::{Error, Time, refuse};
use crate::place::problem::NodeId;
use crate::place::request::Objective;

const SHOWN_OF_A_CYCLE: usize = 12;

/// A topological order. For throughput it is as near as can be to the file's, with the forward pass first; for latency
/// the node with the longest remaining path goes first.
pub(super) fn node_order(graph: &CostGraph, objective: Objective) -> Result<TiVec<NodeId, usize>, Error> {
    let edges = Edges::new(graph);
    let order = edges.sort(|node| if graph.nodes[node].is_backward { -1 } else { 0 });
    if let Some(cycle) = edges.cycle_outside(&order) {
        let round = cycle.iter().chain(cycle.first()).take(SHOWN_OF_A_CYCLE);
        let shown: Vec<_> = round.map(|&node| graph.nodes[node].id.as_str()).collect();
        refuse!("the graph has a cycle of {} node(s), so none of them can start: {}", cycle.len(), shown.join(" -> "));
    }
    if objective == Objective::Throughput {
        return Ok(order.into());
    }
    let mut remaining = vec![Time::ZERO; order.len()];
    for &index in order.iter().rev() {
        let paths = edges.outgoing[index].iter().map(|edge| Time(edge.cost_ns) + remaining[edge.target]);
        let node = &graph.nodes[index];
        remaining[index] = paths.fold(Time::ZERO, Time::max) + Time(node.gpu_ns.unwrap_or(node.cpu_ns));
    }
    Ok(edges.sort(|node| remaining[node].0 as i64).into())
}

/// By node.
struct Edges<'a> {
    outgoing: Vec<Vec<&'a CostEdge>>,
    sources: Vec<Vec<usize>>,
}

impl<'a> Edges<'a> {
    fn new(graph: &'a CostGraph) -> Self {
        let mut outgoing = vec![Vec::new(); graph.nodes.len()];
        let mut sources = vec![Vec::new(); graph.nodes.len()];
        for edge in &graph.edges {
            outgoing[edge.source].push(edge);
            sources[edge.target].push(edge.source);
        }
        Self { outgoing, sources }
    }

    /// Of the nodes that are ready, the first of the highest priority goes next. Those in or behind a cycle are left
    /// out.
    fn sort(&self, priority: impl Fn(usize) -> i64) -> Vec<usize> {
        let entry = |node: usize| (priority(node), Reverse(node));
        let mut awaited: Vec<_> = self.sources.iter().map(Vec::len).collect();
        let mut ready: BinaryHeap<_> = (0..awaited.len()).filter(|&node| awaited[node] == 0).map(entry).collect();
        let mut order = Vec::new();
        while let Some((_, Reverse(node))) = ready.pop() {
            order.push(node);
            for edge in &self.outgoing[node] {
                awaited[edge.target] -= 1;
                if awaited[edge.target] == 0 {
                    ready.push(entry(edge.target));
                }
            }
        }
        order
    }

    /// The nodes of one cycle, if a sort left any node out.
    fn cycle_outside(&self, sorted: &[usize]) -> Option<Vec<usize>> {
        let mut is_stuck = vec![true; self.sources.len()];
        for &node in sorted {
            is_stuck[node] = false;
        }
        let first_stuck = is_stuck.iter().position(|&is_stuck| is_stuck)?;
        // Every stuck node waits for another, so a long enough walk back ends inside a cycle.
        let step_back = |&node: &usize| self.sources[node].iter().copied().find(|&source| is_stuck[source]);
        let inside = successors(Some(first_stuck), step_back).nth(is_stuck.len())?;
        let mut cycle: Vec<_> = successors(step_back(&inside), step_back).take_while(|&node| node != inside).collect();
        cycle.push(inside);
        cycle.reverse();
        Some(cycle)
    }
}
