//! The graph of one recording, from its rows alone.
//!
//! A node is a moment, and an edge is a least delay on one lane. Operators are not nodes: an edge on the host holds the
//! costs of all that lie between two moments. The threads that feed a device take turns, so they are one lane.

use std::collections::{BTreeMap, BTreeSet};

use marey_format::internal::{Nanos, RankTime};
use serde::{Deserialize, Serialize};

use crate::calls::Call;
use crate::costs::Cost;
use crate::observed::Observed;
use crate::partition_near_end;
use crate::profile::StepProfile;

/// Gloo gives each group this many worker threads, unless the recording shows more.
const GLOO_WORKERS: usize = 2;
/// The counters are read at most this long before an annotation begins.
const READING: Nanos = Nanos(20_000);
/// An idle device starts a kernel within this of its launch.
const LONGEST_WAKE_UP: Nanos = Nanos::from_millis(1);

/// Where an edge's time is spent. A step or a work is given by its index.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Lane {
    Host {
        step: u32,
        /// It has no other cost.
        is_work: bool,
    },
    /// Another thread, picking up a call.
    Worker,
    /// From its launch to the start of this work.
    Launch {
        work: u32,
    },
    /// From the start of a recording to the device's first work, which was queued behind work that is not in it.
    Backlog {
        work: u32,
    },
    /// From other work to the start of this.
    Gap {
        work: u32,
    },
    Run {
        work: u32,
    },
    /// From work to a host that asked to wait for it.
    Synchronisation,
    /// The host gets on, after a wait that was too short or too coarsely recorded to have an end of its own.
    Resumption,
    /// Nowhere: the edge only orders two moments.
    Order,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Edge {
    pub from: u32,
    pub to: u32,
    pub lane: Lane,
    /// With no edit.
    pub length: Nanos,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct CallNodes {
    pub start: usize,
    /// From when this rank's end counts as transfer: its start, or for a message on the host the call to `wait()`.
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
    pub call_nodes: Vec<CallNodes>,
    pub step_nodes: Vec<StepNodes>,
}

/// At equal times, moments happen in this order. Each holds the index of its call, step, work or wait for a device.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Moment {
    WorkEnd(u32),
    End(u32),
    Wake(u32),
    DeviceWake(u32),
    Mark(u32),
    StepEnd(u32),
    Opening(u32),
    Reading,
    Launch(u32),
    WorkLaunch(u32),
    Start(u32),
    WorkStart(u32),
    Sleep(u32),
    DeviceSleep,
}

#[derive(Clone, Copy, Default)]
struct WorkNodes {
    launch: Option<usize>,
    start: usize,
    end: usize,
}

struct Builder<'a> {
    observed: &'a Observed,
    calls: &'a [Call],
    graph: RankGraph,
    launches: Vec<usize>,
    marks: Vec<usize>,
    works: Vec<WorkNodes>,
}

impl RankGraph {
    /// Also adds the host's costs to the profile.
    pub(crate) fn of(observed: &Observed, calls: &[Call], profile: &mut [StepProfile]) -> Self {
        let (moments, steps) = (moments(observed, calls), observed.marks.steps.len());
        let mut builder = Builder {
            observed,
            calls,
            graph: Self {
                times: moments.iter().map(|&(time, _)| time).collect(),
                edges: Vec::with_capacity(moments.len() * 3 / 2),
                call_nodes: vec![CallNodes::default(); calls.len()],
                step_nodes: vec![StepNodes::default(); steps],
            },
            launches: vec![0; calls.len()],
            marks: vec![0; steps],
            works: vec![WorkNodes::default(); observed.device.works.len()],
        };
        builder.follow_host(&moments, profile);
        builder.start_calls();
        builder.run_streams();
        builder.end_steps();
        builder.graph.edges.sort_by_key(|edge| edge.to);
        builder.graph.edges.shrink_to_fit();
        builder.graph
    }

