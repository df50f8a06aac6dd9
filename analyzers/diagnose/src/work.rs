//! Why a rank works longer than its peers, from the operators of its `full` steps.

use std::collections::BTreeMap;
use std::sync::Arc;

use marey_format::internal::Nanos;
use marey_graph::{Cost, OperatorTotal, StepProfile};
use marey_text::{percent, time};

use crate::findings::Cause;
use crate::peers::Peers;
use crate::ratio;
use crate::suspects::FEWEST_STEPS;

/// Inputs within this ratio of each other are the same size.
const SAME_SIZE: f64 = 1.02;

/// A device is slow by much the same factor in every step. Inputs that differ are not so regular.
const STEADY_FACTOR: f64 = 1.15;

/// An operator stands alone if it takes this many times as long as on the peer, though it is at most this share of the
/// peer's work, and accounts for this share of the excess. A slow device would slow the largest operators too.
const LONE_FACTOR: f64 = 3.0;
const LONE_SIZE: f64 = 0.25;
const LONE_SHARE: f64 = 0.8;

/// One rank against another, summed over steps that have operators.
pub(crate) struct WorkComparison {
    peer: String,
    cost: Cost,
    /// For each step, the rank's work over the peer's.
    factors: Vec<f64>,
    /// Here and below, the rank's and then the peer's.
    work: [Nanos; 2],
    operators: BTreeMap<Arc<str>, [OperatorTotal; 2]>,
}

impl WorkComparison {
    /// Against the middling one of its references, in the steps in which it is behind.
    pub(crate) fn against_peers(
        peers: &Peers,
        rank: usize,
        references: &[usize],
        behind: &[usize],
        cost: Cost,
    ) -> Self {
        let mut references = references.to_vec();
        references.sort_by_cached_key(|&peer| {
            peers.ranks[peer].each_step(|step| step.costs[cost]).into_iter().sum::<Nanos>()
        });
        let Some(&peer) = references.get(references.len() / 2) else { return Self::of([], cost, String::new()) };
        let pairs = behind.iter().map(|&step| [rank, peer].map(|rank| peers.ranks[rank].steps[step].1));
        Self::of(pairs, cost, format!("rank {}", peers.ranks[peer].number))
    }

