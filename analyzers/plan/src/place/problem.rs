//! A graph to spread over devices, and what any placement of it costs.

use marey_format::internal::Nanos;
use marey_graph::Timetable;
use rustc_hash::FxHashMap;

use super::tally::{Group, Net, Tally};
use crate::base::anneal::Score;
use crate::model::pipeline::{Schedule, Stage};
use crate::nanos;

/// What a node on a device that cannot run it counts as, in bytes too many.
pub(super) const BARRED: f64 = 1e15;
/// Of all nodes together, so that they are never mistaken for that.
pub(super) const MOST_BYTES: f64 = BARRED / 10.0;

/// A device for each group.
pub(super) type Assignment = Vec<usize>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Phase {
    Forward,
    Backward,
    /// Once a step, however many microbatches there are.
    Update,
}

#[derive(Clone, Debug)]
pub(super) struct Node {
    /// Nodes of a group share a device.
    pub group: usize,
    pub phase: Phase,
    /// On a GPU and on a CPU of speed 1. `None` where it cannot run.
    pub time_ns: [Option<f64>; 2],
    pub resting_bytes: f64,
    /// For each microbatch in flight.
    pub activation_bytes: f64,
    /// Held only while it runs, so a device needs room for the largest of its nodes'.
    pub working_bytes: f64,
}

#[derive(Clone, Debug)]
pub(super) struct Tensor {
    pub source: usize,
    pub consumers: Vec<usize>,
    pub bytes: f64,
}

/// Tied weights: each device that has one of the groups has a copy.
#[derive(Clone, Debug)]
pub(super) struct Shared {
    pub groups: Vec<usize>,
    pub bytes: f64,
    pub gradient_bytes: f64,
}

#[derive(Clone, Debug, PartialEq)]
pub(super) struct Device {
    pub is_cpu: bool,
    pub speed: f64,
    pub memory_bytes: f64,
    /// Of its link to the others. A transfer goes at the pace of its slower end.
    pub byte_ns: f64,
    pub hop_ns: f64,
}

impl Device {
    /// Finite, so that a node which it cannot run never fits.
    pub(super) fn room_bytes(&self) -> f64 {
        self.memory_bytes.min(BARRED / 2.0)
    }

    pub(super) fn time_ns(&self, on_either: [f64; 2]) -> f64 {
        on_either[usize::from(self.is_cpu)] / self.speed
    }

    pub(super) fn transfer_ns(&self, other: &Self, bytes: f64) -> f64 {
        self.hop_ns.max(other.hop_ns) + bytes * self.byte_ns.max(other.byte_ns)
    }
}

#[derive(Clone, Debug)]
pub(super) enum Goal {
    /// The busiest device's load, which is the period of an endless pipeline.
    Load,
    /// A step of 1F1B. Groups stay in their order, and each device takes one run of them.
    Pipeline { microbatches: usize, can_begin: Vec<bool> },
    /// One step, in which each device runs its nodes in their order.
    Latency,
}

pub(super) struct Problem {
    /// Each comes after all that it reads.
    pub nodes: Vec<Node>,
    pub tensors: Vec<Tensor>,
    pub shared: Vec<Shared>,
    pub devices: Vec<Device>,
    pub goal: Goal,
    /// For each node, the tensors that it reads.
    pub inputs: Vec<Vec<usize>>,
    pub groups: Vec<Group>,
    pub nets: Vec<Net>,
}

impl Node {
    pub(super) fn times(&self) -> [f64; 2] {
        self.time_ns.map(Option::unwrap_or_default)
    }
}

impl Problem {
    pub(super) fn new(
        nodes: Vec<Node>,
        tensors: Vec<Tensor>,
        shared: Vec<Shared>,
        devices: Vec<Device>,
        goal: Goal,
    ) -> Self {
        let mut inputs = vec![Vec::new(); nodes.len()];
        tensors
            .iter()
            .enumerate()
            .for_each(|(index, it)| it.consumers.iter().for_each(|&node| inputs[node].push(index)));
        let passes = goal.microbatches() as f64;
        let mut groups = vec![Group::default(); nodes.iter().map(|node| node.group + 1).max().unwrap_or(0)];
        nodes.iter().for_each(|node| groups[node.group].take(node, &goal));
        // Tensors between the same groups are cut together, so they are one net.
        let (mut nets, mut known) = (Vec::<Net>::new(), FxHashMap::default());
        for tensor in &tensors {
            let mut ends: Vec<_> =
                tensor.consumers.iter().chain([&tensor.source]).map(|&node| nodes[node].group).collect();
            ends.sort_unstable();
            ends.dedup();
            if ends.len() > 1 {
                let index = *known.entry(ends.clone()).or_insert(nets.len());
                nets.extend((index == nets.len()).then(|| Net { groups: ends, ..Net::default() }));
                (nets[index].sent_bytes, nets[index].messages) =
                    (nets[index].sent_bytes + tensor.bytes * passes, nets[index].messages + passes);
            }
        }
        nets.extend(shared.iter().map(|it| Net { groups: it.groups.clone(), held_bytes: it.bytes, ..Net::default() }));
        nets.iter()
            .enumerate()
            .for_each(|(index, net)| net.groups.iter().for_each(|&group| groups[group].nets.push(index)));
        Self { nodes, tensors, shared, devices, goal, inputs, groups, nets }
    }