    /// The edge that decided a node's recorded time. A walk backwards passes on `edges`, which start as all of them.
    pub(crate) fn cause<'a>(&self, node: usize, edges: &mut &'a [Edge]) -> Option<&'a Edge> {
        *edges = &edges[..partition_near_end(edges, |edge| edge.to as usize <= node)];
        let inward = edges[partition_near_end(edges, |edge| (edge.to as usize) < node)..].iter();
        inward.max_by_key(|edge| (self.times[edge.from as usize] + edge.length, edge.from))
    }

    fn add(&mut self, from: usize, to: usize, lane: Lane, length: Nanos) {
        debug_assert!(from < to, "{lane:?} leads back from {from} to {to}");
        self.edges.push(Edge { from: from as u32, to: to as u32, lane, length });
    }

    /// An edge as long as the recorded time between its nodes.
    fn delay(&mut self, from: usize, to: usize, lane: Lane) {
        self.add(from, to, lane, self.times[to] - self.times[from]);
    }

    fn order(&mut self, from: usize, to: usize) {
        self.add(from, to, Lane::Order, Nanos(0));
    }
}

fn moments(observed: &Observed, calls: &[Call]) -> Vec<(RankTime, Moment)> {
    let Observed { marks, scheduling, device, .. } = observed;
    let mut moments = Vec::with_capacity(3 * device.works.len());
    let mut last_work = vec![None; marks.steps.len()];
    for (call, index) in calls.iter().zip(0..).filter(|(call, _)| call.work.is_none()) {
        moments.extend([(call.launch, Moment::Launch(index)), (call.run.start, Moment::Start(index))]);
        moments.push((call.end(), Moment::End(index)));
        if let Some(wait) = &call.wait {
            moments.extend([(wait.start, Moment::Sleep(index)), (wait.end, Moment::Wake(index))]);
        }
        last_work[call.step] = last_work[call.step].max(extends_step(call).then(|| call.end()));
    }
    // Each of these lists is nearly in order, which the sort makes use of.
    let works = || device.works.iter().zip(0..);
    moments.extend(works().filter_map(|(work, index)| Some((work.launch?, Moment::WorkLaunch(index)))));
    moments.extend(works().map(|(work, index)| (work.time.start, Moment::WorkStart(index))));
    moments.extend(works().map(|(work, index)| (work.time.end, Moment::WorkEnd(index))));
    for work in device.works.iter().filter(|work| !work.is_background) {
        if let Some(step) = work.step {
            last_work[step] = last_work[step].max(Some(work.time.end));
        }
    }
    for (wait, index) in device.host_waits.iter().zip(0..) {
        moments.extend([(wait.time.start, Moment::DeviceSleep), (wait.time.end, Moment::DeviceWake(index))]);
    }
    for ((step, last_work), index) in marks.steps.iter().zip(last_work).zip(0..) {
        moments.extend(step.opens_window.then_some((step.time.start, Moment::Opening(index))));
        let end = last_work.unwrap_or(step.time.end).max(step.time.end);
        moments.extend([(step.time.end, Moment::Mark(index)), (end, Moment::StepEnd(index))]);
    }
    let readings = scheduling.intervals.iter().map(|interval| interval.time.start);
    moments.extend(readings.filter(|&time| marks.step_at(time).is_some()).map(|time| (time, Moment::Reading)));
    moments.sort();
    moments
}

