//! Each step as it would have been on a quiet machine, and how much of it goes to each resource.

use std::collections::BTreeMap;

use marey_format::internal::Nanos;
use marey_graph::{Cost, Edits, Error, Job, StepNumber, share};

/// A resource's part in a step is found by making it faster by this share, and seeing what the step gains.
const NUDGE: f64 = 0.1;

/// One step, replayed with no time in the run queue. The other fields add up to `duration`.
#[derive(Clone, Copy, Default)]
pub(crate) struct QuietStep {
    pub duration: Nanos,
    /// Computing on the host.
    pub host: Nanos,
    /// Computing on the device.
    pub device: Nanos,
    /// Loading and sleep.
    pub pauses: Nanos,
    /// The remainder: transfers, latencies, and waiting for ranks that are not in the trace.
    pub network: Nanos,
}

/// The job's selected steps, by number.
pub(super) fn quiet_steps(job: &Job) -> Result<BTreeMap<StepNumber, QuietStep>, Error> {
    let quiet = Edits::without([Cost::RunQueue]);
    let durations: Vec<Nanos> = job.replay(&quiet)?.durations().collect();
    let host = time_on(job, &quiet, &durations, &[Cost::Cpu, Cost::Gc])?;
    let device = time_on(job, &quiet, &durations, &[Cost::Device])?;
    let pauses = time_on(job, &quiet, &durations, &[Cost::DataLoading, Cost::Stall])?;

    let mut steps = BTreeMap::new();
    for (index, step) in job.steps().iter().enumerate().filter(|(_, step)| step.selected) {
        let quiet_step = QuietStep {
            duration: durations[index],
            host: host[index],
            device: device[index],
            pauses: pauses[index],
            network: durations[index] - host[index] - device[index] - pauses[index],
        };
        steps.insert(step.number, quiet_step);
    }
    Ok(steps)
}

/// How much of each step goes to these costs. `durations` are those of the steps under `edits`.
fn time_on(job: &Job, edits: &Edits, durations: &[Nanos], costs: &[Cost]) -> Result<Vec<Nanos>, Error> {
    let mut nudged = edits.clone();
    for (index, process) in job.processes().iter_enumerated() {
        let edit = nudged.process(index);
        for step in &process.profile {
            for &cost in costs {
                edit.scale(step.number, cost, 1.0 - NUDGE);
            }
        }
    }
    let faster = job.replay(&nudged)?;
    Ok(durations.iter().zip(faster.durations()).map(|(&usual, faster)| share(usual - faster, 1.0 / NUDGE)).collect())
}
