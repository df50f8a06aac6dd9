//! The hosts and GPUs that a fault's ranks run on. People drain machines, not ranks.

use std::collections::BTreeMap;

use marey_graph::{PeerIndex, Peers, Throttling, median};

use crate::model::{Gpu, sorted};
use crate::rules::{Fault, Hardware};

const MOST_NAMED: usize = 3;

/// Those of a rank's GPUs that the fault is about.
pub(super) fn gpus(peers: &Peers, fault: &dyn Fault, rank: PeerIndex) -> Vec<Gpu> {
    let description = peers[rank].description;
    let mut gpus = Vec::new();
    for &index in &peers.job.process(peers[rank].first_process()).devices {
        if fault.is_on_device(rank, index) {
            let device = description.devices.iter().find(|device| device.index == index).cloned().unwrap_or_default();
            gpus.push(Gpu {
                rank: peers[rank].number,
                host: description.host.clone(),
                index,
                name: device.name,
                uuid: device.uuid,
                pci_address: device.pci_address,
            });
        }
    }
    gpus
}

pub(super) fn evidence(peers: &Peers, fault: &dyn Fault, hardware: Hardware) -> Vec<String> {
    let ranks = sorted(fault.ranks());
    let mut ranks_by_host = BTreeMap::<&str, Vec<PeerIndex>>::new();
    for (index, rank) in peers.ranks.iter_enumerated() {
        if let Some(host) = &rank.description.host {
            ranks_by_host.entry(host).or_default().push(index);
        }
    }
    let has_several_hosts = ranks_by_host.len() > 1;

    let mut lines = Vec::new();
    if has_several_hosts && hardware >= Hardware::MayBeAtFault {
        let is_whole = |on_host: &[PeerIndex]| on_host.len() > 1 && on_host.iter().all(|rank| ranks.contains(rank));
        for (host, on_host) in ranks_by_host.iter().filter(|(_, on_host)| is_whole(on_host)).take(MOST_NAMED) {
            lines
                .push(format!("all {} ranks of host {host} are among them, so suspect the host itself", on_host.len()));
        }
    }
    let locates_each = lines.is_empty() && hardware >= Hardware::LocatesRanks;
    for &rank in ranks.iter().take(MOST_NAMED) {
        if locates_each && let Some(place) = place(peers, fault, rank, has_several_hosts) {
            lines.push(format!("rank {} runs on {place}", peers[rank].number));
        }
        if hardware >= Hardware::MayBeThrottled {
            lines.extend(clock_against_others(peers, rank, &ranks));
        }
    }
    lines
}

/// Such as `GPU 2 (H100, 0000:3b:00.0) of host node7`. `None` if that would tell the user nothing.
fn place(peers: &Peers, fault: &dyn Fault, rank: PeerIndex, has_several_hosts: bool) -> Option<String> {
    let host = peers[rank].description.host.as_ref();
    let gpu = gpus(peers, fault, rank).into_iter().next().filter(|gpu| gpu.name.is_some() || host.is_some());
    match (gpu.map(gpu_in_words), host) {
        (Some(gpu), Some(host)) => Some(format!("{gpu} of host {host}")),
        (Some(gpu), None) => Some(gpu),
        (None, Some(host)) if has_several_hosts => Some(format!("host {host}")),
        (None, _) => None,
    }
}

fn gpu_in_words(gpu: Gpu) -> String {
    let details: Vec<_> = [gpu.name, gpu.pci_address.or(gpu.uuid)].into_iter().flatten().collect();
    if details.is_empty() {
        format!("GPU {}", gpu.index)
    } else {
        format!("GPU {} ({})", gpu.index, details.join(", "))
    }
}

fn throttling(peers: &Peers, rank: PeerIndex) -> Throttling {
    peers.job.process(peers[rank].first_process()).throttling
}

/// `None` if the clocks were not sampled.
fn clock_against_others(peers: &Peers, rank: PeerIndex, slow_ranks: &[PeerIndex]) -> Option<String> {
    let own = throttling(peers, rank);
    let others = peers.ranks.keys().filter(|other| !slow_ranks.contains(other));
    let usual = median(others.filter_map(|other| throttling(peers, other).clock_mhz))?;
    let number = peers[rank].number;
    let mut line = format!("the clock of rank {number}'s GPU is {} MHz, against {usual} on the others", own.clock_mhz?);
    if let Some(degrees) = own.temperature_celsius {
        line += &format!(", at {degrees} C");
    }
    if own.throttled > 0 {
        let seen = Throttling::REASONS.iter().filter(|(bits, _)| own.reasons & bits != 0);
        let reasons: Vec<_> = seen.map(|&(_, reason)| reason).collect();
        line += &format!("; {} lowered it in {} of {} readings", reasons.join(" and "), own.throttled, own.readings);
    }
    Some(line)
}