    pub(crate) fn of<'a>(pairs: impl IntoIterator<Item = [&'a StepProfile; 2]>, cost: Cost, peer: String) -> Self {
        let mut comparison =
            Self { peer, cost, factors: Vec::new(), work: Default::default(), operators: BTreeMap::new() };
        let totals =
            |profile: &'a StepProfile| if cost == Cost::Device { &profile.kernels } else { &profile.operators };
        for pair in pairs.into_iter().filter(|pair| pair.iter().all(|&profile| !totals(profile).is_empty())) {
            comparison.factors.push(ratio(pair[0].costs[cost], pair[1].costs[cost]));
            for (side, profile) in pair.into_iter().enumerate() {
                comparison.work[side] += profile.costs[cost];
                // An operator's span includes its time in the run queue, which is a cost of its own.
                let queued = if cost == Cost::Work { profile.costs[Cost::RunQueue] } else { Nanos(0) };
                let running = ratio(profile.costs[cost], profile.costs[cost] + queued);
                for (name, total) in totals(profile) {
                    let total = OperatorTotal { time: crate::share(total.time, running), ..*total };
                    comparison.operators.entry(name.clone()).or_default()[side] += total;
                }
            }
        }
        comparison
    }

    pub(crate) fn has_sizes(&self) -> bool {
        self.operators.values().any(|[own, _]| own.input_elements > 0)
    }

    /// What is left to go by where kernels have no sizes.
    fn is_steadily_slower(&self) -> bool {
        if self.cost != Cost::Device || self.has_sizes() {
            return false;
        }
        let mut factors = self.factors.clone();
        factors.sort_by(f64::total_cmp);
        let outliers = factors.len() / 10;
        factors.len() >= FEWEST_STEPS && factors[factors.len() - 1 - outliers] <= factors[outliers] * STEADY_FACTOR
    }

    /// The one operator that is far slower than on the peer, while the others are not.
    pub(crate) fn lone_operator(&self) -> Option<&str> {
        let (name, &[own, peer]) = self.operators.iter().max_by_key(|(_, [own, peer])| own.time - peer.time)?;
        let stands_alone = peer.calls > 0
            && !is_larger(&[own, peer])
            && ratio(own.time, peer.time) >= LONE_FACTOR
            && ratio(peer.time, self.work[1]) <= LONE_SIZE
            && ratio(own.time - peer.time, self.work[0] - self.work[1]) >= LONE_SHARE;
        stands_alone.then_some(name)
    }

    pub(crate) fn cause(&self) -> Cause {
        let excess = self.work[0] - self.work[1];
        if excess <= Nanos(0) {
            return Cause::Unknown;
        }
        let explains = |[own, peer]: [Nanos; 2]| ratio(own - peer, excess) >= 0.5;
        if explains(self.time_in(is_larger)) {
            Cause::MoreWork
        } else if self.lone_operator().is_some() {
            Cause::SlowOperator
        } else if explains(self.time_in(is_same_size)) || self.is_steadily_slower() {
            Cause::SlowDevice
        } else if self.cost == Cost::Work && explains(self.time_outside()) {
            Cause::HostStall
        } else {
            Cause::Unknown
        }
    }

    pub(crate) fn evidence(&self) -> String {
        let steps = self.factors.len() as i64;
        let per_step = |length: Nanos| time(Nanos(length.0 / steps.max(1)));
        let worst = |filter: fn(&[OperatorTotal; 2]) -> bool| {
            let (name, [own, peer]) = self
                .operators
                .iter()
                .filter(|(_, pair)| filter(pair))
                .max_by_key(|(_, [own, peer])| own.time - peer.time)?;
            let (own_time, peer_time) = (per_step(own.time), per_step(peer.time));
            Some((format!("{name} takes {own_time} a step against {peer_time} on {}", self.peer), own, peer))
        };
        match (self.cause(), worst(is_larger), worst(is_same_size)) {
            (Cause::MoreWork, Some((text, own, peer)), _) if own.calls > peer.calls => {
                format!("{text}, in {} calls against {}", own.calls / steps, peer.calls / steps)
            }
            (Cause::MoreWork, Some((text, own, peer)), _) => {
                let more = own.input_elements as f64 / peer.input_elements.max(1) as f64 - 1.0;
                format!("{text}, on inputs that are {} larger", percent(more))
            }
            (Cause::SlowOperator, ..) => {
                let text = worst(|_| true).map(|(text, ..)| text).unwrap_or_default();
                format!("{text}, in as many calls; the rest of its work is about as fast as there")
            }
            (Cause::SlowDevice, _, Some((text, ..))) => format!("{text}, on inputs of the same size"),
            (Cause::SlowDevice, ..) => {
                let text = worst(|_| true).map(|(text, ..)| text).unwrap_or_default();
                format!("{text}; input sizes are not recorded, but it is slower by much the same factor in every step")
            }
            (Cause::HostStall, ..) => {
                let [own, peer] = self.time_outside().map(per_step);
                format!("{own} of that is on the CPU but in no operator, against {peer} on {}", self.peer)
            }
            _ if steps == 0 => "none of these steps has its operators recorded".to_owned(),
            _ => "its operators do not show whether it has more to do or is slower at it".to_owned(),
        }
    }

    fn time_in(&self, filter: fn(&[OperatorTotal; 2]) -> bool) -> [Nanos; 2] {
        [0, 1].map(|side| self.operators.values().filter(|pair| filter(pair)).map(|pair| pair[side].time).sum())
    }

    fn time_outside(&self) -> [Nanos; 2] {
        let inside = self.time_in(|_| true);
        [0, 1].map(|side| (self.work[side] - inside[side]).max(Nanos(0)))
    }
}

fn is_larger([own, peer]: &[OperatorTotal; 2]) -> bool {
    let exceeds = |own: i64, peer: i64| own as f64 > peer as f64 * SAME_SIZE;
    exceeds(own.input_elements, peer.input_elements) || exceeds(own.calls, peer.calls)
}

/// Unrecorded sizes are not known to be the same.
fn is_same_size(&[own, peer]: &[OperatorTotal; 2]) -> bool {
    own.input_elements > 0 && !is_larger(&[own, peer]) && !is_larger(&[peer, own])
}
