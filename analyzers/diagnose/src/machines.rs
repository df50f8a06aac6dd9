//! Where ranks ran. People drain machines, not ranks.

use std::collections::BTreeMap;

use marey_graph::{Job, Throttling, median};
use serde::Serialize;

use crate::faults::Fault;
use crate::findings::Cause;
use crate::peers::Peers;

const MOST_NAMED: usize = 3;

#[derive(Debug, Serialize)]
pub struct Gpu {
    pub rank: i32,
    pub host: Option<String>,
    pub index: i32,
    pub name: Option<String>,
    pub uuid: Option<String>,
    pub pci_address: Option<String>,
}

/// Those of a rank that a fault is about.
pub(crate) fn gpus(job: &Job, peers: &Peers, member: usize, fault: &Fault) -> Vec<Gpu> {
    let rank = &peers.ranks[member];
    let gpu = |index: i32| {
        let device = rank.process.devices.iter().find(|device| device.index == index).cloned().unwrap_or_default();
        let (name, uuid, pci_address) = (device.name, device.uuid, device.pci_address);
        Gpu { rank: rank.number, host: rank.process.host.clone(), index, name, uuid, pci_address }
    };
    job.parts[rank.steps[0].0].devices().into_iter().filter(|&index| fault.concerns(member, index)).map(gpu).collect()
}

/// `members` are indices into [`Peers::ranks`].
pub(crate) fn evidence(job: &Job, peers: &Peers, members: &[usize], fault: &Fault) -> Vec<String> {
    let cause = fault.cause();
    let mut by_host = BTreeMap::<&str, (usize, usize)>::new();
    for (index, rank) in peers.ranks.iter().enumerate() {
        if let Some(host) = rank.process.host.as_deref() {
            let (all, behind) = by_host.entry(host).or_default();
            (*all, *behind) = (*all + 1, *behind + usize::from(members.contains(&index)));
        }
    }
    let has_choice = by_host.len() > 1 && !matches!(cause, Cause::MoreWork | Cause::StageImbalance);
    let whole = by_host.iter().filter(|(_, (all, behind))| has_choice && *all > 1 && all == behind);
    let mut lines: Vec<_> = (whole.take(MOST_NAMED))
        .map(|(host, (all, _))| format!("all {all} ranks of host {host} are among them, so suspect the host itself"))
        .collect();
    let names_each = lines.is_empty() && cause != Cause::StageImbalance;

    let throttling = |rank: usize| job.parts[peers.ranks[rank].steps[0].0].throttling;
    for &member in members.iter().take(MOST_NAMED) {
        let rank = &peers.ranks[member];
        let gpu =
            gpus(job, peers, member, fault).into_iter().next().filter(|gpu| gpu.name.is_some() || gpu.host.is_some());
        let gpu = gpu.map(|Gpu { index, name, uuid, pci_address, .. }| {
            let details: Vec<_> = [name, pci_address.or(uuid)].into_iter().flatten().collect();
            if details.is_empty() { format!("GPU {index}") } else { format!("GPU {index} ({})", details.join(", ")) }
        });
        let host = rank.process.host.as_ref().filter(|_| by_host.len() > 1 || gpu.is_some());
        let place: Vec<_> = gpu.into_iter().chain(host.map(|host| format!("host {host}"))).collect();
        lines.extend(
            (names_each && !place.is_empty()).then(|| format!("rank {} runs on {}", rank.number, place.join(" of "))),
        );

        let Throttling { readings, throttled, reasons, clock_mhz, temperature_celsius } = throttling(member);
        let others = (0..peers.ranks.len()).filter(|other| !members.contains(other));
        let usual = median(others.filter_map(|other| throttling(other).clock_mhz));
        if let (Fault::Ranks(_), Cause::SlowDevice, Some(own), Some(usual)) = (fault, cause, clock_mhz, usual) {
            let mut line =
                format!("the clock of rank {}'s GPU is {own} MHz, against {usual} on the others", rank.number);
            line.extend(temperature_celsius.map(|degrees| format!(", at {degrees} C")));
            let causes = Throttling::REASONS.iter().filter(|(bits, _)| reasons & bits != 0).map(|&(_, text)| text);
            let causes = causes.collect::<Vec<_>>().join(" and ");
            line.extend(
                (throttled > 0).then(|| format!("; {causes} lowered it in {throttled} of {readings} readings")),
            );
            lines.push(line);
        }
    }
    lines
}
