//! A scenario's prediction: its step with an interval, what the step consists of, and whether it fits in memory.

use marey_format::internal::Nanos;

use super::prediction::Prediction;
use super::scenario::Scenario;
use super::trial::{Lean, Trial, run_trial};
use crate::base::{Bounds, Bytes, Config, Error, NINE_IN_TEN, Notes, Side, Time, check_length, mean};
use crate::measure::Worker;
use crate::model::{ANOTHER_GPU, ANOTHER_RUN, USABLE_SHARE, transfer_bounds};

/// How much further the time on another GPU may be off where no kernel has a name.
const UNNAMED_KERNELS: f64 = 0.3;
/// The share of the step that the host must fill to be said to bound it.
const HOST_BOUND_SHARE: f64 = 0.75;

pub(super) fn estimate(scenario: &Scenario, notes: &mut Notes) -> Result<Prediction, Error> {
    let likeliest = run_trial(scenario, Lean::NONE)?;
    let step = likeliest.step;
    check_length("run that way, the trace's steps", step)?;
    let low_step_ns = bound(scenario, step, Side::Low)?;
    let high_step_ns = bound(scenario, step, Side::High)?;
    check_length("run that way, the trace's steps", high_step_ns)?;

    let without_transfers = run_trial(scenario, Lean { links: 0.0, ..Lean::NONE })?.step.min(step);
    let compute_ns = likeliest.busy.rounded().min(without_transfers);
    let is_host_bound = is_host_bound(scenario, &likeliest);
    if is_host_bound {
        notes.warn(
            "the host bounds the step: it takes longer to load and launch the work than the GPU takes to do it. Its time is \
             as recorded, the profiler's own cost included",
        );
    }

    if scenario.is_from_a_pair_of_gpus() {
        notes.warn(
            "two GPUs of a node may share a link that more do not, so the interval is wide; record on four or more",
        );
    }

    let config = scenario.config();
    let recorded = scenario.run.config();
    let fit = memory_fit(scenario, config == recorded, notes);
    Ok(Prediction {
        predicted_step_ns: step,
        low_step_ns,
        high_step_ns,
        compute_ns,
        exposed_communication_ns: step - without_transfers,
        idle_ns: without_transfers - compute_ns,
        samples_per_second: samples_per_second(scenario, &config, step),
        peak_memory_bytes: fit.peak.map(Bytes::whole),
        device_memory_bytes: fit.capacity.map(Bytes::whole),
        fits: fit.fits,
        is_host_bound,
        recorded: Some(recorded),
        measured_step_ns: Some(scenario.run.measured_step()),
        config,
    })
}

/// Each uncertain cost goes to its bound in turn, and the effects add as independent errors do.
fn bound(scenario: &Scenario, step: Nanos, side: Side) -> Result<Nanos, Error> {
    let run = scenario.run;
    let mut log_error = ANOTHER_RUN.hypot(NINE_IN_TEN * run.unsteadiness());
    if !run.job.doubts().is_empty() {
        log_error += ANOTHER_RUN;
    }
    for lean in leans(scenario, side) {
        let effect = Time::at_least_one(run_trial(scenario, lean)?.step) / Time::at_least_one(step);
        log_error = log_error.hypot(effect.ln());
    }
    Ok((Time::from(step) * (side.sign() * log_error).exp()).rounded())
}

/// One for each cost that is uncertain in this scenario.
fn leans(scenario: &Scenario, side: Side) -> Vec<Lean> {
    let factor = |doubt: f64| (1.0 + doubt).powf(side.sign());
    let mut leans = Vec::new();
    if scenario.changes.iter().any(|change| change.bounds != Bounds::EXACT) {
        leans.push(Lean { batch: Some(side), ..Lean::NONE });
    }
    let moved = scenario.changes.iter().filter_map(|change| change.moved.as_ref());
    if let Some(unnamed_share) = moved.map(|moved| moved.unnamed_share).reduce(f64::max) {
        leans.push(Lean { gpu: factor(ANOTHER_GPU + UNNAMED_KERNELS * unnamed_share), ..Lean::NONE });
    }
    if scenario.changes_transfers() {
        let bounds = transfer_bounds(
            scenario.run.layout.cluster.ranks,
            scenario.cluster.ranks,
            scenario.is_from_a_pair_of_gpus(),
        );
        leans.push(Lean { links: bounds.on(side), ..Lean::NONE });
    }
    if matches!(side, Side::Low) && !scenario.transfers.added.is_empty() {
        leans.push(Lean { without_run_queue: true, ..Lean::NONE });
    }
    leans
}

fn is_host_bound(scenario: &Scenario, trial: &Trial) -> bool {
    let host_time = |worker: &Worker| {
        let factors = scenario.changes[worker.process].factors;
        worker.load.feeding * factors.feeding + worker.load.loading * factors.loading + worker.load.pauses
    };
    let least = trial.busy.max(Time::from(trial.step) * HOST_BOUND_SHARE);
    scenario.run.layout.is_on_gpus && scenario.run.steady_workers().any(|worker| host_time(worker) > least)
}

/// On the fullest device.
#[derive(Default)]
struct MemoryFit {
    peak: Option<Bytes>,
    capacity: Option<Bytes>,
    fits: Option<bool>,
}

fn memory_fit(scenario: &Scenario, is_as_recorded: bool, notes: &mut Notes) -> MemoryFit {
    let fullness = |&(peak, capacity): &(Bytes, Option<Bytes>)| peak / capacity.unwrap_or(Bytes(f64::MAX));
    let devices = scenario.changes.iter().filter_map(|change| Some((change.peak_memory?, change.device_memory)));
    let Some((peak, capacity)) = devices.max_by(|a, b| fullness(a).total_cmp(&fullness(b))) else {
        if scenario.run.layout.is_on_gpus && !is_as_recorded {
            notes.warn(
                "the trace has no memory readings, so nothing says that it fits; record with marey, or with \
                 profile_memory=True",
            );
        }
        return MemoryFit::default();
    };
    let Some(capacity) = capacity else { return MemoryFit { peak: Some(peak), ..MemoryFit::default() } };
    let fits = is_as_recorded || peak / capacity <= USABLE_SHARE;
    if !fits {
        notes.warn(format!(
            "it will probably not fit: tensors would need {} of the GPU's {}",
            peak.in_words(),
            capacity.in_words()
        ));
    }
    MemoryFit { peak: Some(peak), capacity: Some(capacity), fits: Some(fits) }
}

/// For the whole job. `None` if no batch size is known.
fn samples_per_second(scenario: &Scenario, config: &Config, step: Nanos) -> Option<f64> {
    config.batch_size?;
    let recorded_sizes = scenario.run.steady_workers().filter_map(|worker| worker.batch_size);
    let batch_size = match scenario.asked.batch_size {
        Some(size) => size as f64,
        None => mean(recorded_sizes.map(|size| size as f64)),
    };
    let copies = scenario.cluster.ranks / scenario.run.layout.model_ranks;
    Some(batch_size * copies as f64 * 1e9 / Time::at_least_one(step).0)
}
