//! `cpu_optimizer`: A GPU job updates its parameters on the CPU. If they do not fit on one GPU, shard them instead, as
//! in this DeepSpeed setting.
//!
//! ```diff
//! -zero = {"stage": 2, "offload_optimizer": {"device": "cpu"}}
//! +zero = {"stage": 2}
//! ```
//!
//! The update must still be made, so the gain is a range.

use marey_graph::{Error, length};
use marey_text::time;

use crate::look::{Found, Step, Steps};
use crate::rules::candidate::{Advice, Assumption, Candidate, JobRule};
use crate::rules::context::Context;

pub(super) const RULE: JobRule = JobRule {
    kind: "cpu_optimizer",
    takes_from: &["unfused_optimizer", "blocking_copies", "synchronisation", "host_bound"],
    detect,
};

const FACTOR: f64 = 0.05;
const ASSUMPTION: Assumption = Assumption { text: "a GPU updates parameters 5 to 20 times as fast", sure_share: 0.84 };
const ADVICE: Advice = Advice {
    text: "Keep the parameters and the optimizer's state on the GPU, which takes its memory. If they do not fit, shard them \
           over more GPUs rather than offload them.",
    example: "model.cuda()  # before the optimizer is made",
};

fn detect(context: &Context) -> Result<Option<Candidate>, Error> {
    let Some(survey) = context.survey(Steps::WithOperators, look)? else { return Ok(None) };
    let claim = format!("the optimizer runs on the CPU for {} a step; on the GPU", time(survey.time));
    Ok(Some(Candidate::from_survey(survey, claim, ADVICE).assuming(ASSUMPTION)))
}

fn look(step: &Step, found: &mut Found) {
    for (_, update) in step.annotations("Optimizer.step#").filter(|_| step.is_on_gpu) {
        // An optimizer that replays a CUDA graph launches its kernels in no operator, but launches them.
        let launches_kernels = step.work_in(&update).iter().any(|work| !work.is_copy);
        if !launches_kernels && length(&update).0 > 0 && step.work.iter().any(|work| !work.is_copy) {
            found.shorten_host(update, FACTOR);
        }
    }
}

#[cfg(test)]
mod tests {
    use expect_test::expect;
    use marey_format::internal::words;
    use marey_sketch::script;

    use crate::testing::bottleneck;

    fn updating(is_on_gpu: bool) -> String {
        let job = script::record(6, |job| {
            job.operator("aten::mm", "gemm", 20.0);
            job.sync();
            job.span(words::ANNOTATION, "Optimizer.step#Adam.step", |job| {
                job.call(words::OPERATOR, "aten::addcdiv_", 40.0);
                if is_on_gpu {
                    job.operator("aten::add_", "elementwise_kernel", 0.1);
                }
            });
        });
        bottleneck("cpu_optimizer", job)
    }

    #[test]
    fn an_update_that_launches_no_kernel_is_on_the_cpu() {
        let expected = expect![[r#"
            the optimizer runs on the CPU for 40 ms a step; on the GPU, the average step would go from 60 ms to between 22 ms and 28 ms
            at aten::addcdiv_, 40 ms
            - this assumes that a GPU updates parameters 5 to 20 times as fast
            try: Keep the parameters and the optimizer's state on the GPU, which takes its memory"#]];
        expected.assert_eq(&updating(false));
        assert_eq!(updating(true), "none");
    }
}
