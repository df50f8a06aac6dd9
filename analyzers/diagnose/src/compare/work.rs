//! Why one rank works longer than another, from the operators of their `full` steps.

use std::collections::BTreeMap;
use std::sync::Arc;

use marey_format::internal::Nanos;
use marey_graph::{Cost, OperatorTotal, PeerIndex, Peers, SteadyIndex, StepProfile, ratio, share};
use marey_text::{percent, time};

use super::thresholds::FEWEST_STEPS;

/// Inputs within this ratio of each other are the same size.
const SAME_SIZE: f64 = 1.02;
/// A device is slow by much the same factor in every step. Inputs that differ are not so regular.
const STEADY_FACTOR: f64 = 1.15;

// An operator stands alone if it takes this many times as long as on the peer, though it is at most this share of the
// peer's work, and accounts for this share of the excess. A slow device would slow the largest operators too.
const LONE_FACTOR: f64 = 3.0;
const LONE_SIZE: f64 = 0.25;
const LONE_SHARE: f64 = 0.8;

/// What accounts for at least half of the further work.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Explanation {
    /// Operators that are called more often, or on larger inputs.
    LargerInputs,
    /// One operator that is far slower, while the others are not.
    OneOperator,
    SlowerAtSameWork,
    /// Code that runs on the CPU and in no operator.
    OutsideOperators,
    Unclear,
}

/// Something of the rank that works longer, and the same of the rank that it is compared with.
#[derive(Clone, Copy, Default)]
pub(crate) struct Pair<T> {
    pub own: T,
    pub peer: T,
}

pub(crate) type ProfilePair<'a> = Pair<&'a StepProfile>;
type OperatorPair = Pair<OperatorTotal>;

impl Pair<Nanos> {
    fn excess(self) -> Nanos {
        self.own - self.peer
    }
}

impl OperatorPair {
    fn excess(&self) -> Nanos {
        self.own.time - self.peer.time
    }

    fn is_larger(&self) -> bool {
        has_more_input(self.own, self.peer)
    }

    /// Sizes that were not recorded are not known to be the same.
    fn is_same_size(&self) -> bool {
        self.own.input_elements > 0 && !self.is_larger() && !has_more_input(self.peer, self.own)
    }
}

fn has_more_input(total: OperatorTotal, other: OperatorTotal) -> bool {
    let exceeds = |amount: i64, other: i64| amount as f64 > other as f64 * SAME_SIZE;
    exceeds(total.input_elements, other.input_elements) || exceeds(total.calls, other.calls)
}

/// One rank against another, summed over the steps in which both have operators.
pub(crate) struct WorkComparison {
    /// What the evidence calls the other rank.
    peer_name: String,
    cost: Cost,
    /// For each step, the rank's work over the peer's.
    factors: Vec<f64>,
    work: Pair<Nanos>,
    operators: BTreeMap<Arc<str>, OperatorPair>,
}

