//! `slow_link`: Transfers between some ranks take longer than between others, or than they did before. Check the
//! network cards, and whether NCCL has fallen back to sockets.
//!
//! ```diff
//! -os.environ["NCCL_IB_DISABLE"] = "1"
//! +os.environ["NCCL_IB_DISABLE"] = "0"
//! ```
//!
//! A link is slow if the same bytes take 1.5 times as long as between other ranks, or twice as long as in a stretch of
//! at least 4 other steps. marey needs the sizes of the transfers. Links that are all slow all the time leave nothing
//! to compare with, and show as `exposed_communication`. Gloo's transfers between ranks that are short of CPU are
//! compared only with steps in which those ranks were about as short of it.

use std::collections::BTreeMap;
use std::ops::Range;

use marey_format::internal::Nanos;
use marey_graph::{
    CollectiveIndex, Cost, Edits, Error, PeerIndex, Peers, PerStep, SteadyIndex, mean, mean_f64, median, quantile,
    query, ratio, share, ti_vec,
};
use marey_text::{bandwidth, bytes, numbered, time};

use crate::compare::{is_starved, thresholds};
use crate::model::{Persistence, sorted};
use crate::rules::context::Context;
use crate::rules::fault::{Description, Fault, Hardware, RankRule, how_often, since_when};

/// A slow transfer takes this many times as long as between other ranks, or as at another time.
const SLOWER_THAN_OTHERS: f64 = 1.5;
const SLOWER_THAN_BEFORE: f64 = 2.0;
/// Ranks are as short of CPU as before while they queue for one at most this many times as long.
const MOST_GROWTH_OF_QUEUEING: f64 = 1.5;
const FEWEST_TRANSFERS: usize = 4;
/// With this many steps on each side of a change, it is no whim of a busy host.
const STEPS_BEYOND_CHANCE: usize = 8;

pub(super) struct SlowLink;

impl RankRule for SlowLink {
    fn detect<'a>(&'a self, context: &'a Context) -> Option<Box<dyn Fault + 'a>> {
        Some(Box::new(SlowTransfers::find(context)?))
    }
}

/// Transfers of one kind should take equally long, whichever ranks they are between.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Kind<'a> {
    op: &'a str,
    bytes: i64,
    rank_count: usize,
    host_count: usize,
}

#[derive(Clone, Copy)]
struct Transfer {
    collective: CollectiveIndex,
    step: SteadyIndex,
    length: Nanos,
    /// It is made by the host's threads, and one of its ranks is short of CPU in this step.
    is_starved: bool,
    /// The longest that one of its ranks waits for a CPU in this step.
    queueing: Nanos,
}

/// The ranks of a collective, in order.
type Members = Vec<PeerIndex>;

/// Some slow transfers of one kind between one set of ranks.
struct SlowSeries<'a> {
    kind: Kind<'a>,
    members: Members,
    transfers: Vec<Transfer>,
    /// What each should have taken at most.
    limit: Nanos,
    reference: Reference,
}

/// Where the same transfers are quick.
#[derive(Clone, Copy)]
enum Reference {
    OtherRanks,
    /// It holds the number of steps on the shorter side of the change.
    OtherSteps(usize),
}

struct SlowTransfers<'a> {
    /// The one that loses most is the last. Never empty.
    series: Vec<SlowSeries<'a>>,
    /// What the members of the worst series lose, in all their series.
    lost: PerStep,
}

impl<'a> SlowTransfers<'a> {
    fn find(context: &'a Context) -> Option<Self> {
        let peers = context.peers;
        let mut series = Vec::new();
        for (kind, by_members) in transfers_by_kind(context) {
            let elsewhere =
                median(by_members.values().filter_map(|transfers| usual_length(transfers))).unwrap_or_default();
            for (members, transfers) in by_members {
                series.extend(slow_series(kind, members, transfers, elsewhere));
            }
        }
        series.sort_by_cached_key(|series| (series.excess(), series.members.clone()));

        let mut lost_by_members = BTreeMap::<Members, PerStep>::new();
        for SlowSeries { members, transfers, limit, .. } in &series {
            let lost = lost_by_members.entry(members.clone()).or_insert_with(|| ti_vec![Nanos(0); peers.step_count()]);
            for transfer in transfers {
                lost[transfer.step] += (transfer.length - *limit).max(Nanos(0));
            }
        }
        lost_by_members.retain(|_, lost| !steps_behind(peers, lost).is_empty());
        let lost = lost_by_members.get(&series.last()?.members)?.clone();
        series.retain(|series| lost_by_members.contains_key(&series.members));
        Some(Self { series, lost })
    }

    fn worst(&self) -> &SlowSeries<'a> {
        &self.series[self.series.len() - 1]
    }
}

impl SlowSeries<'_> {
    fn excess(&self) -> Nanos {
        self.transfers.iter().map(|transfer| transfer.length - self.limit).sum()
    }
}

