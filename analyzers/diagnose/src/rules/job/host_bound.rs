//! `host_bound`: The GPU runs kernels faster than the CPU launches them. Launch fewer and larger ones: compile the
//! model, use CUDA graphs, or raise the batch size.
//!
//! ```diff
//!  model = model.to(device)
//! +model = torch.compile(model, mode="reduce-overhead")
//! ```
//!
//! This is what remains after the more specific problems on the CPU are fixed. The gain is that of a CPU that takes no
//! time, so it is an upper bound. marey takes the cost of its own recording out. For another profiler's trace, it says
//! how much may be that profiler's cost.

use std::ops::Range;

use marey_format::internal::{Nanos, RankTime};
use marey_graph::{Cost, Edits, Error, HostState, SpanCounts, StepProfile, length, mean, median, ratio, share};
use marey_text::time;

use crate::compare::levelling;
use crate::look::{Charge, Step, Work, find_places};
use crate::rules::candidate::{Advice, Candidate, JobRule};
use crate::rules::context::Context;

pub(super) const RULE: JobRule = JobRule { kind: "host_bound", takes_from: &[], detect };

/// With fewer kernels in a step, it is not their launches that take the host's time.
const FEWEST_KERNELS: i64 = 10;
/// With a GPU that is busy for this share of a step, no host can gain enough to be named.
const BUSY: f64 = 0.95;

/// What marey adds to an operator and, with CUPTI, to an API call. These are low estimates, so that no more is taken
/// out than was added. docs/benchmarks.md has the measured costs.
const OWN_COST: Overhead = Overhead { operator: Nanos(300), api_call: Nanos(1_000), python_call: Nanos(0) };
/// The most that torch.profiler is taken to add, with shapes and stacks.
const PROFILERS_COST: Overhead = Overhead { operator: Nanos(5_000), api_call: Nanos(2_000), python_call: Nanos(1_000) };

const LAUNCH_LESS: Advice = Advice {
    text: "Launch fewer and larger kernels: compile the model, replay it as CUDA graphs if its shapes are fixed, or raise the \
           batch size.",
    example: "model = torch.compile(model, mode=\"reduce-overhead\")",
};
const CAPTURE_THE_REST: Advice = Advice {
    text: "The job replays CUDA graphs already, so the host's time is outside them. Capture more of the step, or raise the \
           batch size.",
    example: "",
};

const LOOK_INTO_THE_CALL: Advice = Advice {
    text: "Fewer kernels would not help, since one call holds the host up. It may load its kernel for the first time, or wait \
           for something that the trace does not show. Record later steps, or look at that call with Nsight Systems.",
    example: "",
};

struct Overhead {
    operator: Nanos,
    api_call: Nanos,
    python_call: Nanos,
}

impl Overhead {
    fn of(&self, profile: &StepProfile) -> Nanos {
        let SpanCounts { operators, api_calls, python_calls } = profile.span_counts;
        Nanos(operators * self.operator.0 + api_calls * self.api_call.0 + python_calls * self.python_call.0)
    }
}

fn detect(context: &Context) -> Result<Option<Candidate>, Error> {
    let peers = context.peers;
    let Some(first) = peers.ranks.first().filter(|_| context.has_hosts_and_gpus()) else { return Ok(None) };
    let kernel_count = |profile: &StepProfile| profile.kernels.iter().map(|(_, total)| total.calls).sum::<i64>();
    let kernels = peers.profiles().map(kernel_count).max().unwrap_or(0);
    let has_operators = peers.profiles().any(|profile| profile.has_operators);
    let on_device = mean(first.costs(Cost::Device));
    if has_operators && kernels < FEWEST_KERNELS {
        return Ok(None);
    }
    if peers.ranks.len() == 1 && (BUSY..=1.0).contains(&ratio(on_device, peers.mean_step)) {
        return Ok(None);
    }
    if has_operators && hosts_keep_ahead(context)? {
        return Ok(None);
    }

    let mut edits = Edits::without([Cost::Cpu, Cost::Stall]);
    // A starved job's time in the run queue is a bottleneck of its own.
    if context.starvation.is_none() {
        edits.removed.push(Cost::RunQueue);
    }
    let typical = context.surveyor()?.tried_steps().next();
    let replays_graphs = typical.is_some_and(|step| step.api_calls().any(|call| call.name.contains("GraphLaunch")));
    let claim = "the GPU waits for the host to launch its work; with a host that took no time";
    let advice = match replays_graphs {
        _ if typical.is_some_and(waits_for_one_call) => LOOK_INTO_THE_CALL,
        true => CAPTURE_THE_REST,
        false => LAUNCH_LESS,
    };
    let mut candidate = Candidate::new(edits, claim, advice).priced_by_idle_gpu(context);
    if let Some(step) = typical {
        candidate = candidate.with_evidence(launches_in_words(step)).at(busiest_places(step));
    }

    let is_imported = first.description.source.is_some();
    let overhead = if is_imported { PROFILERS_COST } else { OWN_COST };
    let priced = first.steps.iter().map(|step| step.profile).filter(|profile| profile.has_operators == has_operators);
    let cost = mean(priced.map(|profile| overhead.of(profile).min(profile.costs[Cost::Cpu])));
    if cost < share(peers.mean_step, 0.01) {
        return Ok(Some(candidate));
    }
    if is_imported {
        let evidence = format!("up to {} of the host's time may be the profiler's; time a step without it", time(cost));
        return Ok(Some(candidate.with_evidence([evidence])));
    }
    let mut unrecorded = Edits::default();
    for rank in &peers.ranks {
        let without = rank.per_step(|profile| (profile.costs[Cost::Cpu] - OWN_COST.of(profile)).max(Nanos(0)));
        levelling::set_cost(&mut unrecorded, rank, Cost::Cpu, without);
    }
    candidate.unrecorded = Some(unrecorded);
    Ok(Some(candidate.with_evidence([format!("the recording's own cost, about {} a step, is taken out", time(cost))])))
}

