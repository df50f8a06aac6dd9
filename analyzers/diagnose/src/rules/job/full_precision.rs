//! `full_precision`: Matrix products run in float32, without the GPU's tensor cores. Use TF32 or autocast. Both round
//! more, so check your results.
//!
//! ```diff
//! -torch.set_float32_matmul_precision("highest")
//! +torch.set_float32_matmul_precision("high")
//! ```
//!
//! Convolutions count too. The work must still be done, so the gain is a range.

use marey_gpus::Precision;
use marey_graph::Error;
use marey_text::time;

use crate::look::{Found, Step, Steps};
use crate::rules::candidate::{Advice, Assumption, Candidate, JobRule};
use crate::rules::context::Context;

pub(super) const RULE: JobRule = JobRule { kind: "full_precision", takes_from: &[], detect };

/// Far less than the ratio of the ratings, since memory and casts then take their part.
const FACTOR: f64 = 1.0 / 3.0;
const ASSUMPTION: Assumption = Assumption { text: "tensor cores make them 1.5 to 3 times as fast", sure_share: 0.5 };

const ALLOW_TF32: Advice = Advice {
    text: "Allow TF32, or run the model under autocast in bfloat16. Both round more, so check that training is unchanged.",
    example: "torch.set_float32_matmul_precision(\"high\"); torch.backends.cudnn.allow_tf32 = True",
};
const AUTOCAST: Advice = Advice {
    text: "This GPU has no TF32, so run the model under autocast in float16, with a GradScaler. That rounds more, so check \
           that training is unchanged.",
    example: "with torch.autocast(\"cuda\", torch.float16): loss = criterion(model(batch))",
};

fn detect(context: &Context) -> Result<Option<Candidate>, Error> {
    let Some(survey) = context.survey(Steps::WithOperators, look)? else { return Ok(None) };
    let Some(gpu) = context.gpu(survey.process) else { return Ok(None) };
    let is_faster = |precision| gpu.peak_flops_per_ns(precision) > 2.0 * gpu.peak_flops_per_ns(Precision::Fp32);
    let advice = match (is_faster(Precision::Tf32), is_faster(Precision::Fp16)) {
        (true, _) => ALLOW_TF32,
        (false, true) => AUTOCAST,
        (false, false) => return Ok(None),
    };
    let claim = format!("products run in float32, without tensor cores, for {} a step; with them", time(survey.time));
    Ok(Some(Candidate::from_survey(survey, claim, advice).assuming(ASSUMPTION)))
}

fn look(step: &Step, found: &mut Found) {
    for work in step.work.iter().filter(|work| work.by_name.precision == Some(Precision::Fp32)) {
        found.shorten(work, FACTOR);
    }
}

#[cfg(test)]
mod tests {
    use expect_test::expect;
    use marey_sketch::script;

    use crate::testing::bottleneck;

    fn multiplying_with(kernel: &str) -> String {
        let job = script::record(6, |job| {
            job.operator("aten::mm", kernel, 30.0);
            job.sync();
        });
        bottleneck("full_precision", job)
    }

    #[test]
    fn only_a_kernel_whose_name_shows_plain_float32_counts() {
        let expected = expect![[r#"
            products run in float32, without tensor cores, for 30 ms a step; with them, the average step would go from 30 ms to between 10 ms and 20 ms
            at aten::mm, 30 ms
            - this assumes that tensor cores make them 1.5 to 3 times as fast
            try: Allow TF32, or run the model under autocast in bfloat16"#]];
        expected.assert_eq(&multiplying_with("ampere_sgemm_128x64_nn"));
        assert_eq!(multiplying_with("cutlass_80_tensorop_s1688gemm_128x128_nn_align4"), "none");
        assert_eq!(multiplying_with("some_gemm"), "none");
    }
}
