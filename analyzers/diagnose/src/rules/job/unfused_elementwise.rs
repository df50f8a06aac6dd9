//! `unfused_elementwise`: Chains of elementwise kernels each read and write a whole tensor. Compiling fuses each chain
//! into one kernel.
//!
//! ```diff
//!  model = model.to(device)
//! +model = torch.compile(model)
//! ```
//!
//! The trace shows the order of the kernels and not the data that flows between them, so the gain is a range.

use marey_graph::Error;
use marey_text::time;

use crate::look::{Found, Step, Steps, Work};
use crate::rules::candidate::{Advice, Assumption, Candidate, JobRule};
use crate::rules::context::Context;

pub(super) const RULE: JobRule = JobRule { kind: "unfused_elementwise", takes_from: &[], detect };

/// Parts of the names of PyTorch's own kernels that a compiler fuses.
const FUSABLE: [&str; 3] = ["elementwise_kernel", "reduce_kernel", "CatArrayBatchedCopy"];

const ASSUMPTION: Assumption = Assumption {
    text: "each chain becomes one or two kernels; the trace shows their order and not their data flow",
    sure_share: 0.5,
};
const ADVICE: Advice = Advice {
    text: "Compile the model, or the blocks that these come from, or use fused norms, activations and losses.",
    example: "model = torch.compile(model)",
};
const ADVICE_IF_COMPILED: Advice = Advice {
    text: "These run outside the compiled code. Compile the functions that they come from too, or use fused versions of them.",
    example: "",
};

fn detect(context: &Context) -> Result<Option<Candidate>, Error> {
    let Some(survey) = context.survey(Steps::WithOperators, look)? else { return Ok(None) };
    let is_compiled =
        context.surveyor()?.tried_steps().flat_map(|step| &step.work).any(|work| work.name.starts_with("triton_"));
    let claim =
        format!("{:.0} elementwise kernels run in chains, for {} a step; fused", survey.count, time(survey.time));
    let advice = if is_compiled { ADVICE_IF_COMPILED } else { ADVICE };
    Ok(Some(Candidate::from_survey(survey, claim, advice).assuming(ASSUMPTION)))
}

fn look(step: &Step, found: &mut Found) {
    let is_named = step.by_name(|name| FUSABLE.iter().any(|part| name.contains(part)));
    let is_fusable =
        |work: &Work| is_named(work) && !step.is_in_optimizer(work.asked_at) && work.operator != "aten::add_";
    for chain in step.work.chunk_by(|first, next| is_fusable(first) && is_fusable(next)).filter(|chain| chain.len() > 1)
    {
        // The fused kernel takes as long as the longest of them.
        let longest = chain.iter().map(Work::length).max().unwrap_or_default();
        let factor = marey_graph::ratio(longest, chain.iter().map(Work::length).sum());
        found.count += chain.len();
        chain.iter().for_each(|work| found.shorten(work, factor));
    }
}

#[cfg(test)]
mod tests {
    use expect_test::expect;
    use marey_sketch::script;

    use crate::testing::bottleneck;

    fn running(kernels: &[&str]) -> String {
        let job = script::record(6, |job| {
            kernels.iter().for_each(|kernel| job.operator("aten::mul", kernel, 5.0));
            job.sync();
        });
        bottleneck("unfused_elementwise", job)
    }

    #[test]
    fn only_kernels_that_follow_each_other_can_be_fused() {
        let expected = expect![[r#"
            3 elementwise kernels run in chains, for 15 ms a step; fused, the average step would go from 20 ms to between 10 ms and 15 ms
            at aten::mul, 15 ms
            - this assumes that each chain becomes one or two kernels; the trace shows their order and not their data flow
            try: Compile the model, or the blocks that these come from, or use fused norms, activations and losses."#]];
        expected.assert_eq(&running(&["gemm", "elementwise_kernel", "reduce_kernel", "elementwise_kernel"]));
        assert_eq!(running(&["gemm", "elementwise_kernel", "gemm", "elementwise_kernel"]), "none");
    }
}
