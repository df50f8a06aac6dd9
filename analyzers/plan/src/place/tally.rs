//! A device's load and memory, kept up to date as groups come and go.

use super::problem::{BARRED, Device, Goal, Node, Phase, Problem};

#[derive(Clone, Debug, Default)]
pub(super) struct Group {
    /// In a step, on a GPU and on a CPU.
    pub time_ns: [f64; 2],
    pub resting_bytes: f64,
    pub activation_bytes: f64,
    pub working_bytes: f64,
    /// How many of its nodes no GPU can run.
    pub barred: f64,
    pub nets: Vec<usize>,
}

impl Group {
    pub(super) fn take(&mut self, node: &Node, goal: &Goal) {
        let passes = if node.phase == Phase::Update { 1.0 } else { goal.microbatches() as f64 };
        self.time_ns = [0, 1].map(|kind| self.time_ns[kind] + node.times()[kind] * passes);
        self.resting_bytes += node.resting_bytes;
        self.activation_bytes += node.activation_bytes;
        self.working_bytes = self.working_bytes.max(node.working_bytes);
        self.barred += f64::from(u8::from(node.time_ns[0].is_none()));
    }
}

/// A device that has some of these groups holds the one kind of bytes, and unless it has all, moves the other.
#[derive(Clone, Debug, Default)]
pub(super) struct Net {
    pub groups: Vec<usize>,
    pub held_bytes: f64,
    pub sent_bytes: f64,
    pub messages: f64,
}

#[derive(Clone)]
pub(super) struct Tally<'a> {
    problem: &'a Problem,
    /// For each net, how many of its groups are here.
    pins: Vec<u32>,
    time_ns: [f64; 2],
    sent_bytes: f64,
    messages: f64,
    resting_bytes: f64,
    activation_bytes: f64,
    /// The largest so far. Taking a group away leaves it, which is exact for graphs of costs, since they have none.
    working_bytes: f64,
    barred: f64,
}

impl<'a> Tally<'a> {
    pub(super) fn new(problem: &'a Problem) -> Self {
        let pins = vec![0; problem.nets.len()];
        Self {
            problem,
            pins,
            time_ns: [0.0; 2],
            sent_bytes: 0.0,
            messages: 0.0,
            resting_bytes: 0.0,
            activation_bytes: 0.0,
            working_bytes: 0.0,
            barred: 0.0,
        }
    }

    pub(super) fn add(&mut self, group: usize) {
        self.change(group, 1);
        self.working_bytes = self.working_bytes.max(self.problem.groups[group].working_bytes);
    }

    pub(super) fn remove(&mut self, group: usize) {
        self.change(group, -1);
    }

    fn change(&mut self, group: usize, step: i32) {
        let (group, sign) = (&self.problem.groups[group], f64::from(step));
        self.time_ns = [0, 1].map(|kind| self.time_ns[kind] + sign * group.time_ns[kind]);
        self.resting_bytes += sign * group.resting_bytes;
        self.activation_bytes += sign * group.activation_bytes;
        self.barred += sign * group.barred;
        for &index in &group.nets {
            let (net, before) = (&self.problem.nets[index], self.pins[index]);
            let after = before.wrapping_add_signed(step);
            let rise = |holds: &dyn Fn(u32) -> bool| f64::from(i8::from(holds(after)) - i8::from(holds(before)));
            let cut = rise(&|pins| pins > 0 && (pins as usize) < net.groups.len());
            self.sent_bytes += cut * net.sent_bytes;
            self.messages += cut * net.messages;
            self.resting_bytes += rise(&|pins| pins > 0) * net.held_bytes;
            self.pins[index] = after;
        }
    }

    pub(super) fn compute_ns(&self, device: &Device) -> f64 {
        device.time_ns(self.time_ns)
    }

    pub(super) fn load_ns(&self, device: &Device) -> f64 {
        self.compute_ns(device) + self.sent_bytes * device.byte_ns + self.messages * device.hop_ns
    }

    pub(super) fn excess_bytes(&self, device: &Device, in_flight: f64) -> f64 {
        let barred = if device.is_cpu { 0.0 } else { self.barred * BARRED };
        let held = self.resting_bytes + self.activation_bytes * in_flight + self.working_bytes;
        (held + barred - device.room_bytes()).max(0.0)
    }

    /// If it also had this group, and one microbatch in flight.
    pub(super) fn excess_bytes_with(&mut self, group: usize, device: &Device) -> f64 {
        let working_bytes = self.working_bytes;
        self.add(group);
        let excess = self.excess_bytes(device, 1.0);
        self.remove(group);
        self.working_bytes = working_bytes;
        excess
    }
}