impl Builder<'_> {
    /// Notes every moment's node, and joins those on the host.
    fn follow_host(&mut self, moments: &[(RankTime, Moment)], profile: &mut [StepProfile]) {
        let Self { observed, calls, graph, launches, marks, works } = self;
        let device = &observed.device;
        // The host's latest node and its step; `None` between windows.
        let mut host: Option<(usize, usize)> = None;
        let mut latest_end = 0;
        for (node, &(time, moment)) in moments.iter().enumerate() {
            let mut is_background = false;
            match moment {
                Moment::Opening(step) => {
                    graph.step_nodes[step as usize].opening = Some(node);
                    host = Some((node, step as usize));
                }
                Moment::Start(call) => {
                    graph.call_nodes[call as usize] = CallNodes { start: node, ready: node, end: node }
                }
                Moment::End(call) => (graph.call_nodes[call as usize].end, latest_end) = (node, node),
                Moment::StepEnd(step) => graph.step_nodes[step as usize].end = node,
                Moment::WorkStart(work) => works[work as usize].start = node,
                Moment::WorkEnd(work) => works[work as usize].end = node,
                Moment::Launch(call) => {
                    (launches[call as usize], is_background) = (node, calls[call as usize].background)
                }
                Moment::WorkLaunch(work) => {
                    (works[work as usize].launch, is_background) =
                        (Some(node), device.works[work as usize].is_background);
                }
                Moment::Sleep(call) if calls[call as usize].pattern.is_message() => {
                    graph.call_nodes[call as usize].ready = node
                }
                Moment::Mark(step) => marks[step as usize] = node,
                _ => {}
            }
            let Some((from, step)) = host.filter(|_| moment.is_on_host()) else { continue };
            if is_background {
                // What set off the other thread is not recorded, so take the last thing that happened.
                graph.delay(from.max(latest_end), node, Lane::Worker);
                continue;
            }
            let since = graph.times[from]..time;
            let costs = observed.costs(since.clone(), |_, _| 1.0);
            let mut blocked = since.end - since.start - costs.total();
            profile[step].costs += costs;
            if device.works.is_empty() {
                profile[step].phases[observed.phase_at(step, since.start)] += costs[Cost::Work];
            }
            graph.add(
                from,
                node,
                Lane::Host { step: step as u32, is_work: costs[Cost::Work] == costs.total() },
                costs.total(),
            );
            host = Some((node, step));
            match moment {
                Moment::Wake(call) => graph.order(graph.call_nodes[call as usize].end, node),
                Moment::DeviceWake(wait) => {
                    let wait = &device.host_waits[wait as usize];
                    let (end, lane) = (
                        works[wait.work].end,
                        if wait.is_asked_for { Lane::Synchronisation } else { Lane::Resumption },
                    );
                    if wait.is_asked_for && graph.times[end] <= wait.time.start {
                        graph.add(end, node, lane, Nanos(0));
                        graph.delay(from, node, Lane::Resumption);
                        blocked = Nanos(0);
                    } else {
                        graph.delay(end, node, lane);
                    }
                }
                Moment::Mark(_) => {
                    let continues = observed.marks.steps.get(step + 1).is_some_and(|next| !next.opens_window);
                    host = continues.then_some((node, step + 1));
                }
                _ => {}
            }
            profile[step].blocked += blocked;
        }
    }

    /// A collective on the host starts after its launch and once one of its group's workers is free.
    fn start_calls(&mut self) {
        let Self { calls, graph, launches, .. } = self;
        let mut order: Vec<_> = (0..calls.len()).filter(|&index| calls[index].work.is_none()).collect();
        order.sort_by_key(|&index| graph.call_nodes[index].start);
        let openings: Vec<_> = graph.step_nodes.iter().filter_map(|step| step.opening).collect();
        let mut busy_until = BTreeMap::<_, BTreeSet<usize>>::new();
        for index in order {
            let (call, launch, CallNodes { start, end, .. }) =
                (&calls[index], launches[index], graph.call_nodes[index]);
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

    /// Work starts after its launch, the work before it on its stream, and whatever it waits for on other streams.
    /// The last of those gets the recorded delay, and the others the usual one.
    fn run_streams(&mut self) {
        let Self { observed, calls, graph, works, .. } = self;
        let device = &observed.device;
        let mut is_carrier = vec![false; works.len()];
        for (call, work) in calls.iter().enumerate().filter_map(|(index, call)| Some((index, call.work?))) {
            let WorkNodes { start, end, .. } = works[work];
            (graph.call_nodes[call], is_carrier[work]) = (CallNodes { start, ready: start, end }, true);
        }
        let openings: Vec<_> = graph.step_nodes.iter().filter_map(|step| step.opening).collect();
        let (mut last_on_stream, mut waits) = (vec![None; device.streams.len()], device.stream_waits.iter().peekable());
        let mut started_devices = BTreeSet::new();
        let (mut causes, mut windows) = (Vec::new(), Vec::with_capacity(works.len()));
        for (index, (work, &WorkNodes { launch, start, end })) in device.works.iter().zip(&*works).enumerate() {
            let window = openings.partition_point(|&opening| opening < launch.unwrap_or(start));
            windows.push(window.max(1));
            let (to_start, after_work) = (Lane::Launch { work: index as u32 }, Lane::Gap { work: index as u32 });
            causes.extend(launch.map(|launch| (launch, to_start, device.launch_delay)));
            let awaited = std::iter::from_fn(|| waits.next_if(|wait| wait.0 == index).map(|wait| wait.1));
            // Nothing is known of the time between two windows, so nothing crosses it.
            let before = awaited.chain(last_on_stream[work.stream].replace(index));
            let before = before.filter(|&other| windows[other] == windows[index]);
            causes.extend(before.map(|other| (works[other].end, after_work, device.stream_delay)));
            if causes.is_empty() && window > 0 {
                causes.push((openings[window - 1], after_work, Nanos(0)));
            }
            let is_first = started_devices.insert((window, device.streams[work.stream].device));
            if let (true, Some(launch), 1..) = (is_first, launch, window) {
                let opening = openings[window - 1];
                let queued = graph.times[start] - graph.times[launch];
                if queued > LONGEST_WAKE_UP.max(graph.times[launch] - graph.times[opening]) {
                    let backlog = graph.times[start] - graph.times[opening];
                    causes.push((opening, Lane::Backlog { work: index as u32 }, backlog));
                }
            }
            let last = causes.iter().map(|&(from, _, usual)| (graph.times[from] + usual, from)).max();
            for (from, lane, usual) in causes.drain(..) {
                let recorded = graph.times[start] - graph.times[from];
                let is_last = last.is_some_and(|(_, last)| last == from);
                graph.add(from, start, lane, if is_last { recorded } else { usual.min(recorded) });
            }
            // A communication's length is for the job's graph to say.
            if is_carrier[index] {
                graph.order(start, end)
            } else {
                graph.delay(start, end, Lane::Run { work: index as u32 })
            }
        }
    }

    fn end_steps(&mut self) {
        let Self { observed, calls, graph, marks, works, .. } = self;
        let mut last_works = BTreeMap::new();
        for (work, nodes) in observed.device.works.iter().zip(&*works).filter(|(work, _)| !work.is_background) {
            last_works.extend(work.step.map(|step| ((step, work.stream), nodes.end)));
        }
        let mut last_work = vec![None; marks.len()];
        for ((step, _), end) in last_works {
            graph.order(end, graph.step_nodes[step].end);
            last_work[step] = last_work[step].max(Some(end));
        }
        for (step, &mark) in marks.iter().enumerate() {
            let end = graph.step_nodes[step].end;
            if !observed.lacks_host {
                graph.order(mark, end);
            } else {
                let before =
                    || step.checked_sub(1).map(|before| graph.step_nodes[before].end).filter(|&node| node < end);
                let from = last_work[step].or(graph.step_nodes[step].opening).or_else(before);
                from.into_iter().for_each(|from| graph.delay(from, end, Lane::Order));
            }
        }
        let on_host = graph.edges.iter().filter(|edge| matches!(edge.lane, Lane::Host { .. }));
        let host_nodes: Vec<_> = on_host.map(|edge| edge.to as usize).collect();
        let updates = observed.optimizer_starts();
        for (index, call) in calls.iter().enumerate().filter(|(_, call)| extends_step(call)) {
            let end = graph.call_nodes[index].end;
            graph.order(end, graph.step_nodes[call.step].end);
            // No wait was seen because it finished early, but the optimizer, or else the mark, needs its result.
            if call.wait.is_none() && end < marks[call.step] {
                let update = updates.get(updates.partition_point(|&start| start <= call.end()));
                let is_earlier =
                    |&node: &usize| node <= end || update.is_none_or(|&at| graph.times[node] + READING < at);
                let needing = host_nodes.get(host_nodes.partition_point(is_earlier)).unwrap_or(&usize::MAX);
                graph.order(end, marks[call.step].min(*needing));
            }
        }
    }
}

impl Moment {
    fn is_on_host(self) -> bool {
        !matches!(
            self,
            Self::WorkEnd(_) | Self::End(_) | Self::StepEnd(_) | Self::Opening(_) | Self::Start(_) | Self::WorkStart(_)
        )
    }
}

/// Of the calls on the host.
fn extends_step(call: &Call) -> bool {
    call.work.is_none() && !call.background && !call.pattern.is_message()
}
