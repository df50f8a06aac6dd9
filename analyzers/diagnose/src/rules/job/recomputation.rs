//! `recomputation`: Activation checkpointing repeats the forward pass although the GPU has memory to spare. Checkpoint
//! fewer layers.
//!
//! ```diff
//! -x = checkpoint(block, x, use_reentrant=False)
//! +x = block(x)
//! ```
//!
//! marey reports this only if half of the GPU's memory is free. Not all activations may fit, so the gain is a range.

use marey_graph::Error;
use marey_text::{percent, time};

use crate::look::{Found, Sample, Step, Steps};
use crate::rules::candidate::{Advice, Assumption, Candidate, JobRule};
use crate::rules::context::Context;

pub(super) const RULE: JobRule = JobRule { kind: "recomputation", takes_from: &[], detect };

/// With more of the GPU's memory in use, the activations are unlikely to fit.
const MOST_MEMORY_SHARE: f64 = 0.5;

const ASSUMPTION: Assumption =
    Assumption { text: "the activations of half of those layers, or of all, fit in memory", sure_share: 0.5 };
const ADVICE: Advice = Advice {
    text: "Checkpoint fewer layers, or none, and watch the peak memory of the fullest rank.",
    example: "x = checkpoint(block, x, use_reentrant=False) if index % 2 else block(x)",
};

fn detect(context: &Context) -> Result<Option<Candidate>, Error> {
    let Some(survey) = context.survey(Steps::WithOperators, look)? else { return Ok(None) };
    let Some(used) = context.sample()?.and_then(Sample::memory_share).filter(|&used| used <= MOST_MEMORY_SHARE) else {
        return Ok(None);
    };
    let claim =
        format!("the backward pass computes activations again for {} a step; with them kept", time(survey.time));
    let evidence = format!("tensors take {} of the GPU's memory at their peak", percent(used));
    Ok(Some(Candidate::from_survey(survey, claim, ADVICE).with_evidence([evidence]).assuming(ASSUMPTION)))
}

fn look(step: &Step, found: &mut Found) {
    for work in &step.work {
        if Sample::is_forward_operator(work.operator) && step.is_in_backward(work.asked_at) {
            found.shorten(work, 0.0);
        }
    }
}

#[cfg(test)]
mod tests {
    use expect_test::expect;
    use marey_format::internal::Step;
    use marey_sketch::{change_rows, script};

    use crate::testing::bottleneck;

    fn with_peak(gibibytes: i64) -> String {
        let mut job = script::record(6, |job| {
            job.operator("aten::linear", "gemm", 10.0);
            job.backward(|job| {
                job.operator("aten::linear", "gemm", 10.0);
                job.operator("aten::mm", "gemm", 20.0);
            });
            job.sync();
        });
        change_rows(&mut job[0].tables.steps, |row| Step { memory_peak_bytes: Some(gibibytes << 30), ..row });
        bottleneck("recomputation", job)
    }

    #[test]
    fn it_is_needless_only_while_memory_is_free() {
        let expected = expect![[r#"
            the backward pass computes activations again for 10 ms a step; with them kept, the average step would go from 40 ms to between 30 ms and 35 ms
            at aten::linear, 10 ms
            - tensors take 20% of the GPU's memory at their peak
            - this assumes that the activations of half of those layers, or of all, fit in memory
            try: Checkpoint fewer layers, or none, and watch the peak memory of the fullest rank."#]];
        expected.assert_eq(&with_peak(8));
        assert_eq!(with_peak(35), "none");
    }
}
