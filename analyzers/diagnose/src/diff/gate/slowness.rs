//! How much slower one run's machine is than another's, judged by the operators that both runs call.

use std::collections::BTreeMap;

use marey_format::internal::Nanos;
use marey_graph::{RankNumber, median, ratio};

use crate::diff::noise::Figure;
use crate::diff::runs::{BETWEEN_OPERATORS, FEWEST_STEPS, Probe, Probes, QuietStep, Run};

/// An operator with less than this share of its resource's time is too brief to measure a speed with.
const SMALLEST_PROBE: f64 = 0.001;
/// Machines slow operators unevenly. Where the typical operator's time changed by a factor f, the machine may have
/// slowed the longest ones by `LEEWAY * f ^ UNEVENNESS`, and anything beyond that is the code's.
const LEEWAY: f64 = 1.1;
const UNEVENNESS: i32 = 3;

/// How many times as long one machine takes as another for the same work.
#[derive(Clone, Copy)]
pub(super) struct Slowness {
    /// By the operators that take the time.
    pub likely: f64,
    /// By those or by the typical operator, whichever slowed more.
    pub at_most: f64,
}

#[derive(Clone, Copy)]
pub(super) enum Resource {
    Host,
    Device,
}

/// The slowness of the run's slowest rank, since that one sets the pace.
pub(super) fn slowness(resource: Resource, run: &Run, reference: &Run) -> Slowness {
    let mut slowest: Option<Slowness> = None;
    for (rank, probes) in resource.probes(run) {
        let Some(reference_probes) = resource.probes(reference).get(rank) else { continue };
        let Some(slowness) = slowness_of_rank(probes, reference_probes) else { continue };
        if slowest.is_none_or(|slowest| slowness.at_most > slowest.at_most) {
            slowest = Some(slowness);
        }
    }
    slowest.unwrap_or_else(|| {
        // With no operators to go by, all of this resource's further time in the usual step may be the machine's.
        let longer = resource.usual_time(run) / resource.usual_time(reference);
        Slowness { likely: 1.0, at_most: longer.max(1.0) }
    })
}

/// The part of a factor on time that a factor on the amount of work accounts for.
pub(super) fn explained_by_work(longer: f64, more_work: f64) -> f64 {
    longer.max(more_work.min(1.0)).min(more_work.max(1.0))
}

impl Resource {
    /// By rank.
    fn probes(self, run: &Run) -> &BTreeMap<RankNumber, Probes> {
        match self {
            Self::Host => &run.workload.hosts,
            Self::Device => &run.workload.devices,
        }
    }

    /// The resource's part in the median step, in nanoseconds. Never zero.
    fn usual_time(self, run: &Run) -> f64 {
        let part = |step: &QuietStep| match self {
            Self::Host => step.host,
            Self::Device => step.device,
        };
        Figure::Median.over(&run.quiet_samples(Figure::Median, part)).max(1.0)
    }
}

/// `None` if too few steps name their operators.
fn slowness_of_rank(probes: &Probes, reference: &Probes) -> Option<Slowness> {
    if probes.step_count.min(reference.step_count) < FEWEST_STEPS {
        return None;
    }
    let reference_total: Nanos = reference.by_name.values().map(|probe| probe.total).sum();
    let mut factors = Vec::new();
    let mut time = 0.0;
    let mut time_on_reference = 0.0;
    for (name, probe) in &probes.by_name {
        let Some(reference_probe) = reference.by_name.get(name) else { continue };
        if ratio(reference_probe.total, reference_total) < SMALLEST_PROBE || probe.total <= Nanos(0) {
            continue;
        }
        factors.push(slowdown_beyond_size(probe, reference_probe, |probe| &probe.calls));
        // What lies between operators has no name or size to show that it is the same work.
        if &**name != BETWEEN_OPERATORS {
            let total = probe.total.0 as f64;
            time += total;
            time_on_reference += total / slowdown_beyond_size(probe, reference_probe, |probe| &probe.calls_on_cpu);
        }
    }
    if time == 0.0 {
        return Some(Slowness { likely: 1.0, at_most: 1.0 });
    }
    let typical = typical_factor(factors);
    let overall = time / time_on_reference;
    let limit = LEEWAY * typical.max(typical.recip()).powi(UNEVENNESS);
    Some(Slowness { likely: overall.min(limit), at_most: overall.max(typical).min(limit) })
}

/// How many times as long an operator's median call takes, beyond what larger inputs account for.
fn slowdown_beyond_size(probe: &Probe, reference: &Probe, calls: fn(&Probe) -> &[Nanos]) -> f64 {
    let size = |probe: &Probe| median(probe.input_elements.iter().copied()).unwrap_or(0).max(1) as f64;
    let time = |probe: &Probe| median(calls(probe).iter().copied()).unwrap_or_default().0.max(1) as f64;
    let longer = time(probe) / time(reference);
    longer / explained_by_work(longer, size(probe) / size(reference))
}

/// The middle factor. Between two in the middle, the value nearest to no change speaks for the machine.
fn typical_factor(mut factors: Vec<f64>) -> f64 {
    factors.sort_by(f64::total_cmp);
    let lower = factors[(factors.len() - 1) / 2];
    let upper = factors[factors.len() / 2];
    1.0_f64.max(lower).min(upper)
}
