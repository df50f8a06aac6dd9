//! Takes off each step what its machine could explain, so that the rest is the code's.

use marey_graph::{mean_f64, share};

use super::slowness::{Resource, explained_by_work, slowness};
use crate::diff::noise::{Comparison, Figure, Samples, compare};
use crate::diff::runs::{Run, Sides};

/// Compares the step before with that step plus only as much as the machine cannot explain.
pub(super) fn compare_without_machine(sides: &Sides, figure: Figure) -> Comparison {
    let references = &sides.before;
    let before: Vec<Samples> =
        sides.before.iter().map(|run| Discount::for_run_before(run, references).apply(run, figure)).collect();
    let after: Vec<Samples> =
        sides.after.iter().map(|run| Discount::for_run_after(run, references).apply(run, figure)).collect();
    let code = compare(&before, &after, figure);
    let step = sides.compare_quiet_steps(figure).before;
    Comparison { before: step, after: step + code.change(), margin: code.margin }
}

/// What each part of a run's steps is multiplied by.
struct Discount {
    host: f64,
    device: f64,
    pauses: f64,
    network: f64,
}

impl Discount {
    /// Brings a run of the side before to the mean speed of that side's machines.
    fn for_run_before(run: &Run, references: &[Run]) -> Self {
        let host = mean_over(references, |reference| slowness(Resource::Host, run, reference).likely);
        let device = mean_over(references, |reference| slowness(Resource::Device, run, reference).likely);
        Self { host: host.recip(), device: device.recip(), pauses: 1.0, network: 0.0 }
    }

    /// Gives a run of the side after the benefit of every doubt about its machine.
    fn for_run_after(run: &Run, references: &[Run]) -> Self {
        let host = mean_over(references, |reference| slowness(Resource::Host, run, reference).at_most);
        let device = mean_over(references, |reference| slowness(Resource::Device, run, reference).at_most);
        // A loader's workers share the CPUs, and their time in the run queue is not recorded.
        let contention = growth(run, references, |run| run.workload.contention());
        Self {
            host: host.recip(),
            device: device.recip(),
            pauses: (host.max(1.0) * contention.max(1.0)).recip(),
            network: 1.0 - network_growth(run, references).recip(),
        }
    }

    fn apply(&self, run: &Run, figure: Figure) -> Samples {
        run.quiet_samples(figure, |step| {
            share(step.host, self.host)
                + share(step.device, self.device)
                + share(step.network, self.network)
                + share(step.pauses, self.pauses)
        })
    }
}

/// The factor on the time of transfers that more collectives or more bytes account for. The rest may be the network's.
fn network_growth(run: &Run, references: &[Run]) -> f64 {
    let collectives = growth(run, references, |run| run.workload.collectives_per_step());
    let bytes = growth(run, references, |run| run.workload.bytes_per_step());
    let longer = growth(run, references, mean_network_time);
    explained_by_work(longer, collectives.max(bytes))
}

/// In nanoseconds. Never zero.
fn mean_network_time(run: &Run) -> f64 {
    Figure::Mean.over(&run.quiet_samples(Figure::Mean, |step| step.network)).max(1.0)
}

/// The run's amount over the mean of the references'.
fn growth(run: &Run, references: &[Run], amount: fn(&Run) -> f64) -> f64 {
    amount(run).max(f64::EPSILON) / mean_over(references, amount).max(f64::EPSILON)
}

fn mean_over(runs: &[Run], figure: impl Fn(&Run) -> f64) -> f64 {
    mean_f64(runs.iter().map(figure))
}
