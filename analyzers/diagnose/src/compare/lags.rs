//! Ranks that spend more on one cost than their peers do. Whether that slows the job is for the replay to say.

use std::collections::BTreeMap;

use marey_format::internal::Nanos;
use marey_graph::{Cost, PeerIndex, Peers, PerStep, SteadyIndex, StepProfile, mean, quantile, ratio, share};
use marey_text::{numbered, time};

use super::excess::Excess;
use super::starvation::is_starved;
use super::thresholds;
use super::work::{Explanation, WorkComparison};

/// A hypervisor or the GIL can stall any rank, but not for this share of the median step, nor in nearly every step.
const LONG_STALL: f64 = 0.25;
/// However short the steps, a rank is not behind by less than this.
const LEAST_EXCESS: Nanos = Nanos(500_000);

/// One rank that spends more on one cost.
pub(crate) struct Lag {
    pub rank: PeerIndex,
    pub cost: Cost,
    pub own: PerStep,
    /// The median of the references, or if there are none the cost of a quick rank.
    pub usual: PerStep,
    /// The steps in which it is behind.
    pub behind: Vec<SteadyIndex>,
    /// The ranks that it was compared with.
    pub references: Vec<PeerIndex>,
    /// The references are its peers, and not other stages of its pipeline.
    pub has_peers: bool,
    /// The share of a step that fixing it must gain.
    pub least_gain: f64,
    /// Its operators beside a reference's. This is set for [`Cost::Cpu`] and [`Cost::Device`].
    pub work: Option<WorkComparison>,
    pub explanation: Explanation,
}

impl Lag {
    /// The total over the steps in which the rank is behind.
    pub(crate) fn excess(&self) -> Nanos {
        self.behind.iter().map(|&step| self.own[step] - self.usual[step]).sum()
    }

    /// Such as `rank 1: 51 ms loading data, against 1.0 ms on rank 0`, where `activity` is `loading data`.
    pub(crate) fn in_words(&self, peers: &Peers, activity: &str) -> String {
        let own = time(mean(self.behind.iter().map(|&step| self.own[step])));
        let usual = time(mean(self.behind.iter().map(|&step| self.usual[step])));
        let references = peers.numbers(self.references.iter().copied());
        let whom = if references.is_empty() {
            "the quickest rank".to_owned()
        } else if self.has_peers {
            numbered("rank", &references)
        } else {
            format!("{}, whose work differs", numbered("rank", &references))
        };
        format!("rank {}: {own} {activity}, against {usual} on {whom}", peers[self.rank].number)
    }
}

/// What a rank does while it spends time on a cost. It ends a sentence such as `rank 1 spends 5 ms`.
pub(crate) fn spent_on(cost: Cost) -> &'static str {
    match cost {
        Cost::Cpu => "working",
        Cost::DataLoading => "loading data",
        Cost::Gc => "collecting garbage",
        Cost::Stall => "stalled off the CPU",
        Cost::RunQueue => "queueing for a CPU",
        Cost::Device => "in kernels",
    }
}

/// The span that holds most of the steps' longest stalls. Its name is empty if they are in no span.
pub(crate) fn usual_stall_span<'a>(peers: &Peers<'a>, lag: &Lag) -> Option<&'a str> {
    let mut by_span = BTreeMap::<&str, Nanos>::new();
    for &step in &lag.behind {
        if let Some(stall) = &peers[lag.rank].profile(step).longest_stall {
            *by_span.entry(&stall.span).or_default() += stall.length;
        }
    }
    let (span, _) = by_span.into_iter().max_by_key(|&(_, length)| length)?;
    Some(span)
}

pub(crate) fn find_lags(peers: &Peers) -> Vec<Lag> {
    let mut lags = Vec::new();
    for cost in Cost::ALL {
        for class in peers.classes.iter().filter(|class| class.len() > 1) {
            lags.extend(lags_among(peers, class, cost, true));
        }
        lags.extend(lags_of_lone_stages(peers, cost));
    }
    drop_stalls_from_queueing(&mut lags);
    lags
}

/// Stages differ in their work, but none needs to pause more than the others, or to be slower at the same operators.
fn lags_of_lone_stages(peers: &Peers, cost: Cost) -> Vec<Lag> {
    if peers.ranks.len() < 2 || peers.classes.iter().all(|class| class.len() > 1) {
        return Vec::new();
    }
    let mut lags = lags_among(peers, &peers.all(), cost, false);
    lags.retain(|lag| {
        let is_comparable = match &lag.work {
            Some(work) => work.has_sizes() && lag.explanation == Explanation::SlowerAtSameWork,
            None => cost != Cost::RunQueue || !may_be_the_stages_own_queueing(peers, lag),
        };
        is_comparable && peers.class_of(lag.rank).len() == 1
    });
    lags
}

/// Stages that share cores queue for each other, and how long depends on how their turns in the schedule overlap.
fn may_be_the_stages_own_queueing(peers: &Peers, lag: &Lag) -> bool {
    let queues = |&rank: &PeerIndex| peers.steps().filter(|&step| is_starved(peers[rank].profile(step))).count();
    lag.references.iter().all(|rank| queues(rank) * 2 > peers.step_count())
        && lag.excess() < share(peers.mean_step, 2.0 * thresholds::NOISY * peers.step_count() as f64)
}

/// A rank that is short of CPU also sleeps, for locks whose holders are queueing too.
fn drop_stalls_from_queueing(lags: &mut Vec<Lag>) {
    let queueing = lags.iter().filter(|lag| lag.cost == Cost::RunQueue);
    let queued: Vec<(PeerIndex, Nanos)> = queueing.map(|lag| (lag.rank, lag.excess())).collect();
    let is_explained =
        |stall: &Lag| queued.iter().any(|&(rank, queued)| rank == stall.rank && stall.excess() < Nanos(queued.0 / 2));
    lags.retain(|lag| lag.cost != Cost::Stall || !is_explained(lag));
}

