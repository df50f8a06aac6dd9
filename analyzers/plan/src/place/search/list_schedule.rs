//! A greedy start for the shortest latency.

use typed_index_collections::{TiVec, ti_vec};

use crate::base::{Score, Scored, Time, best_of};
use crate::place::problem::{Assignment, DeviceId, GroupId, NodeId, Problem, Tally};

/// Each group goes where its first node would finish soonest, among the devices that have room for it.
pub(super) fn list_schedule(problem: &Problem) -> Assignment {
    let mut chosen: TiVec<GroupId, Option<DeviceId>> = ti_vec![None; problem.groups.len()];
    let mut tallies: TiVec<DeviceId, Tally> = ti_vec![Tally::new(problem); problem.devices.len()];
    let mut progress = Progress {
        free_at: ti_vec![Time::ZERO; problem.devices.len()],
        finished: TiVec::with_capacity(problem.nodes.len()),
    };
    for (id, node) in problem.nodes.iter_enumerated() {
        let device = *chosen[node.group].get_or_insert_with(|| {
            let options = tallies.iter_mut_enumerated().map(|(device, tally)| {
                let excess = tally.excess_with(node.group, &problem.devices[device]);
                let end = progress.end_on(problem, id, device);
                Scored { score: Score { excess: excess.0, cost: end.0, energy: 0.0 }, state: device }
            });
            let device = best_of(options).expect("a problem has a device").state;
            tallies[device].add(node.group);
            device
        });
        let end = progress.end_on(problem, id, device);
        progress.free_at[device] = end;
        progress.finished.push(Finished { end, device });
    }
    chosen.into_iter().flatten().collect()
}

/// The schedule of the nodes so far.
struct Progress {
    free_at: TiVec<DeviceId, Time>,
    finished: TiVec<NodeId, Finished>,
}

struct Finished {
    end: Time,
    device: DeviceId,
}

impl Progress {
    /// When the next node would end on this device.
    fn end_on(&self, problem: &Problem, node: NodeId, here: DeviceId) -> Time {
        let device = &problem.devices[here];
        let mut start = self.free_at[here];
        for &input in &problem.inputs[node] {
            let tensor = &problem.tensors[input];
            let source = &self.finished[tensor.source];
            let mut arrival = source.end;
            if source.device != here {
                arrival += device.transfer_time(&problem.devices[source.device], tensor.size);
            }
            start = start.max(arrival);
        }
        start + device.run_time(problem.nodes[node].times)
    }
}
