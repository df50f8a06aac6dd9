//! The graph of one recording, from its rows alone.
//!
//! A node is a moment, and an edge is a least delay on one lane. Operators are not nodes: an edge on the thread holds the
//! costs of all that lie between two moments, so the graph is far smaller than the rows.

use std::collections::BTreeMap;
use std::ops::Range;

use marey_format::internal::{NameId, Nanos, RankTime, Table, Tables};
use serde::{Deserialize, Serialize};

use crate::blocking::Scheduling;
use crate::calls::{Call, calls};
use crate::costs::{Cost, Costs};
use crate::marks::{Marks, extent};
use crate::profile::{OperatorTotal, StepProfile};
use crate::timeline::{Activity, Timeline};

/// Gloo gives each group this many worker threads, unless the recording shows more.
const GLOO_WORKERS: usize = 2;

/// Where an edge's time is spent.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Lane {
    /// The training thread.
    Thread,
    /// A communication thread, picking up a call.
    Worker,
    /// A device's streams.
    Stream,
    /// The link, once the members of a communication have arrived.
    Link,
    /// Nowhere: the edge only orders two moments.
    Order,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Edge {
    pub from: usize,
    pub to: usize,
    pub lane: Lane,
    /// The delay that no edit changes.
    pub fixed: Nanos,
    pub costs: Costs,
    pub step: i64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct CallNodes {
    pub start: usize,
    /// From when this rank's end counts as transfer: its start, or for a message the call to `wait()`.
    pub ready: usize,
    pub end: usize,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct StepNodes {
    /// Set in the first step of a window.
    pub opening: Option<usize>,
    pub end: usize,
}

/// Nodes are in order of time, and every edge leads to a later node. A node that no edge leads to keeps its time.
#[derive(Debug, Default)]
pub(crate) struct RankGraph {
    pub times: Vec<RankTime>,
    /// Ordered by `to`.
    pub edges: Vec<Edge>,
    pub calls: Vec<Call>,
    pub call_nodes: Vec<CallNodes>,
    pub step_nodes: Vec<StepNodes>,
}

/// One recording's rows, interpreted.
pub(crate) struct Observed {
    pub marks: Marks,
    pub timeline: Timeline,
    pub scheduling: Scheduling,
    calls: Vec<Call>,
    profile: Vec<StepProfile>,
    /// For each step, when the device finished what it launched.
    device_ends: Vec<Option<RankTime>>,
}

/// At equal times, moments happen in this order. Each holds the index of its call or step.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Moment {
    End(usize),
    Wake(usize),
    Mark(usize),
    StepEnd(usize),
    Opening(usize),
    Reading,
    Launch(usize),
    Start(usize),
    Sleep(usize),
}

impl Observed {
    pub(crate) fn of(tables: &Tables) -> Self {
        let marks = Marks::of(tables);
        let mut operators = vec![BTreeMap::<NameId, OperatorTotal>::new(); marks.steps.len()];
        let mut timeline = Timeline::of(tables, &marks, |span| {
            if let Some(step) = marks.step_at(span.start_ns) {
                let (time, input_elements) = (span.duration_ns.unwrap_or_default(), span.input_elements.unwrap_or(0));
                *operators[step].entry(span.name).or_default() += OperatorTotal { time, calls: 1, input_elements };
            }
        });
        let mut calls = calls(tables, &marks);
        let scheduling = Scheduling::infer(tables, &marks, &mut timeline, &mut calls);

        let profile = marks.steps.iter().zip(operators).map(|(step, operators)| {
            let stalls = timeline.within(step.time.clone()).filter(|(_, piece)| piece.activity == Activity::Stall);
            let longest = stalls.map(|(time, piece)| (time.end - time.start, piece.name)).max();
            StepProfile {
                number: step.number,
                has_operators: step.has_operators,
                longest_stall: longest.map(|(length, name)| (length, tables.names.share(name))),
                operators: operators.into_iter().map(|(name, total)| (tables.names.share(name), total)).collect(),
                ..StepProfile::default()
            }
        });
        let mut profile: Vec<_> = profile.collect();
        for interval in &scheduling.intervals {
            let middle = interval.time.start + Nanos((interval.time.end - interval.time.start).0 / 2);
            if let Some(step) = marks.step_at(middle) {
                profile[step].foreign_queue += interval.foreign_queue;
            }
        }
        let mut device_ends = vec![None; marks.steps.len()];
        for kernel in tables.kernels.rows() {
            if let Ok(step) = marks.steps.binary_search_by_key(&kernel.step, |step| Some(step.number)) {
                let time = kernel.start_ns.and_then(|start| extent(start, kernel.duration_ns));
                device_ends[step] = device_ends[step].max(time.map(|time| time.end));
            }
        }
        Self { marks, timeline, scheduling, calls, profile, device_ends }
    }

    pub(crate) fn into_graph(mut self) -> (RankGraph, Vec<StepProfile>) {
        let moments = self.moments();
        let mut graph = RankGraph {
            times: moments.iter().map(|&(time, _)| time).collect(),
            call_nodes: vec![CallNodes::default(); self.calls.len()],
            step_nodes: vec![StepNodes::default(); self.marks.steps.len()],
            ..RankGraph::default()
        };
        let mut launches = vec![0; self.calls.len()];
        let mut marks = vec![0; self.marks.steps.len()];
        // The thread's latest node and its step; `None` between windows.
        let mut thread: Option<(usize, usize)> = None;
        let mut latest_end = 0;
        for (node, &(time, moment)) in moments.iter().enumerate() {
            match moment {
                Moment::Opening(step) => {
                    graph.step_nodes[step].opening = Some(node);
                    thread = Some((node, step));
                }
                Moment::Launch(call) if self.calls[call].background => {
                    // What set off the other thread is not recorded, so take the last thing that happened.
                    launches[call] = node;
                    graph.delay(thread.map_or(0, |(last, _)| last).max(latest_end), node, Lane::Worker);
                }
                Moment::Start(call) => graph.call_nodes[call] = CallNodes { start: node, ready: node, end: node },
                Moment::End(call) => (graph.call_nodes[call].end, latest_end) = (node, node),
                Moment::StepEnd(step) => graph.step_nodes[step].end = node,
                Moment::Wake(_) | Moment::Mark(_) | Moment::Reading | Moment::Launch(_) | Moment::Sleep(_) => {
                    let Some((from, step)) = thread else { continue };
                    let since = graph.times[from]..time;
                    if let Moment::Wake(call) = moment {
                        self.profile[step].blocked += since.end - since.start;
                        graph.order(from, node);
                        graph.order(graph.call_nodes[call].end, node);
                    } else {
                        let (costs, number) = (self.costs(since), self.marks.steps[step].number);
                        self.profile[step].costs += costs;
                        graph.edges.push(Edge {
                            from,
                            to: node,
                            lane: Lane::Thread,
                            fixed: Nanos(0),
                            costs,
                            step: number,
                        });
                    }
                    thread = Some((node, step));
                    match moment {
                        Moment::Launch(call) => launches[call] = node,
                        Moment::Sleep(call) if self.calls[call].pattern.is_message() => {
                            graph.call_nodes[call].ready = node;
                        }
                        Moment::Mark(step) => {
                            marks[step] = node;
                            let continues = self.marks.steps.get(step + 1).is_some_and(|next| !next.opens_window);
                            thread = continues.then_some((node, step + 1));
                        }
                        _ => {}
                    }
                }
            }
        }
        self.start_calls(&mut graph, &launches);
        self.end_steps(&mut graph, &marks);
        graph.edges.sort_by_key(|edge| edge.to);
        graph.calls = self.calls;
        (graph, self.profile)
    }

    fn moments(&self) -> Vec<(RankTime, Moment)> {
        let mut moments = Vec::new();
        let steps = self.marks.steps.iter().zip(&self.device_ends);
        let mut step_ends: Vec<_> =
            steps.map(|(step, device)| device.unwrap_or(step.time.end).max(step.time.end)).collect();
        for (index, call) in self.calls.iter().enumerate() {
            moments.extend([(call.launch, Moment::Launch(index)), (call.run.start, Moment::Start(index))]);
            moments.push((call.end(), Moment::End(index)));
            if let Some(wait) = &call.wait {
                moments.extend([(wait.start, Moment::Sleep(index)), (wait.end, Moment::Wake(index))]);
            }
            if extends_step(call) {
                step_ends[call.step] = step_ends[call.step].max(call.end());
            }
        }
        for (index, (step, end)) in self.marks.steps.iter().zip(step_ends).enumerate() {
            moments.extend(step.opens_window.then_some((step.time.start, Moment::Opening(index))));
            moments.extend([(step.time.end, Moment::Mark(index)), (end, Moment::StepEnd(index))]);
        }
        let readings = self.scheduling.intervals.iter().map(|interval| interval.time.start);
        moments.extend(readings.filter(|&time| self.marks.step_at(time).is_some()).map(|time| (time, Moment::Reading)));
        moments.sort_unstable();
        moments
    }

    /// The time must lie between two neighbouring readings.
    fn costs(&self, time: Range<RankTime>) -> Costs {
        let interval = self.scheduling.interval_at(time.start);
        let queue_share = interval.map_or(0.0, |index| self.scheduling.intervals[index].queue_share);
        let mut costs: Costs = Costs::default();
        for (time, piece) in self.timeline.within(time) {
            let cost = match piece.activity {
                Activity::Loading => Cost::Loading,
                Activity::Gc => Cost::Gc,
                Activity::Stall => Cost::Stall,
                _ => Cost::Work,
            };
            costs[cost] += time.end - time.start;
        }
        for cost in [Cost::Work, Cost::Loading, Cost::Gc] {
            let queued = Nanos((costs[cost].0 as f64 * queue_share) as i64).min(costs[cost]);
            costs[cost] = costs[cost] - queued;
            costs[Cost::RunQueue] += queued;
        }
        costs
    }

    /// A collective starts after its launch and once one of its group's workers is free.
    fn start_calls(&self, graph: &mut RankGraph, launches: &[usize]) {
        let mut order: Vec<_> = (0..self.calls.len()).collect();
        order.sort_by_key(|&index| graph.call_nodes[index].start);
        let openings: Vec<_> = graph.step_nodes.iter().filter_map(|step| step.opening).collect();
        let mut busy_until = BTreeMap::<_, std::collections::BTreeSet<usize>>::new();
        for index in order {
            let (call, launch, CallNodes { start, end, .. }) =
                (&self.calls[index], launches[index], graph.call_nodes[index]);
            let mut freed = None;
            if !call.pattern.is_message() {
                let window = openings.partition_point(|&opening| opening <= launch);
                let workers = busy_until.entry((window, &call.group)).or_default();
                if workers.len() >= GLOO_WORKERS && workers.first().is_some_and(|&free| free < start) {
                    freed = workers.pop_first();
                }
                workers.insert(end);
            }
            let later = freed.map_or(launch, |freed| freed.max(launch));
            graph.delay(later, start, Lane::Worker);
            if let Some(freed) = freed {
                graph.order(freed.min(launch), start);
            }
            graph.order(start, end);
        }
    }

    fn end_steps(&self, graph: &mut RankGraph, marks: &[usize]) {
        for (step, &mark) in marks.iter().enumerate() {
            let end = graph.step_nodes[step].end;
            match self.device_ends[step] {
                Some(device_end) if device_end == graph.times[end] => graph.delay(mark, end, Lane::Stream),
                _ => graph.order(mark, end),
            }
        }
        for (index, call) in self.calls.iter().enumerate().filter(|(_, call)| extends_step(call)) {
            let end = graph.call_nodes[index].end;
            graph.order(end, graph.step_nodes[call.step].end);
            // No wait was seen because it finished early, but the step cannot do without its result.
            if call.wait.is_none() && end < marks[call.step] {
                graph.order(end, marks[call.step]);
            }
        }
    }
}

fn extends_step(call: &Call) -> bool {
    !call.background && !call.pattern.is_message()
}

impl RankGraph {
    /// An edge as long as the recorded time between its nodes.
    fn delay(&mut self, from: usize, to: usize, lane: Lane) {
        let fixed = self.times[to] - self.times[from];
        self.edges.push(Edge { from, to, lane, fixed, costs: Costs::default(), step: 0 });
    }

    fn order(&mut self, from: usize, to: usize) {
        self.edges.push(Edge { from, to, lane: Lane::Order, fixed: Nanos(0), costs: Costs::default(), step: 0 });
    }
}
