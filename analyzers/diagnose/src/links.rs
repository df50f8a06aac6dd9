//! Ranks whose transfers take longer than the same transfers take between other ranks, or took at another time.
//!
//! Links that are all slow all the time leave nothing to compare with. They show as exposed communication.

use std::collections::BTreeMap;

use marey_format::internal::Nanos;
use marey_graph::{Cost, Job, median};
use marey_text::{bandwidth, bytes, numbered, time};

use crate::findings::{Description, Persistence, sorted};
use crate::peers::Peers;
use crate::starvation::is_starved;
use crate::suspects::Suspect;
use crate::{mean, ratio, share};

/// How many times as long as elsewhere, and as at another time.
const SLOWER_THAN_OTHERS: f64 = 1.5;
const SLOWER_THAN_BEFORE: f64 = 2.0;
const FEWEST_TRANSFERS: usize = 4;
/// With this many steps on each side of a change, it is no whim of a busy host.
const STEPS_BEYOND_CHANCE: usize = 8;
/// A step counts as behind if it loses this share.
const BEHIND: f64 = 0.05;

pub(crate) struct SlowLinks {
    pub ranks: Vec<usize>,
    /// For each slow communication, what it should have taken.
    pub limits: Vec<(usize, Nanos)>,
    /// By steady step, on the ranks that lose most.
    lost: Vec<Nanos>,
    evidence: String,
    pub is_beyond_chance: bool,
}

/// The communication, its steady step and its length.
type Transfer = (usize, usize, Nanos);

/// The transfers of one operation and size between one set of ranks.
#[derive(Default)]
struct Series {
    /// In order of time.
    transfers: Vec<Transfer>,
}

impl Series {
    fn usual(&self) -> Nanos {
        median(self.transfers.iter().map(|it| it.2)).unwrap_or_default()
    }

    /// The steps at its start or its end in which it nearly always takes far longer than in nearly all the others.
    /// Steps are compared whole, since a message that arrived before it was wanted takes no time on any link.
    fn slow_stretch(&self) -> Option<Stretch<'_>> {
        let steps: Vec<_> = self.transfers.chunk_by(|a, b| a.1 == b.1).collect();
        let means: Vec<_> = steps.iter().map(|step| mean(step.iter().map(|it| it.2))).collect();
        // The change is where the running sum of the logarithms is furthest from its straight line.
        let logs: Vec<_> = means.iter().map(|it| (it.0.max(1) as f64).ln()).collect();
        let (level, mut sum, mut furthest, mut best) = (logs.iter().sum::<f64>() / logs.len() as f64, 0.0, 0.0, None);
        for (index, log) in logs.iter().enumerate() {
            sum += log - level;
            if sum.abs() > furthest {
                (furthest, best) = (sum.abs(), Some((index + 1, sum > 0.0)));
            }
        }
        let (at, starts_slow) = best?;
        let (early, late) = self.transfers.split_at(steps[..at].iter().map(|step| step.len()).sum());
        let (transfers, slow, quick) =
            if starts_slow { (early, &means[..at], &means[at..]) } else { (late, &means[at..], &means[..at]) };
        let quantile =
            |side: &[Nanos], tenths: usize| *side.to_vec().select_nth_unstable((side.len() - 1) * tenths / 10).1;
        let fewest = slow.len().min(quick.len());
        let is_clear = fewest >= FEWEST_TRANSFERS
            && quantile(slow, 1) > quantile(quick, 9)
            && ratio(quantile(slow, 5), quantile(quick, 5)) >= SLOWER_THAN_BEFORE;
        is_clear.then(|| Stretch { transfers, limit: quantile(quick, 5), is_long: fewest >= STEPS_BEYOND_CHANCE })
    }
}

struct Stretch<'a> {
    transfers: &'a [Transfer],
    /// What each should have taken at most.
    limit: Nanos,
    is_long: bool,
}

