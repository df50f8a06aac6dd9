//! Why a rank works longer than its peers, from the operators of its `full` steps.

use std::collections::BTreeMap;

use marey_format::internal::Nanos;
use marey_graph::{Cost, OperatorTotal};

use crate::findings::Cause;
use crate::peers::Peers;
use crate::ratio;
use crate::text::{percent, time};

/// Inputs within this ratio of each other are the same size.
const SAME_SIZE: f64 = 1.02;

/// One rank against one of its peers, summed over the steps with operators in which it is behind.
#[derive(Default)]
pub(crate) struct WorkComparison {
    peer: i32,
    steps: i64,
    /// Here and below, the rank's and then the peer's.
    work: [Nanos; 2],
    operators: BTreeMap<String, [OperatorTotal; 2]>,
}

impl WorkComparison {
    pub(crate) fn new(peers: &Peers, rank: usize, references: &[usize], behind: &[usize]) -> Self {
        let mut references = references.to_vec();
        references.sort_by_cached_key(|&peer| {
            peers.ranks[peer].each_step(|step| step.costs[Cost::Work]).into_iter().sum::<Nanos>()
        });
        let Some(&peer) = references.get(references.len() / 2) else { return Self::default() };
        let mut comparison = Self { peer: peers.ranks[peer].number, ..Self::default() };
        for &step in behind {
            let pair = [rank, peer].map(|rank| peers.ranks[rank].steps[step].1);
            if pair.iter().any(|profile| profile.operators.is_empty()) {
                continue;
            }
            comparison.steps += 1;
            for (side, profile) in pair.into_iter().enumerate() {
                comparison.work[side] += profile.costs[Cost::Work];
                // An operator's span includes its time in the run queue, which is a cost of its own.
                let running =
                    ratio(profile.costs[Cost::Work], profile.costs[Cost::Work] + profile.costs[Cost::RunQueue]);
                for (name, total) in &profile.operators {
                    let total = OperatorTotal { time: crate::share(total.time, running), ..*total };
                    comparison.operators.entry(name.to_string()).or_default()[side] += total;
                }
            }
        }
        comparison
    }

    pub(crate) fn cause(&self) -> Cause {
        let excess = self.work[0] - self.work[1];
        if excess <= Nanos(0) {
            return Cause::Unknown;
        }
        let explains = |[own, peer]: [Nanos; 2]| ratio(own - peer, excess) >= 0.5;
        if explains(self.time_in(is_larger)) {
            Cause::MoreWork
        } else if explains(self.time_in(is_same_size)) {
            Cause::SlowDevice
        } else if explains(self.time_outside()) {
            Cause::HostStall
        } else {
            Cause::Unknown
        }
    }

    pub(crate) fn evidence(&self) -> String {
        let per_step = |length: Nanos| time(Nanos(length.0 / self.steps.max(1)));
        let worst = |filter: fn(&[OperatorTotal; 2]) -> bool| {
            let (name, [own, peer]) = self
                .operators
                .iter()
                .filter(|(_, pair)| filter(pair))
                .max_by_key(|(_, [own, peer])| own.time - peer.time)?;
            let (own_time, peer_time) = (per_step(own.time), per_step(peer.time));
            Some((format!("{name} takes {own_time} a step against {peer_time} on rank {}", self.peer), own, peer))
        };
        match (self.cause(), worst(is_larger), worst(is_same_size)) {
            (Cause::MoreWork, Some((text, own, peer)), _) if own.calls > peer.calls => {
                format!("{text}, in {} calls against {}", own.calls / self.steps, peer.calls / self.steps)
            }
            (Cause::MoreWork, Some((text, own, peer)), _) => {
                let more = own.input_elements as f64 / peer.input_elements.max(1) as f64 - 1.0;
                format!("{text}, on inputs with {} more elements", percent(more))
            }
            (Cause::SlowDevice, _, Some((text, ..))) => format!("{text}, on inputs of the same size"),
            (Cause::HostStall, ..) => {
                let [own, peer] = self.time_outside().map(per_step);
                format!("{own} of that is on the CPU but in no operator, against {peer} on rank {}", self.peer)
            }
            _ if self.steps == 0 => "none of these steps has its operators recorded".to_owned(),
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
