//! Ranks that spend more on something than their peers do. Whether that costs the job anything is for the replay to say.

use marey_format::internal::Nanos;
use marey_graph::{Cost, Edits, StepProfile, median};

use crate::findings::{Cause, sorted};
use crate::imbalance::spread;
use crate::peers::Peers;
use crate::work::WorkComparison;
use crate::{mean, ratio, share};

/// The least share of a step that is reported. Pauses are measured exactly, and input sizes are facts, but the speed of
/// a CPU and the time in its queue differ between healthy ranks.
pub(crate) const EXACT_THRESHOLD: f64 = 0.03;
pub(crate) const NOISY_THRESHOLD: f64 = 0.10;
/// Cores that are shared with other machines differ in speed by more still, for seconds on end.
const CPU_SPEED_THRESHOLD: f64 = 0.15;

/// Shorter stalls than this share of the median step are noisy too: a hypervisor or the GIL can cause them on any rank.
const LONG_STALL: f64 = 0.25;

/// A rank is behind in a step if its excess is this share of the median step, and at least `LEAST_EXCESS`.
const BEHIND: f64 = 0.05;
const LEAST_EXCESS: Nanos = Nanos(500_000);

/// Fewer cannot tell what recurs from what happened once.
pub(crate) const FEWEST_STEPS: usize = 4;

pub(crate) struct Suspect {
    pub rank: usize,
    pub cost: Cost,
    pub cause: Cause,
    /// The ranks it was compared with.
    pub references: Vec<usize>,
    /// Whether they are its peers, rather than other stages.
    pub has_peers: bool,
    /// Its cost and theirs, in each steady step.
    pub own: Vec<Nanos>,
    pub usual: Vec<Nanos>,
    /// The steady steps in which it is behind.
    pub behind: Vec<usize>,
    /// The share of a step that fixing it must gain.
    pub threshold: f64,
    pub work: Option<WorkComparison>,
    /// Without the scheduler's counters, a stall is only something that took far too long.
    pub has_readings: bool,
}

impl Suspect {
    pub(crate) fn excess(&self) -> Nanos {
        self.behind.iter().map(|&step| self.own[step] - self.usual[step]).sum()
    }
}

pub(crate) fn suspects(peers: &Peers) -> Vec<Suspect> {
    let everyone: Vec<_> = (0..peers.ranks.len()).collect();
    let mut found = Vec::new();
    for cost in Cost::ALL {
        for class in peers.classes.iter().filter(|class| class.len() > 1) {
            found.extend(among(peers, class, cost, true));
        }
        // Stages differ in their work, but none needs to pause more than the others, or be slower at the same operators.
        if everyone.len() > 1 && peers.classes.iter().any(|class| class.len() == 1) {
            let is_slower = |work: &WorkComparison| work.has_sizes() && work.cause() == Cause::SlowDevice;
            let alone = |suspect: &Suspect| {
                let is_comparable = suspect.work.as_ref().is_none_or(|work| cost == peers.work() && is_slower(work));
                peers.class_of(suspect.rank).len() == 1 && is_comparable
            };
            found.extend(among(peers, &everyone, cost, false).into_iter().filter(alone));
        }
    }
    // A rank that is short of CPU also sleeps, for locks whose holders are queueing too.
    let contended: Vec<_> = found
        .iter()
        .filter(|suspect| suspect.cost == Cost::RunQueue)
        .map(|suspect| (suspect.rank, suspect.excess()))
        .collect();
    found.retain(|suspect| {
        suspect.cost != Cost::Stall
            || !contended.iter().any(|&(rank, queued)| rank == suspect.rank && suspect.excess() < Nanos(queued.0 / 2))
    });
    found
}

