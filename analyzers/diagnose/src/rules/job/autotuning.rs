//! `autotuning`: cuDNN or Triton keeps timing its algorithms, because it keeps meeting new shapes. Pad the inputs to a
//! few sizes, or turn autotuning off.
//!
//! ```diff
//! -torch.backends.cudnn.benchmark = True
//! +torch.backends.cudnn.benchmark = False
//! ```
//!
//! The gain is that of running only the algorithm that was chosen.

use marey_graph::Error;
use marey_text::count;

use crate::look::{Found, Step, Steps};
use crate::rules::candidate::{Advice, Candidate, JobRule};
use crate::rules::context::Context;

pub(super) const RULE: JobRule = JobRule {
    kind: "autotuning",
    takes_from: &["allocator", "full_precision", "layout_conversion", "synchronisation", "host_bound"],
    detect,
};

const FOR_CUDNN: Advice = Advice {
    text: "cuDNN tunes once for each shape. If the shapes must vary, turn its autotuning off; otherwise pad them to a few sizes.",
    example: "torch.backends.cudnn.benchmark = False",
};
const FOR_OTHERS: Advice = Advice {
    text: "Pad the inputs to a few sizes, or take the sizes that vary out of the autotuner's key.",
    example: "",
};

fn detect(context: &Context) -> Result<Option<Candidate>, Error> {
    let Some(survey) = context.survey(Steps::WithOperators, look)? else { return Ok(None) };
    let steps = count(survey.step_count, "step");
    let claim = format!("autotuning tries out algorithms in {} of {steps}; without it", survey.steps_with_it);
    let advice = if survey.main_label() == "cudnn" { FOR_CUDNN } else { FOR_OTHERS };
    let once = (survey.steps_with_it == 1).then(|| "if the shapes do not change, this happens only once".to_owned());
    Ok(Some(Candidate::from_survey(survey, claim, advice).with_evidence(once)))
}

/// To time a kernel, an operator waits for an event after it. Its last launch after those is the real one.
fn look(step: &Step, found: &mut Found) {
    let mut done_until = step.time.start;
    for wait in step.waits.iter().filter(|wait| wait.call.contains("EventSynchronize")) {
        let Some(operator) = wait.operator.filter(|_| wait.time.start >= done_until) else { continue };
        let Some(time) = step.detail.operator_time_at(wait.time.start) else { continue };
        done_until = time.end;
        let waits = step.waits_in(&time);
        let timings: Vec<_> = waits.iter().filter(|wait| wait.call.contains("EventSynchronize")).collect();
        let Some(last) = timings.last().filter(|_| timings.len() > 1) else { continue };
        let real_launch = step.work_in(&(last.time.end..time.end)).first().map_or(time.end, |work| work.asked_at);

        let trials = time.start..real_launch;
        for trial in step.work_in(&trials) {
            found.scale(trial, 0.0);
        }
        found.skip_waits(waits);
        found.tally(if operator.contains("conv") { "cudnn" } else { "other" }, marey_graph::length(&trials));
        found.shorten_host(trials, 0.0);
    }
}

#[cfg(test)]
mod tests {
    use expect_test::expect;
    use marey_format::internal::words;
    use marey_sketch::script;

    use crate::testing::bottleneck;

    fn tuning_until(last_step: i64) -> String {
        let job = script::record(6, |job| {
            job.span(words::OPERATOR, "aten::conv2d", |job| {
                for _ in (0..4).filter(|_| job.step <= last_step).collect::<Vec<_>>() {
                    job.launch("implicit_gemm", 10.0);
                    job.wait("cudaEventSynchronize");
                }
                job.launch("implicit_gemm", 8.0);
            });
            job.sync();
        });
        bottleneck("autotuning", job)
    }

    #[test]
    fn trials_count_only_after_warm_up() {
        let expected = expect![[r#"
            autotuning tries out algorithms in 5 of 5 steps; without it, the average step would go from 48 to 8.0 ms
            at aten::conv2d, 40 ms
            try: cuDNN tunes once for each shape"#]];
        expected.assert_eq(&tuning_until(5));
        assert_eq!(tuning_until(0), "none");
    }
}
