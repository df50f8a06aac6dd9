//! One device's load and memory, kept up to date as groups come and go.

use typed_index_collections::{TiVec, ti_vec};

use super::device::{BARRED, Device, DeviceId, RunTimes};
use super::graph::{Assignment, GroupId, NetId, Problem};
use crate::base::{Bytes, Time};

/// The totals of a set of groups, which can be priced on any device.
#[derive(Clone)]
pub(crate) struct Tally<'a> {
    problem: &'a Problem,
    /// How many of each net's groups are in the set.
    members: TiVec<NetId, u32>,
    times: RunTimes,
    sent: Bytes,
    messages: f64,
    resting: Bytes,
    activations: Bytes,
    /// The largest so far. Taking a group away leaves it, which is exact for graphs of costs, since they have none.
    working: Bytes,
    cpu_only_nodes: f64,
}

pub(crate) fn tallies<'a>(problem: &'a Problem, assignment: &Assignment) -> TiVec<DeviceId, Tally<'a>> {
    let mut tallies = ti_vec![Tally::new(problem); problem.devices.len()];
    for (group, &device) in assignment.iter_enumerated() {
        tallies[device].add(group);
    }
    tallies
}

impl<'a> Tally<'a> {
    pub(crate) fn new(problem: &'a Problem) -> Self {
        Self {
            problem,
            members: ti_vec![0; problem.nets.len()],
            times: RunTimes::default(),
            sent: Bytes::ZERO,
            messages: 0.0,
            resting: Bytes::ZERO,
            activations: Bytes::ZERO,
            working: Bytes::ZERO,
            cpu_only_nodes: 0.0,
        }
    }

    pub(crate) fn add(&mut self, group: GroupId) {
        self.count(group, 1);
        self.working = self.working.max(self.problem.groups[group].working);
    }

    pub(crate) fn remove(&mut self, group: GroupId) {
        self.count(group, -1);
    }

    /// `change` is 1 for a group that comes, and -1 for one that goes.
    fn count(&mut self, group: GroupId, change: i32) {
        let group = &self.problem.groups[group];
        let sign = f64::from(change);
        self.times.add_multiple(group.times, sign);
        self.resting += group.resting * sign;
        self.activations += group.activations * sign;
        self.cpu_only_nodes += group.cpu_only_nodes * sign;
        for &id in &group.nets {
            let net = &self.problem.nets[id];
            let before = self.members[id];
            let after = before.wrapping_add_signed(change);
            self.members[id] = after;

            let is_cut = |members: u32| members > 0 && (members as usize) < net.groups.len();
            let newly_cut = difference(is_cut(after), is_cut(before));
            self.sent += net.sent * newly_cut;
            self.messages += net.messages * newly_cut;
            self.resting += net.held * difference(after > 0, before > 0);
        }
    }

    pub(crate) fn compute_time(&self, device: &Device) -> Time {
        device.run_time(self.times)
    }

    /// Computing and transfers together.
    pub(crate) fn load(&self, device: &Device) -> Time {
        self.compute_time(device) + self.sent * device.per_byte + device.hop * self.messages
    }

    /// The memory that the device lacks with so many microbatches in flight, or zero.
    pub(crate) fn excess(&self, device: &Device, in_flight: f64) -> Bytes {
        let barred = if device.is_cpu { Bytes::ZERO } else { BARRED * self.cpu_only_nodes };
        let held = self.resting + self.activations * in_flight + self.working;
        (held + barred - device.room()).max(Bytes::ZERO)
    }

    /// The excess if the set also had this group, with one microbatch in flight.
    pub(crate) fn excess_with(&mut self, group: GroupId, device: &Device) -> Bytes {
        let working = self.working;
        self.add(group);
        let excess = self.excess(device, 1.0);
        self.remove(group);
        self.working = working;
        excess
    }
}

/// 1 if something has become true, -1 if it has ceased to be, and otherwise 0.
fn difference(now: bool, before: bool) -> f64 {
    f64::from(i8::from(now) - i8::from(before))
}
