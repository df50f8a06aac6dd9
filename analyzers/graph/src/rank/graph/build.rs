//! Builds the graph of one process: the edges of its host, of Gloo's workers, of its streams and of its steps' ends.

use std::collections::{BTreeMap, BTreeSet};

use marey_format::internal::{Nanos, RankTime};
use typed_index_collections::{TiVec, ti_vec};

use super::moments::{Event, Moment, extends_step, moments_in_order};
use super::rank_graph::{CallNodes, Lane, NodeIndex, RankGraph, StepNodes};
use super::streams::{KernelNodes, add_stream_edges};
use crate::base::{CallIndex, Cores, HostWaitIndex, KernelIndex, StepIndex};
use crate::edit::Cost;
use crate::rank::profile::Profile;
use crate::rank::reading::{Calls, Reading};

/// Gloo gives each group this many worker threads, unless the recording shows more.
const GLOO_WORKERS: usize = 2;
/// The scheduler's counters are read at most this long before an annotation begins.
const COUNTERS_LEAD: Nanos = Nanos(20_000);

/// Also adds the host's costs to the profile, since they are the lengths of the host's edges.
pub(crate) fn build_graph(reading: &Reading, calls: &Calls, profile: &mut Profile, cores: Cores) -> RankGraph {
    let moments = moments_in_order(reading, calls, cores);
    let step_count = reading.marks.steps.len();
    let mut builder = Builder {
        reading,
        calls,
        graph: RankGraph {
            times: moments.iter().map(|moment| moment.time).collect(),
            edges: Vec::with_capacity(moments.len() * 3 / 2),
            calls: ti_vec![CallNodes::default(); calls.len()],
            steps: ti_vec![StepNodes::default(); step_count],
        },
        call_launches: ti_vec![NodeIndex::FIRST; calls.len()],
        marks: ti_vec![NodeIndex::FIRST; step_count],
        kernels: ti_vec![KernelNodes::default(); reading.device.kernels.len()],
    };
    builder.follow_host(&moments, profile);
    builder.start_calls_on_host();
    add_stream_edges(&mut builder.graph, &reading.device, calls, &builder.kernels);
    builder.end_steps();
    builder.await_calls_that_finished_early();

    let mut graph = builder.graph;
    cores.sort_by_key(&mut graph.edges, |edge| edge.to);
    graph.edges.shrink_to_fit();
    graph
}

struct Builder<'a> {
    reading: &'a Reading,
    calls: &'a Calls,
    graph: RankGraph,
    call_launches: TiVec<CallIndex, NodeIndex>,
    marks: TiVec<StepIndex, NodeIndex>,
    kernels: TiVec<KernelIndex, KernelNodes>,
}

/// How far the host has got.
#[derive(Clone, Copy)]
struct HostPosition {
    node: NodeIndex,
    step: StepIndex,
}

