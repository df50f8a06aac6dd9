//! `misaligned_sizes`: A dimension that is not a multiple of 8 slows matrix products down. Pad it.
//!
//! ```diff
//! -head = nn.Linear(width, 50257)
//! +head = nn.Linear(width, 50304)
//! ```
//!
//! marey recognises kernels that load one or two elements at a time. `marey summary --table flops --by name,shapes`
//! shows the sizes. The work must still be done, so the gain is a range.

use marey_graph::Error;
use marey_text::time;

use crate::look::{Found, Step, Steps};
use crate::rules::candidate::{Advice, Assumption, Candidate, JobRule};
use crate::rules::context::Context;

pub(super) const RULE: JobRule = JobRule { kind: "misaligned_sizes", takes_from: &[], detect };

const FACTOR: f64 = 0.5;
const ASSUMPTION: Assumption = Assumption { text: "aligned products are 1.3 to 2 times as fast", sure_share: 0.45 };
const ADVICE: Advice = Advice {
    text: "Pad the vocabulary, the width or the sequence to a multiple of 8, or better 64, after any split over GPUs. \
           `marey summary --table flops --by name,shapes` shows the sizes.",
    example: "vocabulary = (vocabulary + 63) // 64 * 64",
};

fn detect(context: &Context) -> Result<Option<Candidate>, Error> {
    let Some(survey) = context.survey(Steps::WithOperators, look)? else { return Ok(None) };
    let claim = format!("products with a misaligned size take {} a step; aligned", time(survey.time));
    Ok(Some(Candidate::from_survey(survey, claim, ADVICE).assuming(ASSUMPTION)))
}

fn look(step: &Step, found: &mut Found) {
    // Kernels that use no tensor cores say `align1` too, whatever the sizes.
    let is_misaligned = |name: &str| {
        let alignment = name.split("_align").nth(1).map(|rest| rest.split(|c: char| !c.is_ascii_digit()).next());
        name.contains("tensorop") && matches!(alignment, Some(Some("1" | "2")))
    };
    for work in step.work_named(is_misaligned) {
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
        bottleneck("misaligned_sizes", job)
    }

    #[test]
    fn only_tensor_cores_with_narrow_loads_count() {
        let expected = expect![[r#"
            products with a misaligned size take 30 ms a step; aligned, the average step would go from 30 ms to between 15 ms and 23 ms
            at aten::mm, 30 ms
            - this assumes that aligned products are 1.3 to 2 times as fast
            try: Pad the vocabulary, the width or the sequence to a multiple of 8, or better 64, after any split over GPUs"#]];
        expected.assert_eq(&multiplying_with("Kernel2<cutlass_75_tensorop_bf16_s1688gemm_tn_align1>"));
        assert_eq!(multiplying_with("Kernel2<cutlass_80_simt_sgemm_tn_align1>"), "none");
        assert_eq!(multiplying_with("Kernel2<cutlass_80_tensorop_i16832gemm_tn_align16>"), "none");
    }
}
