//! A device that is slower than the other devices of its own process.
//!
//! They seldom do quite the same work, so only kernels that they launch equally often and with equal grids are compared.

use std::collections::BTreeMap;

use marey_format::internal::Nanos;
use marey_graph::{DeviceProfile, Edits, median};
use marey_text::time;

use crate::evidence::{CHECK_THE_GPU, how_often};
use crate::findings::{Description, Persistence, sorted};
use crate::peers::Peers;
use crate::{mean, ratio};

const SLOWER: f64 = 1.1;
const MOST_NAMED: usize = 3;

pub(crate) struct SlowDevices {
    /// Worst first.
    lags: Vec<Lag>,
}

struct Lag {
    rank: usize,
    device: i32,
    /// By the steady steps in which it is behind.
    steps: BTreeMap<usize, Comparison>,
}

/// The time in the kernels that two devices share, in one step.
#[derive(Clone, Copy)]
struct Comparison {
    own: Nanos,
    theirs: Nanos,
    peer: i32,
    /// One kernel may take longer because of an inner size that its grid does not show. Most of them cannot.
    is_slower_at_most: bool,
}

impl Comparison {
    fn of(own: &DeviceProfile, peer: &DeviceProfile) -> Option<Self> {
        let shared = own.kernels.iter().filter_map(|(name, own)| {
            let theirs = peer.kernels.get(name)?;
            let is_alike = (own.calls, own.input_elements) == (theirs.calls, theirs.input_elements);
            (is_alike && own.input_elements > 0).then_some((own.time, theirs.time))
        });
        let shared: Vec<_> = shared.collect();
        let slower = shared.iter().filter(|&&(own, theirs)| ratio(own, theirs) >= SLOWER.sqrt()).count();
        let comparison = Self {
            own: shared.iter().map(|it| it.0).sum(),
            theirs: shared.iter().map(|it| it.1).sum(),
            peer: peer.device,
            is_slower_at_most: slower >= 2 && slower * 2 > shared.len(),
        };
        (ratio(comparison.own, own.kernels.values().map(|total| total.time).sum()) >= 0.5).then_some(comparison)
    }

    fn factor(&self) -> f64 {
        ratio(self.own, self.theirs)
    }
}

impl Lag {
    fn excess(&self) -> Nanos {
        self.steps.values().map(|it| it.own - it.theirs).sum()
    }
}

impl SlowDevices {
    pub(crate) fn find(peers: &Peers) -> Option<Self> {
        let mut behind = BTreeMap::<_, BTreeMap<_, _>>::new();
        for (rank, steps) in peers.ranks.iter().map(|rank| &rank.steps).enumerate() {
            for (step, devices) in steps.iter().map(|(_, profile)| &profile.devices).enumerate() {
                for own in devices {
                    let others = devices.iter().filter(|other| other.device != own.device);
                    let all: Vec<_> = others.filter_map(|other| Comparison::of(own, other)).collect();
                    // The bits of positive numbers are in the order of the numbers.
                    let middle = median(all.iter().map(|it| it.factor().to_bits()).zip(0..)).map(|(_, at)| all[at]);
                    if let Some(found) = middle.filter(|it| it.factor() >= SLOWER && it.is_slower_at_most) {
                        behind.entry((rank, own.device)).or_default().insert(step, found);
                    }
                }
            }
        }
        let fewest = peers.ranks[0].steps.len().min(2);
        let lags = behind.into_iter().map(|((rank, device), steps)| Lag { rank, device, steps });
        let mut lags: Vec<_> = lags.filter(|lag| lag.steps.len() >= fewest).collect();
        lags.sort_by_cached_key(|lag| std::cmp::Reverse(lag.excess()));
        (!lags.is_empty()).then_some(Self { lags })
    }

    pub(crate) fn ranks(&self) -> Vec<usize> {
        sorted(self.lags.iter().map(|lag| lag.rank))
    }

    pub(crate) fn has(&self, rank: usize, device: i32) -> bool {
        self.lags.iter().any(|lag| (lag.rank, lag.device) == (rank, device))
    }

    pub(crate) fn fix(&self, peers: &Peers, chosen: &dyn Fn(usize) -> bool, edits: &mut Edits) {
        for lag in self.lags.iter().filter(|lag| chosen(lag.rank)) {
            for (&step, comparison) in &lag.steps {
                let (part, profile) = peers.ranks[lag.rank].steps[step];
                let factors = &mut edits.parts.entry(part).or_default().device_factors;
                factors.insert((profile.number, lag.device), comparison.factor().recip());
            }
        }
    }

    pub(crate) fn describe(&self, peers: &Peers) -> Description {
        let who = |lag: &Lag| format!("GPU {} of rank {}", lag.device, peers.ranks[lag.rank].number);
        let evidence = self.lags.iter().take(MOST_NAMED).map(|lag| {
            let (own, theirs) =
                (mean(lag.steps.values().map(|it| it.own)), mean(lag.steps.values().map(|it| it.theirs)));
            let peer = median(lag.steps.values().map(|it| it.peer)).unwrap_or_default();
            format!("{}: {} in kernels that take {} on GPU {peer}, with equal grids", who(lag), time(own), time(theirs))
        });
        let worst = &self.lags[0];
        let steps: Vec<_> = worst.steps.keys().copied().collect();
        let lag = time(Nanos(worst.excess().0 / steps.len() as i64));
        Description {
            claim: format!(
                "{} spends {lag} {} more on the same kernels than that process's other GPUs",
                who(worst),
                how_often(peers, &steps)
            ),
            remedy: "fixing it",
            behind: sorted(self.lags.iter().flat_map(|lag| lag.steps.keys().copied())),
            persistence: Persistence::of(&steps, peers.ranks[0].steps.len()),
            evidence: evidence.collect(),
            advice: CHECK_THE_GPU,
        }
    }
}
