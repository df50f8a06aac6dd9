//! What holds back a job in which no rank holds up the others.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use marey_format::internal::Nanos;
use marey_graph::{Cost, Edits, Job, StepProfile};
use marey_text::{from_to, percent};
use serde::Serialize;

use crate::peers::Peers;
use crate::{mean, ratio, share, starvation};

const LEAST_GAIN: f64 = 0.05;

#[derive(Debug, Serialize)]
pub struct Bottleneck {
    pub kind: &'static str,
    /// Mean per steady step, if it were gone altogether.
    pub gain_ns: Nanos,
    pub text: String,
    pub advice: &'static str,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Kind {
    InputPipeline,
    Gc,
    CpuContention,
    HostBound,
    Synchronisation,
    ExposedCommunication,
    PipelineBubble,
}

/// Means per steady step.
pub(crate) type Gains = BTreeMap<Kind, Nanos>;

/// There are none where rows are missing, since work that was lost would look like time to be gained.
pub(crate) fn gains(job: &Job, peers: &Peers) -> Gains {
    if job.has_lost_work() {
        return Gains::new();
    }
    let has = |cost: Cost| peers.ranks.iter().flat_map(|rank| &rank.steps).any(|(_, step)| step.costs[cost] > Nanos(0));
    let without = |costs: &[Cost]| Edits { removed: costs.to_vec(), ..Edits::default() };
    let mut edits = Vec::new();
    if has(Cost::Loading) {
        edits.push((Kind::InputPipeline, without(&[Cost::Loading])));
    }
    if has(Cost::Gc) {
        edits.push((Kind::Gc, without(&[Cost::Gc])));
    }
    let relief = starvation::relief(job, peers);
    if peers.has_device_work && !peers.lacks_hosts {
        let mut host = without(&[Cost::Work, Cost::Stall]);
        host.removed.extend(relief.is_none().then_some(Cost::RunQueue));
        edits.push((Kind::HostBound, host));
        edits.push((Kind::Synchronisation, Edits { without_synchronisation: true, ..Edits::default() }));
    }
    // What starved threads take for a transfer says nothing of the link.
    let are_transfers_starved = relief.is_some() && starvation::has_host_transfers(job);
    if !are_transfers_starved && job.parts.iter().any(|part| !part.calls.is_empty()) {
        edits.push((Kind::ExposedCommunication, Edits { transfer_factor: Some(0.0), ..Edits::default() }));
    }
    edits.extend(relief.map(|relief| (Kind::CpuContention, relief)));

    let mut gains = Gains::new();
    for (kind, edits) in edits {
        gains.insert(kind, peers.mean_step - mean(job.steady_durations(&job.replay(&edits))));
    }
    // No edit of costs changes a schedule, so this is the time in which even the busiest rank has nothing to do.
    if peers.stages.len() > 1 && !are_transfers_starved && job.doubts.is_empty() {
        let busy =
            |step: &StepProfile| if peers.has_device_work { step.costs[Cost::Device] } else { step.costs.total() };
        let busiest = peers.ranks.iter().map(|rank| mean(rank.each_step(busy))).max().unwrap_or_default();
        let transfers = gains.get(&Kind::ExposedCommunication).copied().unwrap_or_default();
        gains.insert(Kind::PipelineBubble, peers.mean_step - busiest - transfers);
    }
    gains
}

/// Those that are worth it, ordered by gain.
pub(crate) fn bottlenecks(gains: Gains, mean_step: Nanos) -> Vec<Bottleneck> {
    let least = share(mean_step, LEAST_GAIN).max(Nanos(1));
    let worthwhile = gains.into_iter().filter(|&(_, gain)| gain >= least);
    let mut found: Vec<_> = worthwhile.map(|(kind, gain)| describe(kind, gain, mean_step)).collect();
    found.sort_by_key(|bottleneck| Reverse(bottleneck.gain_ns));
    found
}

fn describe(kind: Kind, gain_ns: Nanos, mean_step: Nanos) -> Bottleneck {
    let idle_stage =
        format!("even the busiest stage is idle for {} of a step; with no bubble", percent(ratio(gain_ns, mean_step)));
    let (kind, claim, advice) = match kind {
        Kind::InputPipeline => (
            "input_pipeline",
            "the job waits for its input; with data always ready",
            "Give the DataLoader more workers or more prefetching, or make each sample cheaper to read and decode.",
        ),
        Kind::Gc => (
            "gc",
            "the job stops for Python's garbage collector; without it",
            "Call gc.freeze() after set-up, or collect by hand at longer intervals.",
        ),
        Kind::CpuContention => (
            "cpu_contention",
            "the job is short of CPUs, and its threads queue for one; with a CPU for each",
            "Find what else runs on its cores, such as another job, loader workers, too many OpenMP threads or more \
             ranks than cores, and check the container's CPU limit. Judge Gloo's transfers only afterwards.",
        ),
        Kind::HostBound => (
            "host_bound",
            "the GPU waits for the host to launch its work; with a host that took no time",
            "Launch fewer and larger kernels: torch.compile, CUDA graphs, fused optimizers or a larger batch. A profiler \
             slows the host too, so check the step time without it.",
        ),
        Kind::Synchronisation => (
            "synchronisation",
            "the host waits for the GPU, which then waits for the host; if the host never waited",
            "Look for .item(), .cpu(), printing of tensors, masks as indices, and copies without non_blocking=True.",
        ),
        Kind::ExposedCommunication => (
            "exposed_communication",
            "communication is not hidden behind computation; with transfers that took no time",
            "Overlap it (bucket sizes, prefetching, async_op), send less (lower precision, gradient accumulation), and \
             compare the bus bandwidth in `marey stragglers` with what the links should give.",
        ),
        Kind::PipelineBubble => {
            ("pipeline_bubble", &*idle_stage, "Use more microbatches, or an interleaved or zero-bubble schedule.")
        }
    };
    let text = format!("{claim}, the step would go {}", from_to(mean_step, mean_step - gain_ns));
    Bottleneck { kind, gain_ns, text, advice }
}
