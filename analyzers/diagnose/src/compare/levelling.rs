//! Edits that bring ranks level with each other.

use std::collections::BTreeMap;
use std::sync::Arc;

use marey_format::internal::Nanos;
use marey_graph::{
    Cost, Edits, OperatorTotal, Peer, PeerIndex, PeerStep, Peers, PerStep, SteadyIndex, StepProfile, mean, median,
    ratio,
};

use super::lags::Lag;
use crate::model::sorted;

/// Gives a rank these costs, one for each steady step.
pub(crate) fn set_cost(edits: &mut Edits, rank: &Peer, cost: Cost, targets: impl IntoIterator<Item = Nanos>) {
    for (&PeerStep { process, profile }, target) in rank.steps.iter().zip(targets) {
        edits.process(process).scale(profile.number, cost, ratio(target, profile.costs[cost]));
    }
}

/// Lowers a lagging rank's cost to the usual one, in each step in which it is higher.
pub(crate) fn remove_lag(edits: &mut Edits, peers: &Peers, lag: &Lag) {
    let lower = lag.own.iter().zip(&lag.usual).map(|(&own, &usual)| own.min(usual));
    set_cost(edits, &peers[lag.rank], lag.cost, lower);
    if lag.cost != peers.model_cost() || !lag.has_peers {
        return;
    }
    for &step in &lag.behind {
        let middle = |lengths: Vec<Nanos>| median(lengths).unwrap_or_default();
        if let Some(shape) = pool_phases(peers, &lag.references, step, middle) {
            reshape(edits, peers[lag.rank].steps[step], &shape);
        }
    }
}

/// Gives these ranks their mean work in each of these steps. Work cannot be removed, only shared.
pub(crate) fn spread_work(
    edits: &mut Edits,
    peers: &Peers,
    ranks: &[PeerIndex],
    steps: impl IntoIterator<Item = SteadyIndex>,
) {
    let cost = peers.model_cost();
    let mut work: Vec<PerStep> = ranks.iter().map(|&rank| peers[rank].costs(cost)).collect();
    for step in steps {
        let even = mean(work.iter().map(|own| own[step]));
        for own in &mut work {
            own[step] = even;
        }
        even_out_phases(edits, peers, ranks, step);
    }
    for (&rank, targets) in ranks.iter().zip(work) {
        set_cost(edits, &peers[rank], cost, targets);
    }
}

/// Equal totals are not enough: a rank that has more work before one collective holds up the others there.
pub(crate) fn even_out_phases(edits: &mut Edits, peers: &Peers, ranks: &[PeerIndex], step: SteadyIndex) {
    let Some(shape) = pool_phases(peers, ranks, step, mean) else { return };
    for &rank in ranks {
        reshape(edits, peers[rank].steps[step], &shape);
    }
}

/// Gives each kernel the mean length of its kind on these ranks. This is for traces in which a kernel is a whole pass
/// over one microbatch.
pub(crate) fn even_out_kernels(edits: &mut Edits, peers: &Peers, ranks: &[PeerIndex]) {
    let steps = || ranks.iter().flat_map(|&rank| &peers[rank].steps);
    let mut lengths = BTreeMap::new();
    for (name, total) in kernels_by_name(steps().map(|step| step.profile)) {
        lengths.insert(name, Nanos(total.time.0 / total.calls.max(1)));
    }
    for process in sorted(steps().map(|step| step.process)) {
        edits.process(process).kernel_lengths.clone_from(&lengths);
    }
}

pub(crate) fn kernels_by_name<'a>(
    profiles: impl Iterator<Item = &'a StepProfile>,
) -> BTreeMap<Arc<str>, OperatorTotal> {
    let mut totals = BTreeMap::<_, OperatorTotal>::new();
    for (name, total) in profiles.flat_map(|profile| &profile.kernels) {
        *totals.entry(name.clone()).or_default() += *total;
    }
    totals
}

/// For each phase of a step, one figure from these ranks' work in it. `None` unless they have the same phases.
fn pool_phases(
    peers: &Peers,
    ranks: &[PeerIndex],
    step: SteadyIndex,
    pool: fn(Vec<Nanos>) -> Nanos,
) -> Option<Vec<Nanos>> {
    let by_rank: Vec<_> = ranks.iter().map(|&rank| &peers[rank].profile(step).phases).collect();
    let count = by_rank.first()?.len();
    if by_rank.iter().any(|phases| phases.len() != count) {
        return None;
    }
    Some((0..count).map(|phase| pool(by_rank.iter().map(|phases| phases[phase]).collect())).collect())
}

/// Divides a rank's work in a step between its phases in the proportions of `shape`, and keeps its total.
fn reshape(edits: &mut Edits, PeerStep { process, profile }: PeerStep, shape: &[Nanos]) {
    let phases = || shape.iter().copied().zip(profile.phases.iter().copied());
    // A phase in which the rank has no work has no place for any.
    let possible = phases().filter(|&(_, own)| own > Nanos(0)).map(|(wanted, _)| wanted).sum();
    if shape.len() != profile.phases.len() || possible <= Nanos(0) {
        return;
    }
    let to_own_total = ratio(profile.phases.iter().copied().sum(), possible);
    let factors = phases().map(|(wanted, own)| ratio(wanted, own) * to_own_total);
    edits.process(process).phase_factors.insert(profile.number, factors.collect());
}
