//! `unfused_optimizer`: The optimizer runs several operators for each parameter. Use its fused version.
//!
//! ```diff
//! -optimizer = torch.optim.AdamW(model.parameters())
//! +optimizer = torch.optim.AdamW(model.parameters(), fused=True)
//! ```
//!
//! The update must still be made, so the gain is a range.

use marey_graph::Error;
use marey_text::time;

use crate::look::{Found, Step, Steps};
use crate::rules::candidate::{Advice, Assumption, Candidate, JobRule};
use crate::rules::context::Context;

pub(super) const RULE: JobRule =
    JobRule { kind: "unfused_optimizer", takes_from: &["unfused_elementwise", "host_bound"], detect };

/// PyTorch's own that take `fused=True`. SGD makes one pass over a parameter anyway, so on a CPU it has little to gain.
const FUSABLE_ON_CPUS: [&str; 3] = ["Adam.step", "AdamW.step", "Adagrad.step"];
const FUSABLE_ON_GPUS: [&str; 3] = ["Adam.step", "AdamW.step", "SGD.step"];
const FEWEST_OPERATORS: usize = 20;

const HOST_FACTOR_ON_GPUS: f64 = 0.15;
const WORK_FACTOR: f64 = 0.35;
const ASSUMPTION: Assumption = Assumption { text: "a fused update is 1.5 to 3 times as fast", sure_share: 0.5 };

fn detect(context: &Context) -> Result<Option<Candidate>, Error> {
    let Some(survey) = context.survey(Steps::WithOperators, look)? else { return Ok(None) };
    let pieces = if context.peers.has_kernels { "kernels" } else { "operators" };
    let claim = format!("the optimizer runs {:.0} {pieces} in {} a step; fused", survey.count, time(survey.time));
    let advice = advice_for(survey.main_label());
    Ok(Some(Candidate::from_survey(survey, claim, advice).assuming(ASSUMPTION)))
}

/// The example keeps the job's own optimizer, since another would train differently.
fn advice_for(optimizer: &str) -> Advice {
    let example = match optimizer {
        "SGD.step" => "torch.optim.SGD(model.parameters(), ..., fused=True)",
        "Adagrad.step" => "torch.optim.Adagrad(model.parameters(), ..., fused=True)",
        "Adam.step" => "torch.optim.Adam(model.parameters(), ..., fused=True)",
        _ => "torch.optim.AdamW(model.parameters(), ..., fused=True)",
    };
    Advice { text: "Have it update all parameters in one pass.", example }
}

fn look(step: &Step, found: &mut Found) {
    let fusable = if step.is_on_gpu { FUSABLE_ON_GPUS } else { FUSABLE_ON_CPUS };
    for (name, update) in step.annotations("Optimizer.step#") {
        let Some(optimizer) = fusable.into_iter().find(|&optimizer| optimizer == name) else { continue };
        let work = step.work_in(&update);
        let is_batched = |name: &str| name.contains("_fused_") || (step.is_on_gpu && name.contains("_foreach_"));
        // A compiled optimizer's kernels are fused already.
        if work.len() < FEWEST_OPERATORS
            || work.iter().any(|work| is_batched(work.operator) || work.name.starts_with("triton"))
        {
            continue;
        }
        found.count += work.len();
        found.tally(optimizer, update.end - update.start);
        if step.is_on_gpu {
            work.iter().for_each(|kernel| found.scale(kernel, WORK_FACTOR));
        }
        found.shorten_host(update, if step.is_on_gpu { HOST_FACTOR_ON_GPUS } else { WORK_FACTOR });
    }
}

#[cfg(test)]
mod tests {
    use expect_test::expect;
    use marey_format::Trace;
    use marey_format::internal::{Recording, words};
    use marey_sketch::script;

    use crate::testing::bottleneck;
    use crate::{Selection, analyze};

    fn updating(optimizer: &str, operator: &str) -> String {
        bottleneck("unfused_optimizer", job_with(optimizer, operator))
    }

    fn job_with(optimizer: &str, operator: &str) -> Vec<Recording> {
        script::record(6, |job| {
            job.operator("aten::mm", "gemm", 20.0);
            job.sync();
            job.span(words::ANNOTATION, &format!("Optimizer.step#{optimizer}.step"), |job| {
                for _ in 0..200 {
                    job.run(0.05);
                    job.operator(operator, "elementwise_kernel", 0.005);
                }
            });
        })
    }

    #[test]
    fn the_example_has_the_jobs_own_optimizer() {
        for optimizer in ["SGD", "Adam", "AdamW"] {
            let trace = Trace::from_recordings(job_with(optimizer, "aten::add_"));
            let text = analyze(&trace, &Selection::default()).unwrap().to_string();
            assert!(text.contains(&format!("torch.optim.{optimizer}(")), "{text}");
        }
    }

    #[test]
    fn only_an_optimizer_that_can_be_fused_and_is_not_batched_is_named() {
        let expected = expect![[r#"
            the optimizer runs 200 kernels in 12 ms a step; fused, the average step would go from 32 ms to between 22 ms and 27 ms
            at Optimizer.step#Adam.step, 10 ms
            at aten::add_, 1.6 ms
            - this assumes that a fused update is 1.5 to 3 times as fast
            try: Have it update all parameters in one pass."#]];
        expected.assert_eq(&updating("Adam", "aten::add_"));
        assert_eq!(updating("Adam", "aten::_foreach_add_"), "none");
        assert_eq!(updating("Shampoo", "aten::add_"), "none");
    }
}