/// The steady, matched transfers, each list in order of time.
fn transfers_by_kind<'a>(context: &'a Context) -> BTreeMap<Kind<'a>, BTreeMap<Members, Vec<Transfer>>> {
    let peers = context.peers;
    let mut by_kind = BTreeMap::<_, BTreeMap<_, Vec<Transfer>>>::new();
    for collective in query::collectives(context.job).filter(|collective| collective.is_matched) {
        let call = collective.first_call();
        let (Some(bytes), Some(step)) = (call.bytes, peers.step_numbered(collective.members[0].step)) else { continue };
        let members = sorted(collective.members.iter().filter_map(|member| peers.index_of(member.rank)));
        // A rank that is short of CPU is as slow to move bytes as to compute.
        let lacks_cpu = |&rank: &PeerIndex| context.lags_in(rank, Cost::RunQueue);
        if members.len() < 2 || (call.is_on_host() && members.iter().any(lacks_cpu)) {
            continue;
        }
        let host_count = sorted(members.iter().map(|&rank| &peers[rank].description.host)).len();
        let kind = Kind { op: collective.op(), bytes, rank_count: members.len(), host_count };
        let profiles = || members.iter().map(|&rank| peers[rank].profile(step));
        let transfer = Transfer {
            collective: collective.index,
            step,
            length: collective.transfer,
            is_starved: call.is_on_host() && profiles().any(is_starved),
            queueing: profiles().map(|profile| profile.costs[Cost::RunQueue]).max().unwrap_or_default(),
        };
        by_kind.entry(kind).or_default().entry(members).or_default().push(transfer);
    }
    for transfers in by_kind.values_mut().flat_map(BTreeMap::values_mut) {
        transfers.sort_by_key(|transfer| transfer.step);
    }
    by_kind
}

/// Of the transfers that had a CPU.
fn usual_length(transfers: &[Transfer]) -> Option<Nanos> {
    median(transfers.iter().filter(|transfer| !transfer.is_starved).map(|transfer| transfer.length))
}

/// `elsewhere` is the usual length of this kind, over all the sets of ranks that have it.
fn slow_series(kind: Kind, members: Members, mut transfers: Vec<Transfer>, elsewhere: Nanos) -> Option<SlowSeries> {
    // A lack of CPU slows transfers too, but it explains no change if it was the same before.
    let mut changed = slower_than_before(&transfers).filter(|changed| !changed.queues_longer);
    if changed.is_none() {
        transfers.retain(|transfer| !transfer.is_starved);
        changed = slower_than_before(&transfers);
    }
    if let Some(Changed { transfers, limit, reference, .. }) = changed {
        return Some(SlowSeries { kind, members, transfers, limit, reference });
    }
    if transfers.len() < FEWEST_TRANSFERS || ratio(usual_length(&transfers)?, elsewhere) < SLOWER_THAN_OTHERS {
        return None;
    }
    Some(SlowSeries { kind, members, transfers, limit: elsewhere, reference: Reference::OtherRanks })
}

/// The slow side of a change.
struct Changed {
    transfers: Vec<Transfer>,
    limit: Nanos,
    reference: Reference,
    /// Its ranks also wait longer for a CPU than on the quick side.
    queues_longer: bool,
}

fn slower_than_before(transfers: &[Transfer]) -> Option<Changed> {
    // Steps are compared whole, since a message that arrived before it was wanted takes no time on any link.
    let steps: Vec<_> = transfers.chunk_by(|a, b| a.step == b.step).collect();
    let means: Vec<_> = steps.iter().map(|step| mean(step.iter().map(|transfer| transfer.length))).collect();
    let Change { slow, quick } = clear_change(&means)?;
    let queueing = |side: &Range<usize>| median(steps[side.clone()].iter().map(|step| step[0].queueing));
    Some(Changed {
        queues_longer: queueing(&slow)? > share(queueing(&quick)?, MOST_GROWTH_OF_QUEUEING),
        limit: median(means[quick.clone()].iter().copied())?,
        reference: Reference::OtherSteps(slow.len().min(quick.len())),
        transfers: steps[slow].concat(),
    })
}

/// Positions in a series of lengths, on the two sides of a change.
struct Change {
    slow: Range<usize>,
    quick: Range<usize>,
}

/// `None` unless nearly all lengths at the start or at the end are far longer than nearly all the others.
fn clear_change(lengths: &[Nanos]) -> Option<Change> {
    let change = likeliest_change(lengths)?;
    let slow = &lengths[change.slow.clone()];
    let quick = &lengths[change.quick.clone()];
    let decile = |side: &[Nanos], tenths| quantile(side.iter().copied(), tenths, 10);
    let is_clear = slow.len().min(quick.len()) >= FEWEST_TRANSFERS
        && decile(slow, 1)? > decile(quick, 9)?
        && ratio(decile(slow, 5)?, decile(quick, 5)?) >= SLOWER_THAN_BEFORE;
    is_clear.then_some(change)
}