/// Whether every host is quicker than its GPU, and the GPUs that were looked at never run dry. It spares a large job a
/// replay for which all its ranks would be read again.
fn hosts_keep_ahead(context: &Context) -> Result<bool, Error> {
    let is_quicker = |rank: &marey_graph::Peer| {
        let on_host: Nanos =
            [Cost::Cpu, Cost::Stall, Cost::RunQueue].into_iter().map(|cost| mean(rank.costs(cost))).sum();
        on_host < share(mean(rank.costs(Cost::Device)), 0.5)
    };
    let is_fed = |step: &Step| step.starved_in(&step.time) < share(length(&step.time), 0.01);
    Ok(context.peers.ranks.iter().all(is_quicker) && context.surveyor()?.tried_steps().all(is_fed))
}

/// Whether most of the GPU's idling is during the host's longest stretch in one operator.
fn waits_for_one_call(step: &Step) -> bool {
    let half_of_idling = share(step.starved_in(&step.time), 0.5);
    let in_operators = step.host().filter(|piece| piece.state == HostState::Working && piece.operator.is_some());
    let idle_during = |time: &Range<RankTime>| {
        let overlap = |work: &Work| (work.time.end.min(time.end) - work.time.start.max(time.start)).max(Nanos(0));
        length(time) - step.work.iter().map(overlap).sum::<Nanos>()
    };
    in_operators.max_by_key(|piece| length(&piece.time)).is_some_and(|piece| idle_during(&piece.time) > half_of_idling)
}

fn launches_in_words(step: &Step) -> Option<String> {
    let usual = median(step.work.iter().map(|work| work.length()))?;
    Some(format!("a step has {} kernels and copies, and the median one takes {}", step.work.len(), time(usual)))
}

/// Of the time in operators and the calls that they make.
fn busiest_places(step: &Step) -> Vec<crate::model::Place> {
    let in_model = |piece: &marey_graph::HostPiece| piece.operator.is_some() || piece.module.is_some();
    let working = step.host().filter(|piece| piece.state == HostState::Working && in_model(piece));
    let times: marey_graph::Intervals = working.map(|piece| piece.time).collect();
    find_places(step.detail, &times.iter().map(Charge::of_host).collect::<Vec<_>>(), 1)
}

#[cfg(test)]
mod tests {
    use expect_test::expect;
    use marey_format::internal::words;

    use crate::testing::{bottleneck, on_gpus};

    #[test]
    fn kernels_that_are_shorter_than_their_launches_leave_the_gpu_idle() {
        let expected = expect![[r#"
            the GPU waits for the host to launch its work; with a host that took no time, the average step would go from 3.5 ms to 404 us
            at aten::mm, 4.0 ms
            - a step has 400 kernels and copies, and the median one takes 1.0 us
            - the recording's own cost, about 521 us a step, is taken out
            try: Launch fewer and larger kernels: compile the model, replay it as CUDA graphs if its shapes are fixed, or raise the batch size."#]];
        expected.assert_eq(&bottleneck("host_bound", on_gpus(&["kernels 400 0.001, sync"])));
        assert_eq!(bottleneck("host_bound", on_gpus(&["kernels 40 1, sync"])), "none");
    }

    #[test]
    fn a_gpu_that_waits_for_one_long_call_is_not_told_to_launch_fewer() {
        let recordings = marey_sketch::script::record(6, |script| {
            for _ in 0..20 {
                script.operator("aten::mm", "gemm", 0.01);
            }
            script.span(words::OPERATOR, "aten::add_", |script| {
                script.call(words::API, "cudaFuncGetAttributes", 20.0);
                script.launch("add", 0.01);
            });
            script.sync();
        });
        let text = bottleneck("host_bound", recordings);
        assert!(text.contains("at aten::add_") && text.contains("one call holds the host up"), "{text}");
    }

    #[test]
    fn a_step_with_hardly_any_kernels_is_not_told_to_launch_fewer() {
        assert_eq!(bottleneck("host_bound", on_gpus(&["kernels 1 1, python 10, kernels 1 1, sync"])), "none");
    }
}