impl Builder<'_> {
    /// Notes the node of every event, and joins those on the host.
    fn follow_host(&mut self, moments: &TiVec<NodeIndex, Moment>, profile: &mut Profile) {
        // `None` between windows.
        let mut host = None;
        let mut last_call_end = NodeIndex::FIRST;
        for (node, &Moment { event, .. }) in moments.iter_enumerated() {
            self.note_node(event, node);
            match (event, host) {
                (Event::Opening(step), _) => host = Some(HostPosition { node, step }),
                (Event::CallEnd(_), _) => last_call_end = node,
                (_, Some(previous)) if self.is_background_launch(event) => {
                    // What set off the other thread is not recorded, so take the last thing that happened.
                    self.graph.add_recorded_delay(previous.node.max(last_call_end), node, Lane::Worker);
                }
                (_, Some(previous)) if event.is_on_host() => host = self.advance_host(previous, event, node, profile),
                _ => {}
            }
        }
    }

    fn note_node(&mut self, event: Event, node: NodeIndex) {
        match event {
            Event::Opening(step) => self.graph.steps[step].opening = Some(node),
            Event::Mark(step) => self.marks[step] = node,
            Event::StepEnd(step) => self.graph.steps[step].end = node,
            Event::CallLaunch(call) => self.call_launches[call] = node,
            Event::CallStart(call) => self.graph.calls[call] = CallNodes { start: node, ready: node, end: node },
            Event::SleepForCall(call) if self.calls[call].pattern.is_message() => self.graph.calls[call].ready = node,
            Event::CallEnd(call) => self.graph.calls[call].end = node,
            Event::KernelLaunch(kernel) => self.kernels[kernel].launch = Some(node),
            Event::KernelStart(kernel) => self.kernels[kernel].start = node,
            Event::KernelEnd(kernel) => self.kernels[kernel].end = node,
            _ => {}
        }
    }

    fn is_background_launch(&self, event: Event) -> bool {
        match event {
            Event::CallLaunch(call) => self.calls[call].is_background,
            Event::KernelLaunch(kernel) => self.reading.device.kernels[kernel].is_background,
            _ => false,
        }
    }

    /// Takes the host on to `node`, and returns where it is then. That is nowhere if its window has ended.
    fn advance_host(
        &mut self,
        previous: HostPosition,
        event: Event,
        node: NodeIndex,
        profile: &mut Profile,
    ) -> Option<HostPosition> {
        let step = previous.step;
        let time = self.graph.times[previous.node]..self.graph.times[node];
        let costs = self.reading.host_costs(time.clone());
        let busy = costs.total();
        self.graph.add_edge(previous.node, node, Lane::Host { step, is_only_cpu: costs[Cost::Cpu] == busy }, busy);

        let mut is_blocked_otherwise = true;
        match event {
            Event::WakeFromCall(call) => self.graph.add_order(self.graph.calls[call].end, node),
            Event::WakeFromDevice(wait) => is_blocked_otherwise = self.wake_from_device(wait, previous.node, node),
            _ => {}
        }
        let step_profile = &mut profile[step];
        step_profile.costs += costs;
        if is_blocked_otherwise {
            step_profile.blocked += time.end - time.start - busy;
        }
        if !self.reading.device.has_kernels() {
            step_profile.phases[self.reading.phase_at(step, time.start)] += costs[Cost::Cpu];
        }

        if !matches!(event, Event::Mark(_)) {
            return Some(HostPosition { node, step });
        }
        let continues = !self.reading.marks.steps.get(step.next())?.opens_window;
        continues.then_some(HostPosition { node, step: step.next() })
    }

    /// Makes the host's `wake` follow the kernel that it waited for. Returns whether that kernel held it up.
    fn wake_from_device(&mut self, index: HostWaitIndex, sleep: NodeIndex, wake: NodeIndex) -> bool {
        let wait = &self.reading.device.host_waits[index];
        let kernel_end = self.kernels[wait.kernel].end;
        if wait.is_asked_for && self.graph.times[kernel_end] <= wait.time.start {
            self.graph.add_edge(kernel_end, wake, Lane::Synchronisation(index), Nanos(0));
            self.graph.add_recorded_delay(sleep, wake, Lane::Resumption);
            return false;
        }
        let lane = if wait.is_asked_for { Lane::Synchronisation(index) } else { Lane::Resumption };
        self.graph.add_recorded_delay(kernel_end, wake, lane);
        true
    }

    /// A collective on the host starts after its launch, and once one of its group's workers is free.
    fn start_calls_on_host(&mut self) {
        let Self { calls, graph, call_launches, .. } = self;
        let mut by_start: Vec<_> = calls.keys().filter(|&index| calls[index].is_on_host()).collect();
        by_start.sort_by_key(|&index| graph.calls[index].start);
        let openings = graph.openings();
        // By window and group, the ends of the calls that occupy its workers.
        let mut busy_workers = BTreeMap::<_, BTreeSet<NodeIndex>>::new();
        for index in by_start {
            let call = &calls[index];
            let launch = call_launches[index];
            let CallNodes { start, end, .. } = graph.calls[index];
            let mut worker_freed = None;
            if !call.pattern.is_message() {
                let window = openings.partition_point(|&opening| opening <= launch);
                let busy_until = busy_workers.entry((window, &call.group)).or_default();
                if busy_until.len() >= GLOO_WORKERS && busy_until.first().is_some_and(|&freed| freed < start) {
                    worker_freed = busy_until.pop_first();
                }
                busy_until.insert(end);
            }
            if let Some(freed) = worker_freed {
                graph.add_recorded_delay(freed.max(launch), start, Lane::Worker);
                graph.add_order(freed.min(launch), start);
            } else {
                graph.add_recorded_delay(launch, start, Lane::Worker);
            }
            graph.add_order(start, end);
        }
    }

    /// A step ends after its mark, and after its last kernel on each stream.
    fn end_steps(&mut self) {
        let Self { reading, graph, marks, kernels, .. } = self;
        let mut last_on_stream = BTreeMap::new();
        for (kernel, nodes) in reading.device.kernels.iter().zip(&*kernels) {
            if let (Some(step), false) = (kernel.step, kernel.is_background) {
                last_on_stream.insert((step, kernel.stream), nodes.end);
            }
        }
        let mut last_kernel_ends: TiVec<StepIndex, _> = ti_vec![None; marks.len()];
        for ((step, _), end) in last_on_stream {
            graph.add_order(end, graph.steps[step].end);
            last_kernel_ends[step] = last_kernel_ends[step].max(Some(end));
        }
        for (step, &mark) in marks.iter_enumerated() {
            let StepNodes { opening, end } = graph.steps[step];
            if !reading.lacks_host {
                graph.add_order(mark, end);
                continue;
            }
            // With no host to reach the mark, the step keeps its recorded distance from the last thing before it.
            let previous_end = step.previous().map(|previous| graph.steps[previous].end).filter(|&node| node < end);
            if let Some(from) = last_kernel_ends[step].or(opening).or(previous_end) {
                graph.add_recorded_delay(from, end, Lane::Order);
            }
        }
    }

    /// A step ends after its collectives on the host. If one finished so early that no wait was seen, the optimizer, or
    /// else the mark, still needs its result.
    fn await_calls_that_finished_early(&mut self) {
        let Self { reading, calls, graph, marks, .. } = self;
        let host_edges = graph.edges.iter().filter(|edge| matches!(edge.lane, Lane::Host { .. }));
        let host_nodes: Vec<_> = host_edges.map(|edge| edge.to).collect();
        let updates = reading.optimizer_starts();
        for (index, call) in calls.iter_enumerated().filter(|(_, call)| extends_step(call)) {
            let end = graph.calls[index].end;
            let mark = marks[call.step];
            graph.add_order(end, graph.steps[call.step].end);
            if call.wait.is_some() || end >= mark {
                continue;
            }
            let next_update = updates.get(updates.partition_point(|&start| start <= call.end()));
            let is_before_update = |time: RankTime| next_update.is_none_or(|&start| time + COUNTERS_LEAD < start);
            let too_early = host_nodes.partition_point(|&node| node <= end || is_before_update(graph.times[node]));
            graph.add_order(end, host_nodes.get(too_early).map_or(mark, |&node| node.min(mark)));
        }
    }
}
