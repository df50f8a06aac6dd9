//! `redundant_communication`: Gradients are reduced after every microbatch, though once for each optimizer step would
//! do.
//!
//! ```diff
//! -ddp_model(batch).sum().backward()
//! +with contextlib.nullcontext() if is_last else ddp_model.no_sync():
//! +    ddp_model(batch).sum().backward()
//! ```
//!
//! Under FSDP2, call `model.set_requires_gradient_sync(is_last)`. Each rank then keeps whole gradients until the last
//! microbatch, which takes memory.

use std::collections::BTreeMap;
use std::ops::Range;

use marey_format::internal::RankTime;
use marey_graph::{CallIndex, CollectiveCall, Cost, Error, length};

use crate::look::{Found, Step, Steps};
use crate::rules::candidate::{Advice, Candidate, JobRule};
use crate::rules::context::Context;

pub(super) const RULE: JobRule =
    JobRule { kind: "redundant_communication", takes_from: &["small_fsdp_units", "exposed_communication"], detect };

/// The annotations with which a wrapper begins a forward pass.
const DDP: &str = "DistributedDataParallel.forward";
const FSDP: &str = "FSDP::root_pre_forward";

const FOR_DDP: Advice = Advice {
    text: "Run every microbatch but the last under no_sync(), the forward pass included.",
    example: "with contextlib.nullcontext() if is_last else model.no_sync():\n    loss(model(batch)).backward()",
};
const FOR_FSDP: Advice = Advice {
    text: "Reduce only after the last microbatch. Until then each rank keeps whole gradients, which takes memory.",
    example: "model.set_requires_gradient_sync(is_last)",
};

fn detect(context: &Context) -> Result<Option<Candidate>, Error> {
    let Some(survey) = context.survey(Steps::All, look)? else { return Ok(None) };
    let claim = format!("the same gradients are reduced {:.0} times for one update; reduced once", survey.count + 1.0);
    let advice = if survey.main_label() == FSDP { FOR_FSDP } else { FOR_DDP };
    Ok(Some(Candidate::from_survey(survey, claim, advice)))
}

/// By group, the reductions that were launched in some time.
type Reductions<'a> = BTreeMap<Option<&'a str>, Vec<(CallIndex, &'a CollectiveCall)>>;

fn reductions_in<'a>(step: &Step<'a>, time: &Range<RankTime>) -> Reductions<'a> {
    let mut by_group = Reductions::new();
    for &(index, call) in step.calls_in(time) {
        if matches!(&*call.op, "all_reduce" | "reduce_scatter") {
            by_group.entry(call.group.as_deref()).or_default().push((index, call));
        }
    }
    by_group
}

fn look(step: &Step, found: &mut Found) {
    let wrapper = if step.annotations(DDP).next().is_some() { DDP } else { FSDP };
    let forwards: Vec<_> = step.annotations(wrapper).map(|(_, time)| time).collect();
    let Some(last_forward) = forwards.last() else { return };
    let updates: Vec<_> = step.annotations("Optimizer.step#").map(|(_, time)| time.start).collect();
    let update = updates.iter().copied().find(|&start| start > last_forward.start).unwrap_or(step.time.end);
    let last_round = reductions_in(step, &(last_forward.start..update));

    let mut redundant_rounds = 0;
    for pair in forwards.windows(2) {
        let pass = pair[0].start..pair[1].start;
        // With an update in between, as of a second model, both rounds are needed.
        if updates.iter().any(|start| (pass.start..last_forward.start).contains(start)) {
            continue;
        }
        let forward_end = step.backward.within(&pass).next().map_or(pair[0].end, |backward| backward.start);
        let in_forward = reductions_in(step, &(pass.start..forward_end));
        let mut is_redundant = false;
        for (group, round) in reductions_in(step, &pass) {
            // A group that reduces in the forward pass too splits tensors. The last round may also sum a loss or a
            // norm.
            let repeats = last_round.get(&group).is_some_and(|last| {
                last.len() >= round.len() && last.iter().zip(&round).all(|((_, a), (_, b))| a.bytes == b.bytes)
            });
            if repeats && !in_forward.contains_key(&group) && round.iter().any(|(_, call)| is_of_gradients(call)) {
                is_redundant = true;
                for (index, call) in round {
                    found.drop_call(index);
                    let calling = step.detail.host_piece_at(call.launch);
                    if calling.name.starts_with("c10d::") {
                        found.edit.shorten_host(calling.time, 0.0);
                    }
                    found.charge(call.launch..call.run.end.min(pass.end), length(&call.run));
                    found.tally(wrapper, length(&call.run));
                }
            }
        }
        if is_redundant {
            redundant_rounds += 1;
            remove_copies(step, found, &pass);
        }
    }
    found.count += redundant_rounds;
    // Gloo's threads take the core from the work for as long as they reduce.
    if redundant_rounds > 0 && !step.is_on_gpu {
        let queued = step.profile.costs[Cost::RunQueue];
        let for_gloo = marey_graph::ratio(queued - step.profile.foreign_queue, queued).clamp(0.0, 1.0);
        found.edit.scale(
            step.profile.number,
            Cost::RunQueue,
            1.0 - for_gloo * redundant_rounds as f64 / forwards.len() as f64,
        );
    }
}

/// A loss or a metric is far smaller.
fn is_of_gradients(call: &CollectiveCall) -> bool {
    call.bytes.is_none_or(|bytes| bytes >= 1024)
}

/// The wrappers copy the gradients into their buffers and back only when they reduce them.
fn remove_copies(step: &Step, found: &mut Found, pass: &Range<RankTime>) {
    let is_for_reducing = |moment| {
        step.detail.spans_around(moment).any(|name| name.contains("reducer::") || name.contains("post_backward_reduce"))
    };
    for kernel in step.work_in(pass).iter().filter(|work| work.kernel.is_some() && is_for_reducing(work.asked_at)) {
        found.scale(kernel, 0.0);
    }
    for piece in step.detail.host_pieces(pass.clone()).filter(|piece| is_for_reducing(piece.time.start)) {
        found.edit.shorten_host(piece.time, 0.0);
    }
}

#[cfg(test)]
mod tests {
    use expect_test::expect;

    use super::*;
    use crate::testing::{bottleneck, named, on_cpus};

    /// `load` stands for a forward pass.
    fn accumulating(program: &str) -> String {
        bottleneck("redundant_communication", named(on_cpus(&[program; 2]), DDP))
    }

    #[test]
    fn all_rounds_but_the_last_are_redundant() {
        let expected = expect![[r#"
            the same gradients are reduced 4 times for one update; reduced once, the average step would go from 84 to 54 ms
            try: Run every microbatch but the last under no_sync(), the forward pass included."#]];
        expected.assert_eq(&accumulating(&["load 1, work 10, all_reduce 10"; 4].join(", ")));
    }

    #[test]
    fn a_job_that_reduces_once_is_left_alone() {
        assert_eq!(accumulating(&format!("{}, all_reduce 10", ["load 1, work 10"; 4].join(", "))), "none");
    }
}