fn among(peers: &Peers, ranks: &[usize], cost: Cost, has_peers: bool) -> Vec<Suspect> {
    // A late rank's own Gloo threads compete with it, so only the rest of its queue time is evidence of a neighbour.
    let measure =
        |profile: &StepProfile| if cost == Cost::RunQueue { profile.foreign_queue } else { profile.costs[cost] };
    let measured: Vec<_> = ranks.iter().map(|&rank| peers.ranks[rank].each_step(measure)).collect();
    let is_pause = matches!(cost, Cost::Loading | Cost::Gc | Cost::Stall);
    let least = share(peers.median_step, BEHIND).max(LEAST_EXCESS);
    let enough = share(peers.mean_step, EXACT_THRESHOLD);

    // Most ranks may be at fault, so the first comparison is with the lower quartile.
    let quartile = |values: &mut Vec<Nanos>| *values.select_nth_unstable((ranks.len() - 1) / 4).1;
    let steps = 0..measured[0].len();
    let floor: Vec<_> = steps.map(|step| quartile(&mut measured.iter().map(|own| own[step]).collect())).collect();
    let floor_mean = quartile(&mut measured.iter().map(|own| mean(own.iter().copied())).collect());
    let stands_out = |own: &[Nanos]| match is_pause {
        true => Excess::of(own, &floor, least).recurring() >= enough,
        false => mean(own.iter().copied()) - floor_mean >= enough,
    };
    let (candidates, others): (Vec<usize>, Vec<usize>) = (0..ranks.len()).partition(|&at| stands_out(&measured[at]));
    let references: Vec<_> = others.iter().map(|&at| ranks[at]).collect();
    // Pauses that move between ranks leave nobody to compare with but whoever was quickest in each step.
    let baseline = if others.is_empty() { floor } else { step_medians(peers, &references, measure) };
    let usual =
        if others.is_empty() { baseline.clone() } else { step_medians(peers, &references, |step| step.costs[cost]) };

    let judge = |at: usize| {
        let (rank, excess) = (ranks[at], Excess::of(&measured[at], &baseline, least));
        let is_work = matches!(cost, Cost::Work | Cost::Device);
        let work = is_work.then(|| WorkComparison::against_peers(peers, rank, &references, &excess.behind, cost));
        let cause = match cost {
            Cost::Work | Cost::Device => match work.as_ref().map_or(Cause::Unknown, WorkComparison::cause) {
                // Larger inputs cost a host nothing, and its speed says nothing of the device that it feeds.
                Cause::MoreWork | Cause::SlowDevice | Cause::SlowOperator if cost != peers.work() => Cause::Unknown,
                cause => cause,
            },
            Cost::Loading => Cause::DataLoading,
            Cost::Gc => Cause::Gc,
            Cost::Stall if peers.ranks[rank].has_run_queue => Cause::HostStall,
            Cost::Stall => Cause::Unknown,
            Cost::RunQueue => Cause::CpuContention,
        };
        let is_clear = match cost {
            Cost::Loading | Cost::Gc => true,
            Cost::Stall => excess.usual_lag() >= share(peers.median_step, LONG_STALL),
            Cost::Work | Cost::RunQueue => cause == Cause::MoreWork,
            Cost::Device => true,
        };
        let exact = is_clear && has_peers && !others.is_empty();
        let threshold = match cost {
            _ if exact => EXACT_THRESHOLD,
            Cost::Work => CPU_SPEED_THRESHOLD,
            _ => NOISY_THRESHOLD,
        };
        let needed = share(peers.mean_step, if others.is_empty() { EXACT_THRESHOLD } else { threshold });
        let convincing =
            excess.recurring() >= needed && (matches!(cost, Cost::Loading | Cost::Gc) || excess.is_one_sided());
        convincing.then(|| Suspect {
            rank,
            cost,
            cause,
            references: references.clone(),
            has_peers,
            own: peers.ranks[rank].each_step(|step| step.costs[cost]),
            usual: usual.clone(),
            behind: excess.behind,
            threshold,
            work,
            has_readings: peers.ranks[rank].has_readings,
        })
    };
    candidates.into_iter().filter_map(judge).collect()
}

pub(crate) fn step_medians(peers: &Peers, ranks: &[usize], measure: impl Fn(&StepProfile) -> Nanos) -> Vec<Nanos> {
    let of_step = |step: usize| median(ranks.iter().map(|&rank| measure(peers.ranks[rank].steps[step].1)));
    (0..peers.ranks[0].steps.len()).map(|step| of_step(step).unwrap_or_default()).collect()
}

