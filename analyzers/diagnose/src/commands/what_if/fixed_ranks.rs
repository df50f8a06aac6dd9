//! The edits for `--fix-rank`.

use marey_format::internal::{WarningKind, Warnings};
use marey_graph::{Cost, Edits, PeerIndex, Peers, RankNumber, mean, ratio, share};

use crate::compare::levelling;
use crate::model::{Error, sorted};
use crate::rules::{Context, find_faults};

/// Removes every fault that the rules find on these ranks. It gives a line of text for each thing that it changes.
pub(super) fn fix_ranks(
    context: &Context,
    numbers: &[i32],
    edits: &mut Edits,
    warnings: &mut Warnings,
) -> Result<Vec<String>, Error> {
    let peers = context.peers;
    let mut fixed = Vec::new();
    for number in sorted(numbers.iter().copied().map(RankNumber)) {
        fixed.push(peers.index_of(number).ok_or(Error::NothingToFix(number))?);
    }
    if fixed.is_empty() {
        return Ok(Vec::new());
    }
    let faults = find_faults(context);
    for fault in &faults {
        let mut chosen = fault.ranks();
        chosen.retain(|rank| fixed.contains(rank));
        if !chosen.is_empty() {
            fault.fix(peers, &chosen, edits);
        }
    }

    let is_sound = |peer: &PeerIndex| !fixed.contains(peer) && context.lags().iter().all(|lag| lag.rank != *peer);
    let mut lines = Vec::new();
    for &rank in &fixed {
        let number = peers[rank].number;
        let own_faults: Vec<_> = faults.iter().filter(|fault| fault.ranks().contains(&rank)).collect();
        for fault in &own_faults {
            // `more` belongs after an amount, and this sentence has none.
            lines.push(format!(
                "rank {number} no longer loses time {}",
                fault.time_lost(peers).trim_start_matches("more ")
            ));
        }
        if !own_faults.is_empty() {
            continue;
        }
        let references: Vec<_> = peers.class_of(rank).iter().copied().filter(is_sound).collect();
        if references.is_empty() {
            let text = format!("rank {number} shows no fault and has no sound peer to match, so it is left as it is");
            warnings.add(WarningKind::Other, text);
        } else {
            match_references(edits, peers, rank, &references);
            lines.push(format!("rank {number} shows no fault, and only gives up what it costs beyond its peers"));
        }
    }
    Ok(lines)
}

/// Each cost gets one factor for all steps, since taking the lower cost in each step would count chance as a gain.
fn match_references(edits: &mut Edits, peers: &Peers, rank: PeerIndex, references: &[PeerIndex]) {
    for cost in [Cost::Cpu, Cost::DataLoading, Cost::Gc, Cost::Stall, Cost::Device] {
        let own = peers[rank].costs(cost);
        let usual = peers.step_medians(references, |step| step.costs[cost]);
        let factor = ratio(mean(usual), mean(own.iter().copied()));
        if factor < 1.0 {
            levelling::set_cost(edits, &peers[rank], cost, own.into_iter().map(|length| share(length, factor)));
        }
    }
}