/// What ranks are compared by. A late rank's own Gloo threads compete with it for the CPU, so only the rest of its time
/// in the run queue is evidence of a neighbour.
fn measure(profile: &StepProfile, cost: Cost) -> Nanos {
    if cost == Cost::RunQueue { profile.foreign_queue } else { profile.costs[cost] }
}

fn least_excess(peers: &Peers) -> Nanos {
    share(peers.median_step, thresholds::BEHIND).max(LEAST_EXCESS)
}

fn lower_quartile(values: impl Iterator<Item = Nanos>) -> Nanos {
    quantile(values, 1, 4).unwrap_or_default()
}

fn lags_among(peers: &Peers, ranks: &[PeerIndex], cost: Cost, has_peers: bool) -> Vec<Lag> {
    let measured: Vec<PerStep> = ranks.iter().map(|&rank| peers[rank].per_step(|step| measure(step, cost))).collect();

    // Most ranks may be at fault, so the first comparison is with the lower quartile.
    let floor: PerStep = peers.steps().map(|step| lower_quartile(measured.iter().map(|own| own[step]))).collect();
    let mean_floor = lower_quartile(measured.iter().map(|own| mean(own.iter().copied())));
    let mut candidates = Vec::new();
    let mut references = Vec::new();
    for (&rank, own) in ranks.iter().zip(&measured) {
        let above_floor = match cost {
            Cost::DataLoading | Cost::Gc | Cost::Stall => Excess::new(own, &floor, least_excess(peers)).recurring(),
            Cost::Cpu | Cost::RunQueue | Cost::Device => mean(own.iter().copied()) - mean_floor,
        };
        if above_floor >= share(peers.mean_step, thresholds::EXACT) {
            candidates.push((rank, own));
        } else {
            references.push(rank);
        }
    }

    // Pauses that move between ranks leave nobody to compare with but whoever was quickest in each step.
    let mut baseline = Baseline { cost, has_peers, measured: floor.clone(), usual: floor, references };
    if !baseline.references.is_empty() {
        baseline.measured = peers.step_medians(&baseline.references, |step| measure(step, cost));
        baseline.usual = peers.step_medians(&baseline.references, |step| step.costs[cost]);
    }
    candidates.into_iter().filter_map(|(rank, own)| baseline.judge(peers, rank, own)).collect()
}

/// The ranks that do not stand out in one cost.
struct Baseline {
    cost: Cost,
    references: Vec<PeerIndex>,
    has_peers: bool,
    /// By [`measure`].
    measured: PerStep,
    /// By the whole cost.
    usual: PerStep,
}

impl Baseline {
    /// `None` if the rank's excess may be chance.
    fn judge(&self, peers: &Peers, rank: PeerIndex, measured: &PerStep) -> Option<Lag> {
        let cost = self.cost;
        let excess = Excess::new(measured, &self.expected_of(peers, rank), least_excess(peers));
        let mut work = None;
        if matches!(cost, Cost::Cpu | Cost::Device) {
            work = Some(WorkComparison::against_references(peers, rank, &self.references, &excess.behind, cost));
        }
        let explanation = match work.as_ref().map(WorkComparison::explanation) {
            Some(Explanation::OutsideOperators) => Explanation::OutsideOperators,
            Some(explanation) if cost == peers.model_cost() => explanation,
            // Larger inputs cost a host nothing, and its speed says nothing of the device that it feeds.
            _ => Explanation::Unclear,
        };

        let least_gain = self.least_gain(peers, &excess, explanation);
        let needed = if self.references.is_empty() { thresholds::EXACT } else { least_gain };
        let may_go_both_ways = matches!(cost, Cost::DataLoading | Cost::Gc);
        if excess.recurring() < share(peers.mean_step, needed) || !(may_go_both_ways || excess.is_one_sided()) {
            return None;
        }
        Some(Lag {
            rank,
            cost,
            own: peers[rank].costs(cost),
            usual: self.usual.clone(),
            behind: excess.behind,
            references: self.references.clone(),
            has_peers: self.has_peers,
            least_gain,
            work,
            explanation,
        })
    }

    /// Where all ranks share their cores, one that runs for longer also queues for longer. That is a sign of its work
    /// or of a slow core, and not of a neighbour.
    fn expected_of(&self, peers: &Peers, rank: PeerIndex) -> PerStep {
        if self.cost != Cost::RunQueue || self.references.is_empty() {
            return self.measured.clone();
        }
        let own_work = mean(peers[rank].costs(Cost::Cpu));
        let usual_work = mean(peers.step_medians(&self.references, |step| step.costs[Cost::Cpu]));
        let factor = ratio(own_work, usual_work).max(1.0);
        self.measured.iter().map(|&queued| share(queued, factor)).collect()
    }

    fn least_gain(&self, peers: &Peers, excess: &Excess, explanation: Explanation) -> f64 {
        let is_exact = match self.cost {
            Cost::DataLoading | Cost::Gc | Cost::Device => true,
            Cost::Stall => {
                excess.is_in_nearly_every_step() || excess.usual_size() >= share(peers.median_step, LONG_STALL)
            }
            Cost::Cpu | Cost::RunQueue => explanation == Explanation::LargerInputs,
        };
        if is_exact && self.has_peers && !self.references.is_empty() {
            thresholds::EXACT
        } else if self.cost == Cost::Cpu {
            thresholds::CPU_SPEED
        } else {
            thresholds::NOISY
        }
    }
}