/// The change is where the running sum of the logarithms is furthest from its straight line.
fn likeliest_change(lengths: &[Nanos]) -> Option<Change> {
    let logarithms: Vec<_> = lengths.iter().map(|length| (length.0.max(1) as f64).ln()).collect();
    let level = mean_f64(logarithms.iter().copied());
    let mut sum = 0.0;
    let mut furthest = 0.0;
    let mut change = None;
    for (position, logarithm) in logarithms.iter().enumerate() {
        sum += logarithm - level;
        if sum.abs() > furthest {
            furthest = sum.abs();
            let early = 0..position + 1;
            let late = position + 1..lengths.len();
            change =
                Some(if sum > 0.0 { Change { slow: early, quick: late } } else { Change { slow: late, quick: early } });
        }
    }
    change
}

fn steps_behind(peers: &Peers, lost: &PerStep) -> Vec<SteadyIndex> {
    let least = share(peers.median_step, thresholds::BEHIND);
    lost.keys().filter(|&step| lost[step] >= least).collect()
}

impl Fault for SlowTransfers<'_> {
    fn cause(&self) -> &'static str {
        "slow_link"
    }

    /// A rank that is in every slow series is the likely end of the bad link. If there is none, all are named.
    fn ranks(&self) -> Vec<PeerIndex> {
        let mut in_all = self.worst().members.clone();
        in_all.retain(|rank| self.series.iter().all(|series| series.members.contains(rank)));
        if in_all.is_empty() { sorted(self.series.iter().flat_map(|series| series.members.clone())) } else { in_all }
    }

    fn least_gain(&self, peers: &Peers) -> f64 {
        match self.worst().reference {
            Reference::OtherSteps(STEPS_BEYOND_CHANCE..) => thresholds::EXACT,
            _ => thresholds::for_model_work(peers),
        }
    }

    fn fix(&self, _peers: &Peers, _chosen: &[PeerIndex], edits: &mut Edits) {
        for series in &self.series {
            edits.transfer_limits.extend(series.transfers.iter().map(|transfer| (transfer.collective, series.limit)));
        }
    }

    fn time_lost(&self, _peers: &Peers) -> &'static str {
        "on a slow link"
    }

    fn describe(&self, peers: &Peers) -> Result<Description, Error> {
        let behind = steps_behind(peers, &self.lost);
        let who = numbered("rank", &peers.numbers(self.ranks()));
        let length = time(mean(behind.iter().map(|&step| self.lost[step])));
        Ok(Description {
            claim: format!(
                "slow transfers cost {who} {length} {} beyond any waiting{}",
                how_often(peers, &behind),
                since_when(peers, &behind)
            ),
            remedy: "fixing the link",
            persistence: Persistence::judge(&behind, peers.step_count()),
            behind,
            evidence: vec![evidence(peers, self.worst())],
            advice: "Check the link between them: error counters and negotiated speed of the NICs or NVLinks, other \
                     traffic on the same switch, and whether NCCL has fallen back to sockets.",
            hardware: Hardware::MayBeAtFault,
        })
    }
}

fn evidence(peers: &Peers, series: &SlowSeries) -> String {
    let with_bandwidth = |length| format!("{} ({})", time(length), bandwidth(series.kind.bytes, length));
    let who = numbered("rank", &peers.numbers(series.members.iter().copied()));
    let own = with_bandwidth(mean(series.transfers.iter().map(|transfer| transfer.length)));
    let usual = with_bandwidth(series.limit);
    let reference = match series.reference {
        Reference::OtherRanks => "between other ranks",
        Reference::OtherSteps(_) => "in the other steps",
    };
    format!(
        "between {who}, {} of {} takes {own}, against {usual} {reference}",
        series.kind.op,
        bytes(series.kind.bytes)
    )
}

#[cfg(test)]
mod tests {
    use expect_test::expect;

    use crate::testing::{findings, on_gpus};

    #[test]
    fn a_pair_whose_transfers_are_slower_than_another_pairs_is_named() {
        let [quick, slow] = ["kernels 10 2, pair_reduce 2, sync", "kernels 10 2, pair_reduce 12, sync"]
            .map(|program| program.replace("sync", "all_reduce 1, wait, sync"));
        let expected = expect![[r#"
            slow_link: slow transfers cost ranks 2 and 3 10 ms a step beyond any waiting; fixing the link takes the average step from 33 to 23 ms
            - between ranks 2 and 3, all_reduce of 1.0 MB takes 12 ms (83 MB/s), against 2.0 ms (500 MB/s) between other ranks
            - behind in steps 1-10, of 10 steady steps
            - rank 2 runs on GPU 0 of host node
            - rank 3 runs on GPU 0 of host node"#]];
        expected.assert_eq(&findings(on_gpus(&[&quick, &quick, &slow, &slow])));
    }
}