impl WorkComparison {
    /// `cost` is [`Cost::Device`] to compare kernels, or [`Cost::Cpu`] to compare operators.
    pub(crate) fn new<'a>(steps: impl IntoIterator<Item = ProfilePair<'a>>, cost: Cost, peer_name: String) -> Self {
        let mut comparison =
            Self { peer_name, cost, factors: Vec::new(), work: Pair::default(), operators: BTreeMap::new() };
        let has_names = |profile| operators(profile, cost).next().is_some();
        let (named, unnamed): (Vec<_>, Vec<_>) =
            steps.into_iter().partition(|pair| has_names(pair.own) && has_names(pair.peer));
        // A light step still shows how long a GPU worked.
        let steps = if named.is_empty() && cost == Cost::Device { unnamed } else { named };
        for Pair { own, peer } in steps {
            comparison.factors.push(ratio(own.costs[cost], peer.costs[cost]));
            comparison.work.own += own.costs[cost];
            comparison.work.peer += peer.costs[cost];
            for (name, total) in operators(own, cost) {
                comparison.operators.entry(name.clone()).or_default().own += total;
            }
            for (name, total) in operators(peer, cost) {
                comparison.operators.entry(name.clone()).or_default().peer += total;
            }
        }
        comparison
    }

    /// Compares a rank with the middle one of its references, in these steps.
    pub(super) fn against_references(
        peers: &Peers,
        rank: PeerIndex,
        references: &[PeerIndex],
        steps: &[SteadyIndex],
        cost: Cost,
    ) -> Self {
        let mut references = references.to_vec();
        references.sort_by_cached_key(|&peer| peers[peer].costs(cost).into_iter().sum::<Nanos>());
        let Some(&peer) = references.get(references.len() / 2) else { return Self::new([], cost, String::new()) };
        let pairs = steps.iter().map(|&step| Pair { own: peers[rank].profile(step), peer: peers[peer].profile(step) });
        Self::new(pairs, cost, format!("rank {}", peers[peer].number))
    }

    pub(crate) fn has_sizes(&self) -> bool {
        self.operators.values().any(|pair| pair.own.input_elements > 0)
    }

    pub(crate) fn explanation(&self) -> Explanation {
        let excess = self.work.excess();
        let explains = |times: Pair<Nanos>| ratio(times.excess(), excess) >= 0.5;
        if excess <= Nanos(0) {
            Explanation::Unclear
        } else if explains(self.time_in(OperatorPair::is_larger)) {
            Explanation::LargerInputs
        } else if self.lone_operator().is_some() {
            Explanation::OneOperator
        } else if explains(self.time_in(OperatorPair::is_same_size)) || self.is_steadily_slower() {
            Explanation::SlowerAtSameWork
        } else if self.cost == Cost::Cpu && explains(self.time_outside_operators()) {
            Explanation::OutsideOperators
        } else {
            Explanation::Unclear
        }
    }

    /// The one operator that is far slower than on the peer, while the others are not.
    pub(crate) fn lone_operator(&self) -> Option<&str> {
        let (name, pair) = self.worst_operator(|_| true)?;
        let stands_alone = pair.peer.calls > 0
            && !pair.is_larger()
            && ratio(pair.own.time, pair.peer.time) >= LONE_FACTOR
            && ratio(pair.peer.time, self.work.peer) <= LONE_SIZE
            && ratio(pair.excess(), self.work.excess()) >= LONE_SHARE;
        stands_alone.then_some(name)
    }

    /// The figures behind [`Self::explanation`], as a sentence.
    pub(crate) fn evidence(&self) -> String {
        let sentence = match self.explanation() {
            Explanation::LargerInputs => self.larger_inputs_in_words(),
            Explanation::OneOperator => {
                self.worst_in_words(|_| true, ", in as many calls; the rest of its work is about as fast as there")
            }
            Explanation::SlowerAtSameWork => self.same_work_in_words(),
            Explanation::OutsideOperators => {
                let Pair { own, peer } = self.time_outside_operators();
                let (own, peer, whom) = (self.per_step(own), self.per_step(peer), &self.peer_name);
                Some(format!("{own} of that is on the CPU but in no operator, against {peer} on {whom}"))
            }
            Explanation::Unclear => None,
        };
        match sentence {
            Some(sentence) => sentence,
            None if self.operators.is_empty() => "none of these steps has its operators recorded".to_owned(),
            None => "its operators do not show whether it has more to do or is slower at it".to_owned(),
        }
    }

    fn larger_inputs_in_words(&self) -> Option<String> {
        let (_, &Pair { own, peer }) = self.worst_operator(OperatorPair::is_larger)?;
        let steps = self.factors.len() as i64;
        let ending = if own.calls > peer.calls {
            format!(", in {} calls against {}", own.calls / steps, peer.calls / steps)
        } else {
            let larger = own.input_elements as f64 / peer.input_elements.max(1) as f64 - 1.0;
            format!(", on inputs that are {} larger", percent(larger))
        };
        self.worst_in_words(OperatorPair::is_larger, &ending)
    }

    fn same_work_in_words(&self) -> Option<String> {
        const WITHOUT_SIZES: &str =
            "; input sizes are not recorded, but it is slower by much the same factor in every step";
        self.worst_in_words(OperatorPair::is_same_size, ", on inputs of the same size")
            .or_else(|| self.worst_in_words(|_| true, WITHOUT_SIZES))
            .or_else(|| {
                Some("its kernels are not recorded, but it is slower by much the same factor in every step".to_owned())
            })
    }

    fn worst_in_words(&self, is_wanted: fn(&OperatorPair) -> bool, ending: &str) -> Option<String> {
        let (name, pair) = self.worst_operator(is_wanted)?;
        let own = self.per_step(pair.own.time);
        let peer = self.per_step(pair.peer.time);
        Some(format!("{name} takes {own} a step against {peer} on {}{ending}", self.peer_name))
    }

    /// Of the wanted operators, the one in which the rank loses most.
    fn worst_operator(&self, is_wanted: fn(&OperatorPair) -> bool) -> Option<(&str, &OperatorPair)> {
        let wanted = self.operators.iter().filter(|(_, pair)| is_wanted(pair));
        wanted.map(|(name, pair)| (&**name, pair)).max_by_key(|(_, pair)| pair.excess())
    }

    fn per_step(&self, total: Nanos) -> String {
        time(Nanos(total.0 / self.factors.len().max(1) as i64))
    }

    /// This is all that is left to go by where kernels have no sizes.
    fn is_steadily_slower(&self) -> bool {
        if self.cost != Cost::Device || self.has_sizes() || self.factors.len() < FEWEST_STEPS {
            return false;
        }
        let mut factors = self.factors.clone();
        factors.sort_by(f64::total_cmp);
        let outliers = factors.len() / 10;
        factors[factors.len() - 1 - outliers] <= factors[outliers] * STEADY_FACTOR
    }

    fn time_in(&self, is_wanted: fn(&OperatorPair) -> bool) -> Pair<Nanos> {
        let mut times = Pair::<Nanos>::default();
        for pair in self.operators.values().filter(|pair| is_wanted(pair)) {
            times.own += pair.own.time;
            times.peer += pair.peer.time;
        }
        times
    }

    fn time_outside_operators(&self) -> Pair<Nanos> {
        let inside = self.time_in(|_| true);
        Pair { own: (self.work.own - inside.own).max(Nanos(0)), peer: (self.work.peer - inside.peer).max(Nanos(0)) }
    }
}

/// A step's kernels or operators. An operator's span includes time in the run queue, which is taken off here.
fn operators(profile: &StepProfile, cost: Cost) -> impl Iterator<Item = (&Arc<str>, OperatorTotal)> {
    let (totals, queued) = match cost {
        Cost::Device => (&profile.kernels, Nanos(0)),
        _ => (&profile.operators, profile.costs[Cost::RunQueue]),
    };
    let running = ratio(profile.costs[cost], profile.costs[cost] + queued);
    totals.iter().map(move |(name, total)| (name, OperatorTotal { time: share(total.time, running), ..*total }))
}
