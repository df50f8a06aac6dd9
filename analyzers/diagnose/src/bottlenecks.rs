//! What holds back a job in which no rank holds up the others.

use std::cmp::Reverse;

use marey_format::internal::Nanos;
use marey_graph::{Cost, Edits, Job};
use serde::Serialize;

use crate::peers::Peers;
use crate::text::{from_to, percent};
use crate::{mean, ratio, share};

const LEAST_GAIN: f64 = 0.05;

#[derive(Debug, Serialize)]
pub struct Bottleneck {
    pub kind: &'static str,
    /// Mean per steady step, if it were gone altogether.
    pub gain_ns: Nanos,
    pub text: String,
    pub advice: &'static str,
}

/// Ordered by gain.
pub(crate) fn bottlenecks(job: &Job, peers: &Peers) -> Vec<Bottleneck> {
    let has = |cost: Cost| peers.ranks.iter().flat_map(|rank| &rank.steps).any(|(_, step)| step.costs[cost] > Nanos(0));
    let without = |costs: &[Cost]| Edits { removed: costs.to_vec(), ..Edits::default() };
    let feeds_device = peers.has_device_work && !peers.lacks_hosts;
    let candidates = [
        (
            "input_pipeline",
            has(Cost::Loading).then(|| without(&[Cost::Loading])),
            "the job waits for its input; with data always ready",
            "Give the DataLoader more workers or more prefetching, or make each sample cheaper to read and decode.",
        ),
        (
            "gc",
            has(Cost::Gc).then(|| without(&[Cost::Gc])),
            "the job stops for Python's garbage collector; without it",
            "Call gc.freeze() after set-up, or collect by hand at longer intervals.",
        ),
        (
            "host_bound",
            feeds_device.then(|| without(&[Cost::Work, Cost::Stall, Cost::RunQueue])),
            "the GPU waits for the host to launch its work; with a host that took no time",
            "Launch fewer and larger kernels: torch.compile, CUDA graphs, fused optimizers or a larger batch. A profiler \
             slows the host too, so check the step time without it.",
        ),
        (
            "synchronisation",
            feeds_device.then(|| Edits { without_synchronisation: true, ..Edits::default() }),
            "the host waits for the GPU, which then waits for the host; if the host never waited",
            "Look for .item(), .cpu(), printing of tensors, masks as indices, and copies without non_blocking=True.",
        ),
        (
            "exposed_communication",
            job.parts
                .iter()
                .any(|part| !part.calls.is_empty())
                .then(|| Edits { transfer_factor: Some(0.0), ..Edits::default() }),
            "communication is not hidden behind computation; with transfers that took no time",
            "Overlap it (bucket sizes, prefetching, async_op), send less (lower precision, gradient accumulation), and \
             compare the bus bandwidth in `marey stragglers` with what the links should give.",
        ),
    ];
    let describe = |kind, gain_ns: Nanos, claim: &str, advice| {
        let step = from_to(peers.mean_step, peers.mean_step - gain_ns);
        Bottleneck { kind, gain_ns, text: format!("{claim}, the step would go {step}"), advice }
    };
    let replayed = candidates.into_iter().filter_map(|(kind, edits, claim, advice)| {
        Some(describe(kind, peers.mean_step - mean(job.steady_durations(&job.replay(&edits?))), claim, advice))
    });
    let mut found: Vec<_> = replayed.collect();

    // No edit of costs changes a schedule, so this is the time in which even the busiest rank has nothing to do.
    if peers.stages.len() > 1 {
        let busy = |step: &marey_graph::StepProfile| {
            if peers.has_device_work { step.costs[Cost::Device] } else { step.costs.total() }
        };
        let busiest = peers.ranks.iter().map(|rank| mean(rank.each_step(busy))).max().unwrap_or_default();
        let transfers = found.iter().find(|it| it.kind == "exposed_communication").map_or(Nanos(0), |it| it.gain_ns);
        let idle = peers.mean_step - busiest - transfers;
        let claim = format!(
            "even the busiest stage is idle for {} of a step; with no bubble",
            percent(ratio(idle, peers.mean_step))
        );
        found.push(describe(
            "pipeline_bubble",
            idle,
            &claim,
            "Use more microbatches, or an interleaved or zero-bubble schedule.",
        ));
    }
    found.retain(|bottleneck| bottleneck.gain_ns >= share(peers.mean_step, LEAST_GAIN).max(Nanos(1)));
    found.sort_by_key(|bottleneck| Reverse(bottleneck.gain_ns));
    found
}