    pub(super) fn tallies(&self, assignment: &[usize]) -> Vec<Tally<'_>> {
        let mut tallies = vec![Tally::new(self); self.devices.len()];
        assignment.iter().enumerate().for_each(|(group, &device)| tallies[device].add(group));
        tallies
    }

    /// For each device, with what it cannot run counted as [`BARRED`].
    pub(super) fn claimed_bytes(&self, assignment: &[usize]) -> Vec<f64> {
        let mut claimed = self.memory_bytes(assignment);
        for (group, &device) in self.groups.iter().zip(assignment) {
            if !self.devices[device].is_cpu {
                claimed[device] += group.barred * BARRED;
            }
        }
        claimed
    }

    /// For each device.
    pub(super) fn memory_bytes(&self, assignment: &[usize]) -> Vec<f64> {
        let (mut used, mut in_flight) = (vec![0.0; self.devices.len()], vec![1.0; self.devices.len()]);
        if matches!(self.goal, Goal::Pipeline { .. }) {
            let last_first = assignment.chunk_by(PartialEq::eq).rev().zip(1..);
            last_first.for_each(|(run, depth)| in_flight[run[0]] = self.goal.in_flight(depth));
        }
        let mut working = vec![0.0; self.devices.len()];
        for (group, &device) in self.groups.iter().zip(assignment) {
            used[device] += group.resting_bytes + group.activation_bytes * in_flight[device];
            working[device] = group.working_bytes.max(working[device]);
        }
        for (used, working) in used.iter_mut().zip(working) {
            *used += working;
        }
        for shared in &self.shared {
            holders(shared, assignment).into_iter().for_each(|device| used[device] += shared.bytes);
        }
        used
    }

    /// For each device, the time that it is busy in a step. It follows the same costs as the step, so it is never longer.
    pub(super) fn loads(&self, assignment: &[usize]) -> Vec<Nanos> {
        let mut loads = vec![Nanos(0); self.devices.len()];
        match self.goal {
            Goal::Load => {
                for (at, tally) in self.tallies(assignment).iter().enumerate() {
                    loads[at] = nanos(tally.load_ns(&self.devices[at]));
                }
            }
            Goal::Pipeline { microbatches, .. } => {
                for (run, stage) in assignment.chunk_by(PartialEq::eq).zip(self.stages(assignment)) {
                    let passes = Nanos((stage.forward + stage.backward).0.saturating_mul(microbatches as i64));
                    loads[run[0]] = passes + stage.update;
                }
            }
            // A transfer delays its reader, and occupies no device.
            Goal::Latency => {
                for node in &self.nodes {
                    let at = assignment[node.group];
                    loads[at] += nanos(self.devices[at].time_ns(node.times()));
                }
            }
        }
        loads
    }

    pub(super) fn step(&self, assignment: &[usize]) -> Nanos {
        match self.goal {
            Goal::Load => self.loads(assignment).into_iter().max().unwrap_or_default(),
            Goal::Pipeline { microbatches, .. } => {
                Schedule::OneForwardOneBackward.step(&self.stages(assignment), microbatches)
            }
            Goal::Latency => self.latency(assignment),
        }
    }

    pub(super) fn score(&self, assignment: &[usize]) -> Score {
        let over = self
            .claimed_bytes(assignment)
            .into_iter()
            .zip(&self.devices)
            .map(|(used, device)| used - device.room_bytes());
        let (excess, cost) = (over.fold(0.0, f64::max), self.step(assignment).0 as f64);
        Score { excess, cost, energy: cost.max(1.0).ln() + self.penalty(excess) }
    }

    /// In the units of a logarithm of time.
    pub(super) fn penalty(&self, excess_bytes: f64) -> f64 {
        if excess_bytes <= 0.0 {
            return 0.0;
        }
        let smallest = self.devices.iter().map(|device| device.memory_bytes).fold(BARRED, f64::min);
        0.2 + 3.0 * (excess_bytes / smallest.max(1.0)).ln_1p()
    }

    fn stages(&self, assignment: &[usize]) -> Vec<Stage> {
        let (mut stage_of, mut devices) = (Vec::with_capacity(assignment.len()), Vec::new());
        for (stage, run) in assignment.chunk_by(PartialEq::eq).enumerate() {
            stage_of.resize(stage_of.len() + run.len(), stage);
            devices.push(&self.devices[run[0]]);
        }
        let (mut times, mut crossing) = (vec![[0.0; 3]; devices.len()], vec![0.0; devices.len()]);
        let stage = |node: usize| stage_of[self.nodes[node].group];
        for (index, node) in self.nodes.iter().enumerate() {
            times[stage(index)][node.phase as usize] += devices[stage(index)].time_ns(node.times());
        }
        for tensor in self.tensors.iter().filter(|tensor| self.nodes[tensor.source].phase == Phase::Forward) {
            let furthest = tensor.consumers.iter().map(|&node| stage(node)).max().unwrap_or(0);
            (stage(tensor.source)..furthest).for_each(|at| crossing[at] += tensor.bytes);
        }
        for shared in &self.shared {
            let copies = holders(shared, &stage_of);
            if let [first, .., last] = copies[..] {
                let summing = devices[first].transfer_ns(devices[last], shared.gradient_bytes);
                copies.into_iter().for_each(|at| times[at][Phase::Update as usize] += summing);
            }
        }
        let message = |at: usize| devices.get(at + 1).map_or(0.0, |next| devices[at].transfer_ns(next, crossing[at]));
        // PyTorch's schedules wait for each message, so it takes the sender's time and delays the receiver.
        let stage = |at: usize| {
            let (before, after) = (at.checked_sub(1).map_or(0.0, message), message(at));
            let [forward, backward, update] = times[at];
            let [forward, backward, update] = [forward + after, backward + before, update].map(nanos);
            Stage { forward, backward, update, message: Nanos(0) }
        };
        (0..devices.len()).map(stage).collect()
    }

    fn latency(&self, assignment: &[usize]) -> Nanos {
        let mut table = Timetable::default();
        let (mut latest, mut ends) = (vec![table.moment(); self.devices.len()], Vec::with_capacity(self.nodes.len()));
        for (node, inputs) in self.nodes.iter().zip(&self.inputs) {
            let (here, end) = (assignment[node.group], table.moment());
            let own = self.devices[here].time_ns(node.times());
            table.delay(std::mem::replace(&mut latest[here], end), end, nanos(own));
            for &Tensor { source, bytes, .. } in inputs.iter().map(|&tensor| &self.tensors[tensor]) {
                let there = assignment[self.nodes[source].group];
                if there != here {
                    table.delay(
                        ends[source],
                        end,
                        nanos(own + self.devices[here].transfer_ns(&self.devices[there], bytes)),
                    );
                }
            }
            ends.push(end);
        }
        table.replay().and_then(|time_of| latest.into_iter().map(time_of).max()).unwrap_or_default()
    }

    /// Whether a placement from elsewhere is one of this problem's.
    pub(super) fn allows(&self, assignment: &[usize]) -> bool {
        let is_whole =
            assignment.len() == self.groups.len() && assignment.iter().all(|&device| device < self.devices.len());
        let Goal::Pipeline { can_begin, .. } = &self.goal else { return is_whole };
        is_whole
            && is_contiguous(assignment)
            && (1..assignment.len()).all(|at| can_begin[at] || assignment[at] == assignment[at - 1])
    }
}

impl Goal {
    pub(super) fn microbatches(&self) -> usize {
        if let Self::Pipeline { microbatches, .. } = *self { microbatches } else { 1 }
    }

    /// The last stage has a depth of one.
    pub(super) fn in_flight(&self, depth: usize) -> f64 {
        Schedule::OneForwardOneBackward.in_flight(0, depth, self.microbatches()) as f64
    }

    pub(super) fn can_begin(&self, group: usize) -> bool {
        if let Self::Pipeline { can_begin, .. } = self { group == 0 || can_begin[group] } else { true }
    }
}

/// No device comes back after another.
pub(super) fn is_contiguous(assignment: &[usize]) -> bool {
    let mut seen = std::collections::BTreeSet::new();
    assignment.chunk_by(PartialEq::eq).all(|run| seen.insert(run[0]))
}

/// The different places of its groups, in order.
pub(super) fn holders(shared: &Shared, place_of: &[usize]) -> Vec<usize> {
    let mut places: Vec<_> = shared.groups.iter().map(|&group| place_of[group]).collect();
    places.sort_unstable();
    places.dedup();
    places
}
