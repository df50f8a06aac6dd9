//! `small_collectives`: Many small collectives follow each other, and each pays the network's latency. Send one buffer.
//!
//! ```diff
//! -for tensor in tensors:
//! -    dist.all_reduce(tensor)
//! +flat = torch.cat([tensor.flatten() for tensor in tensors])
//! +dist.all_reduce(flat)
//! ```
//!
//! marey looks for 8 or more collectives of up to 1 MiB in a row, outside the model. The gain is that of one call with
//! all their bytes.

use marey_format::internal::Nanos;
use marey_graph::{CallIndex, CollectiveCall, Error, Intervals};
use marey_text::bytes;

use crate::look::{Found, Step, Steps};
use crate::rules::candidate::{Advice, Candidate, JobRule};
use crate::rules::context::Context;

pub(super) const RULE: JobRule =
    JobRule { kind: "small_collectives", takes_from: &["exposed_communication", "host_code", "host_bound"], detect };

const LARGEST_SMALL_BYTES: i64 = 1 << 20;
const FEWEST_CALLS: usize = 8;
/// What the merged call is taken to move, with the copy into its buffer. A byte a nanosecond is 1 GB/s.
const BYTES_PER_NS_ON_HOSTS: f64 = 1.0;
const BYTES_PER_NS_ON_GPUS: f64 = 10.0;

const ADVICE: Advice = Advice {
    text: "Put the tensors into one buffer, and make one call. For gradients, DistributedDataParallel does that.",
    example: "flat = torch.cat([tensor.flatten() for tensor in tensors])\ndist.all_reduce(flat)",
};

const FOR_ZERO_GATHERS: Advice = Advice {
    text: "These are most likely DeepSpeed's gathers of small parameters, one for each. Stage 2 makes none, if the model fits \
           with it. Otherwise join small parameters into larger ones.",
    example: "",
};
const GATHERS: &str = "gathers";

fn detect(context: &Context) -> Result<Option<Candidate>, Error> {
    let Some(survey) = context.survey(Steps::WithOperators, look)? else { return Ok(None) };
    let size = bytes((survey.amount / survey.count.max(1.0)) as i64);
    let claim = format!("the job makes {:.0} collectives of about {size} in a row; merged", survey.count);
    let is_of_zero = context.is_trained_by_deepspeed() && survey.main_label() == GATHERS;
    Ok(Some(Candidate::from_survey(survey, claim, if is_of_zero { FOR_ZERO_GATHERS } else { ADVICE })))
}

type Call<'a> = (CallIndex, &'a CollectiveCall);

fn look(step: &Step, found: &mut Found) {
    // Inside the model, each call needs the result of the one before.
    let is_mergeable = |call: &CollectiveCall| {
        call.bytes.is_some_and(|size| size <= LARGEST_SMALL_BYTES)
            && !call.pattern.is_message()
            && !step.is_in_backward(call.launch)
            && step.detail.host_piece_at(call.launch).module.is_none()
    };
    let belong_together = |(_, first): &Call, (_, next): &Call| {
        first.op == next.op
            && first.group == next.group
            && is_mergeable(first)
            && is_mergeable(next)
            && !step.work_in(&(first.launch..next.launch)).iter().any(|work| work.by_name.is_arithmetic)
    };
    for run in step.calls.chunk_by(belong_together).filter(|run| run.len() >= FEWEST_CALLS) {
        merge(step, run, found);
    }
}

fn merge(step: &Step, run: &[Call], found: &mut Found) {
    let [dropped @ .., (last_index, last)] = run else { return };
    let dropped_bytes: i64 = dropped.iter().filter_map(|(_, call)| call.bytes).sum();
    let rate = if last.is_on_host() { BYTES_PER_NS_ON_HOSTS } else { BYTES_PER_NS_ON_GPUS };
    for &(index, _) in dropped {
        found.drop_call(index);
    }
    found.lengthen_call(*last_index, Nanos((dropped_bytes as f64 / rate) as i64));
    found.count += run.len();
    found.tally(if &*last.op == "all_gather" { GATHERS } else { "other calls" }, last.launch - run[0].1.launch);
    found.amount += (dropped_bytes + last.bytes.unwrap_or(0)) as f64;

    // The calls' own cost goes too, and the loop around them. What a CPU computes between them stays.
    let calling = run[0].1.launch..last.launch;
    let computing: Intervals =
        step.work_in(&calling).iter().filter(|_| !step.is_on_gpu).map(|work| work.time.clone()).collect();
    for time in computing.gaps_in(&calling) {
        found.shorten_host(time, 0.0);
    }
    if step.is_on_gpu {
        found.charge(calling, dropped.iter().map(|(_, call)| marey_graph::length(&call.run)).sum());
    }
}

#[cfg(test)]
mod tests {
    use expect_test::expect;

    use crate::testing::{bottleneck, on_cpus};

    fn reducing(each: &str) -> String {
        let program = format!("work 20, {}", [each; 20].join(", "));
        bottleneck("small_collectives", on_cpus(&[&program, &program]))
    }

    #[test]
    fn the_calls_own_cost_is_priced_with_their_transfers() {
        let expected = expect![[r#"
            the job makes 20 collectives of about 1.0 kB in a row; merged, the average step would go from 60 to 22 ms
            try: Put the tensors into one buffer, and make one call"#]];
        expected.assert_eq(&reducing("python 1, all_reduce 1"));
    }

    #[test]
    fn calls_with_products_between_them_cannot_be_merged() {
        assert_eq!(reducing("work 1, all_reduce 1"), "none");
    }
}