impl SlowLinks {
    pub(crate) fn find(job: &Job, peers: &Peers, suspects: &[Suspect]) -> Option<Self> {
        let steps = peers.ranks[0].steps.len();
        // A rank that is short of CPU is as slow to move bytes as to compute.
        let is_contended = |rank: &usize| suspects.iter().any(|it| it.rank == *rank && it.cost == Cost::RunQueue);
        let mut alike = BTreeMap::<_, BTreeMap<Vec<usize>, Series>>::new();
        for (index, communication) in job.communications().enumerate() {
            let (first, members) = (&communication.members[0], &communication.members);
            let ranks = sorted(members.iter().filter_map(|member| peers.index_of(member.rank)));
            let (Some(size), Some(step)) = (first.call.bytes, peers.step_index(first.step)) else { continue };
            let lacks_cpu = |rank: &usize| is_contended(rank) || is_starved(peers.ranks[*rank].steps[step].1);
            let is_slowed_by_hosts = first.call.device.is_none() && ranks.iter().any(lacks_cpu);
            if communication.is_matched && ranks.len() > 1 && !is_slowed_by_hosts {
                let hosts = sorted(ranks.iter().map(|&rank| &peers.ranks[rank].process.host)).len();
                let op = if first.call.pattern.is_message() { "send" } else { &*first.call.op };
                let series = alike.entry((op, size, ranks.len(), hosts)).or_default().entry(ranks).or_default();
                series.transfers.push((index, step, communication.transfer));
            }
        }

        let (mut slow, mut limits, mut worst) = (BTreeMap::<&[usize], Vec<Nanos>>::new(), Vec::new(), None);
        alike.values_mut().flat_map(BTreeMap::values_mut).for_each(|series| series.transfers.sort_by_key(|it| it.1));
        for (&(op, size, ..), by_ranks) in &alike {
            let elsewhere = median(by_ranks.values().map(Series::usual)).unwrap_or_default();
            for (ranks, series) in by_ranks.iter().filter(|(_, series)| series.transfers.len() >= FEWEST_TRANSFERS) {
                let (Stretch { transfers, limit, is_long }, against) = match series.slow_stretch() {
                    Some(stretch) => (stretch, "in the other steps"),
                    None if ratio(series.usual(), elsewhere) >= SLOWER_THAN_OTHERS => (
                        Stretch { transfers: &series.transfers, limit: elsewhere, is_long: false },
                        "between other ranks",
                    ),
                    None => continue,
                };
                let lost = slow.entry(ranks).or_insert_with(|| vec![Nanos(0); steps]);
                transfers.iter().for_each(|&(_, step, length)| lost[step] += (length - limit).max(Nanos(0)));
                limits.extend(transfers.iter().map(|&(index, ..)| (ranks, index, limit)));
                let (own, total) =
                    (mean(transfers.iter().map(|it| it.2)), transfers.iter().map(|it| it.2 - limit).sum::<Nanos>());
                worst = worst.max(Some((total, ranks, op, size, own, limit, against, is_long)));
            }
        }
        let least = share(peers.median_step, BEHIND);
        slow.retain(|_, lost| lost.iter().any(|&lost| lost >= least));
        let (_, between, op, size, own, limit, against, is_beyond_chance) = worst?;
        let numbers: Vec<_> = between.iter().map(|&rank| peers.ranks[rank].number).collect();
        let [own, usual] = [own, limit].map(|length| format!("{} ({})", time(length), bandwidth(size, length)));
        // A rank in every slow set is the likely end of the bad link.
        let common = between.iter().copied().filter(|rank| slow.keys().all(|ranks| ranks.contains(rank)));
        let common = Some(common.collect::<Vec<_>>()).filter(|common| !common.is_empty());
        Some(Self {
            is_beyond_chance,
            lost: slow.get(&between[..])?.clone(),
            ranks: common.unwrap_or_else(|| sorted(slow.keys().flat_map(|ranks| ranks.iter().copied()))),
            limits: limits
                .into_iter()
                .filter(|it| slow.contains_key(&it.0[..]))
                .map(|(_, index, limit)| (index, limit))
                .collect(),
            evidence: format!(
                "between {}, {op} of {} takes {own}, against {usual} {against}",
                numbered("rank", &numbers),
                bytes(size)
            ),
        })
    }

    pub(crate) fn describe(&self, peers: &Peers) -> Description {
        let least = share(peers.median_step, BEHIND);
        let behind: Vec<_> = (0..self.lost.len()).filter(|&step| self.lost[step] >= least).collect();
        let numbers: Vec<_> = self.ranks.iter().map(|&rank| peers.ranks[rank].number).collect();
        let (lag, persistence) =
            (mean(behind.iter().map(|&step| self.lost[step])), Persistence::of(&behind, self.lost.len()));
        Description {
            claim: format!(
                "slow transfers cost {} {} {} beyond any waiting",
                numbered("rank", &numbers),
                time(lag),
                crate::evidence::how_often(peers, &behind)
            ),
            remedy: "fixing the link",
            behind,
            persistence,
            evidence: vec![self.evidence.clone()],
            advice: "Check the link between them: error counters and negotiated speed of the NICs or NVLinks, other \
                     traffic on the same switch, and whether NCCL has fallen back to sockets.",
        }
    }
}
