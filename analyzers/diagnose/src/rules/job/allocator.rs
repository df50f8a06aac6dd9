//! `allocator`: PyTorch keeps asking the GPU's driver for memory instead of reusing its cache. Remove `empty_cache()`.
//! If memory is nearly full, set `PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True`.
//!
//! ```diff
//!  optimizer.step()
//! -torch.cuda.empty_cache()
//! ```
//!
//! marey looks for calls such as cudaMalloc and cudaFree in steady steps. The gain is that of a cache that is kept.

use marey_graph::{Error, HostState, length};
use marey_text::{count, time};

use crate::look::{Found, Step, Steps};
use crate::rules::candidate::{Advice, Candidate, JobRule};
use crate::rules::context::Context;
use crate::rules::shared_advice::{FOR_THE_ALLOCATOR, is_allocator_call};

pub(super) const RULE: JobRule = JobRule { kind: "allocator", takes_from: &["synchronisation", "host_bound"], detect };

const FOR_PINNING: Advice = Advice {
    text: "Pinned memory is reserved again and again. Pin a few buffers once, and copy into them.",
    example: "buffer = torch.empty(shape, pin_memory=True)  # before the loop",
};

fn detect(context: &Context) -> Result<Option<Candidate>, Error> {
    let Some(survey) = context.survey(Steps::WithOperators, look)? else { return Ok(None) };
    // A new longest batch makes the cache grow once.
    if survey.steps_with_it < 2 {
        return Ok(None);
    }
    let advice = if survey.main_label() == "pinned" { FOR_PINNING } else { FOR_THE_ALLOCATOR };
    let claim = format!(
        "the allocator calls the driver in {} of {}, for {} each; with its cache kept",
        survey.steps_with_it,
        count(survey.step_count, "step"),
        time(survey.time_in_a_step_with_it())
    );
    Ok(Some(Candidate::from_survey(survey, claim, advice)))
}

fn look(step: &Step, found: &mut Found) {
    let calls = step.host().filter(|piece| piece.is_api_call() && is_allocator_call(piece.name));
    for call in calls {
        // Freeing waits for the whole device.
        if call.state == HostState::Waiting {
            found.skip_waits(step.waits_in(&call.time));
        }
        found.tally(if call.name.contains("Host") { "pinned" } else { "device" }, length(&call.time));
        found.shorten_host(call.time, 0.0);
    }
}

#[cfg(test)]
mod tests {
    use expect_test::expect;
    use marey_format::internal::words;
    use marey_sketch::script;

    use crate::testing::bottleneck;

    fn allocating_in(is_allocating: fn(i64) -> bool) -> String {
        let job = script::record(9, |job| {
            if is_allocating(job.step) {
                job.span(words::OPERATOR, "aten::empty", |job| job.call(words::API, "cudaMalloc", 30.0));
            }
            job.operator("aten::mm", "gemm", 20.0);
            job.sync();
        });
        bottleneck("allocator", job)
    }

    #[test]
    fn a_cache_that_grows_once_is_no_churn() {
        let expected = expect![[r#"
            the allocator calls the driver in 4 of 8 steps, for 30 ms each; with its cache kept, the average step would go from 35 to 20 ms
            at aten::empty, 15 ms
            try: Remove any call of empty_cache()"#]];
        expected.assert_eq(&allocating_in(|step| step % 2 == 0));
        assert_eq!(allocating_in(|step| step == 5), "none");
    }
}
