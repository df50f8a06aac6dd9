//! `exposed_communication`: Ranks exchange data while nothing is computed. Start the transfer earlier and wait for it
//! later, or send fewer bytes.
//!
//! ```diff
//! -dist.all_reduce(total)
//! +work = dist.all_reduce(total, async_op=True)
//!  loss.backward()
//! +work.wait()
//! ```
//!
//! Only transfers that were matched on all their ranks count, and waiting for a late rank does not. The gain is that of
//! transfers that take no time, after the more specific problems of communication are fixed.

use std::sync::OnceLock;

use marey_format::internal::Nanos;
use marey_graph::{CallIndex, Edits, Error, ProcessIndex, TiVec, length, query, ti_vec};
use rustc_hash::FxHashMap;

use crate::look::{Found, Step};
use crate::rules::candidate::{Advice, Candidate, JobRule};
use crate::rules::context::Context;

pub(super) const RULE: JobRule = JobRule { kind: "exposed_communication", takes_from: &[], detect };

const THROUGH_THE_HOST: &str = "collectives that go through the host";
const GRADIENTS: &str = "all-reduces in the backward pass";
const AFTER_BACKWARD: &str = "all-reduces outside the model";
const SHARDS: &str = "gathers and reduce-scatters";
const IN_THE_MODEL: &str = "collectives inside the model";
const OTHER: &str = "other collectives";

const UNDER_DEEPSPEED: Advice = Advice {
    text: "DeepSpeed makes these calls, so they change with its zero_optimization settings. They can overlap computation only \
           with overlap_comm on and buckets smaller than the model. Stages 2 and 3 send more than stage 1, which takes more \
           memory.",
    example: "",
};

fn detect(context: &Context) -> Result<Option<Candidate>, Error> {
    let communicates = context.job.processes().iter().any(|process| !process.calls.is_empty());
    if !communicates || context.are_transfers_starved() {
        return Ok(None);
    }
    let transfers: TiVec<ProcessIndex, _> = ti_vec![OnceLock::new(); context.job.processes().len()];
    let look = |step: &Step, found: &mut Found| {
        look(step, transfers[step.process].get_or_init(|| query::transfers_of(context.job, step.process)), found);
    };
    let Some(survey) = context.surveyor()?.glance(look)? else { return Ok(None) };
    let longest = survey.main_label();
    let evidence = format!("a rank makes {} a step, with most time in {longest}", survey.count_of("collective"));
    let claim = "communication is not hidden behind computation; with transfers that took no time";
    let edits = Edits { transfer_factor: Some(0.0), ..Edits::default() };
    let is_of_zero = context.is_trained_by_deepspeed() && ![THROUGH_THE_HOST, IN_THE_MODEL].contains(&longest);
    let advice = if is_of_zero { UNDER_DEEPSPEED } else { advice(longest) };
    Ok(Some(Candidate::new(edits, claim, advice).at(survey.places).with_evidence([evidence])))
}

/// Only transfers count. The time in which a call waits for a late rank is that rank's.
fn look(step: &Step, transfers: &FxHashMap<CallIndex, Nanos>, found: &mut Found) {
    let is_ddp = step.annotations("DistributedDataParallel").next().is_some();
    let reduces_forwards = step.calls.iter().any(|(_, call)| {
        &*call.op == "all_reduce"
            && !step.is_in_backward(call.launch)
            && step.detail.host_piece_at(call.launch).module.is_some()
    });
    for (index, call) in &step.calls {
        let is_backward = step.is_in_backward(call.launch);
        let label = match &*call.op {
            _ if step.is_on_gpu && call.is_on_host() => THROUGH_THE_HOST,
            "all_gather" | "reduce_scatter" => SHARDS,
            "all_reduce" if reduces_forwards => IN_THE_MODEL,
            "all_reduce" if is_ddp => GRADIENTS,
            "all_reduce" if !is_backward && !step.backward.as_slice().is_empty() => AFTER_BACKWARD,
            "all_to_all" => IN_THE_MODEL,
            _ => OTHER,
        };
        found.count += 1;
        let transfer = transfers.get(index).copied().unwrap_or_else(|| length(&call.run));
        found.tally(label, transfer);
        // A call that the host does not wait for returns at once, and the host's later places say nothing of it.
        let waiting = call.wait.clone().filter(|wait| !wait.is_empty());
        found.charge(waiting.unwrap_or(call.launch..call.launch + Nanos(1)), transfer);
    }
}

fn advice(longest: &str) -> Advice {
    let (text, example) = match longest {
        THROUGH_THE_HOST => {
            ("Tensors on GPUs go through Gloo and the host. Use NCCL for them.", "dist.init_process_group(\"nccl\")")
        }
        GRADIENTS => (
            "Send fewer bytes or send them sooner. `marey predict --bucket-size` prices other buckets, and a hook can halve \
             float32 gradients, which rounds them. Compare the bandwidth in `marey stragglers` with the links' rating.",
            "model.register_comm_hook(None, default_hooks.bf16_compress_hook)",
        ),
        AFTER_BACKWARD => (
            "Start them sooner and wait later. For gradients, DistributedDataParallel overlaps them with the backward pass.",
            "work = dist.all_reduce(tensor, async_op=True); ...; work.wait()",
        ),
        SHARDS => (
            "Prefetch the next layers' parameters, gather in 16 bits, or shard within a node and replicate between nodes. \
             Each takes memory or rounds.",
            "block.set_modules_to_forward_prefetch(next_blocks)",
        ),
        IN_THE_MODEL => (
            "The model needs their results at once. Keep those groups within a node, split each layer over fewer ranks, or \
             normalise on each rank alone in place of SyncBatchNorm.",
            "",
        ),
        _ => (
            "Overlap them with async_op=True, or send less. Compare the bandwidth in `marey stragglers` with the links' rating.",
            "",
        ),
    };
    Advice { text, example }
}

#[cfg(test)]
mod tests {
    use expect_test::expect;

    use crate::testing::{bottleneck, on_cpus};

    const KIND: &str = "exposed_communication";

    #[test]
    fn only_a_transfer_that_no_work_hides_counts() {
        let expected = expect![[r#"
            communication is not hidden behind computation; with transfers that took no time, the average step would go from 50 to 40 ms
            - a rank makes 1 collective a step, with most time in other collectives
            try: Overlap them with async_op=True, or send less"#]];
        expected.assert_eq(&bottleneck(KIND, on_cpus(&["work 40, all_reduce 10"; 2])));
        assert_eq!(bottleneck(KIND, on_cpus(&["work 20, launch 10, work 20, wait"; 2])), "none");
    }

    #[test]
    fn waiting_for_a_late_rank_is_not_held_against_a_call() {
        let said = bottleneck(
            KIND,
            on_cpus(&["work 40, all_reduce 1, all_gather 10", "load 30, work 40, all_reduce 1, all_gather 10"]),
        );
        assert!(said.contains("with most time in gathers"), "{said}");
    }

    #[test]
    fn deepspeeds_user_is_sent_to_its_settings() {
        let mut job = on_cpus(&["work 40, all_reduce 10"; 2]);
        job[0].process.versions.insert("deepspeed".into(), "0.20".into());
        assert!(bottleneck(KIND, job).contains("try: DeepSpeed makes these calls"));
    }

    #[test]
    fn the_transfers_of_starved_ranks_are_not_held_against_the_link() {
        assert_eq!(bottleneck(KIND, on_cpus(&["contended 20, all_reduce 10"; 2])), "none");
    }
}