struct Excess {
    steps: usize,
    behind: Vec<usize>,
    total: Nanos,
    largest: Nanos,
    /// The total by which it was ahead in other steps.
    lead: Nanos,
}

impl Excess {
    fn of(own: &[Nanos], baseline: &[Nanos], least: Nanos) -> Self {
        let differences: Vec<_> = own.iter().zip(baseline).map(|(&own, &baseline)| own - baseline).collect();
        let behind: Vec<_> = (0..own.len()).filter(|&step| differences[step] >= least).collect();
        let lags = behind.iter().map(|&step| differences[step]);
        let lead = differences.iter().map(|&difference| Nanos(0) - difference).filter(|&lead| lead >= least).sum();
        Self { steps: own.len(), total: lags.clone().sum(), largest: lags.max().unwrap_or_default(), lead, behind }
    }

    /// The mean per step, or nothing if one step holds most of it: what happened once is not a straggler.
    fn recurring(&self) -> Nanos {
        let is_one_off = self.steps >= FEWEST_STEPS && ratio(self.largest, self.total) > 2.0 / 3.0;
        if is_one_off { Nanos(0) } else { Nanos(self.total.0 / self.steps as i64) }
    }

    fn usual_lag(&self) -> Nanos {
        Nanos(self.total.0 / self.behind.len().max(1) as i64)
    }

    fn is_one_sided(&self) -> bool {
        ratio(self.lead, self.total) <= 0.25
    }
}

/// Removes these suspects' faults.
pub(crate) fn fix<'a>(peers: &Peers, suspects: impl IntoIterator<Item = &'a Suspect>, edits: &mut Edits) {
    let (shared, removed): (Vec<&Suspect>, Vec<_>) =
        suspects.into_iter().partition(|suspect| suspect.cause == Cause::MoreWork);
    for class in &peers.classes {
        let steps =
            sorted(shared.iter().filter(|it| class.contains(&it.rank)).flat_map(|it| it.behind.iter().copied()));
        if !steps.is_empty() {
            spread(peers, class, steps, edits);
        }
    }
    for suspect in removed {
        let lower = suspect.own.iter().zip(&suspect.usual).map(|(&own, &usual)| own.min(usual));
        set_cost(edits, peers, suspect.rank, suspect.cost, lower);
        for &step in suspect.behind.iter().filter(|_| suspect.cost == peers.work() && suspect.has_peers) {
            let shape =
                peers.phases(&suspect.references, step, |lengths| median(lengths.iter().copied()).unwrap_or_default());
            shape.into_iter().for_each(|shape| reshape(edits, peers, suspect.rank, step, &shape));
        }
    }
}

/// Divides a rank's work in a step between its phases in these proportions, whatever its total.
pub(crate) fn reshape(edits: &mut Edits, peers: &Peers, rank: usize, step: usize, shape: &[Nanos]) {
    let (part, profile) = peers.ranks[rank].steps[step];
    // A phase in which the rank has no work has no place for any.
    let possible = shape.iter().zip(&profile.phases).filter(|(_, own)| own.0 > 0).map(|(&wanted, _)| wanted).sum();
    if shape.len() == profile.phases.len() && possible > Nanos(0) {
        let whole = ratio(profile.phases.iter().copied().sum(), possible);
        let factors = shape.iter().zip(&profile.phases).map(|(&wanted, &own)| ratio(wanted, own) * whole);
        edits.parts.entry(part).or_default().phase_factors.insert(profile.number, factors.collect());
    }
}

/// Gives a rank this cost in each steady step.
pub(crate) fn set_cost(edits: &mut Edits, peers: &Peers, rank: usize, cost: Cost, to: impl IntoIterator<Item = Nanos>) {
    for (&(part, profile), target) in peers.ranks[rank].steps.iter().zip(to) {
        edits.parts.entry(part).or_default().scale(profile.number, cost, ratio(target, profile.costs[cost]));
    }
}
