//! `start_up`: One-off work, such as loading kernels, lies inside the measured steps. It does not slow a long job, so
//! measure later steps.
//!
//! ```diff
//! -schedule = torch.profiler.schedule(wait=0, warmup=0, active=5)
//! +schedule = torch.profiler.schedule(wait=1, warmup=3, active=5)
//! ```
//!
//! Making a CUDA context, reserving memory and first compilations count too. With marey's recorder, use `--steps 5:`.

use marey_format::internal::Nanos;
use marey_graph::{Break, Error, StepIndex, length};
use marey_text::time;

use crate::look::{Found, Step, Steps};
use crate::rules::breaks::survey_break;
use crate::rules::candidate::{Advice, Candidate, JobRule};
use crate::rules::context::Context;

pub(super) const RULE: JobRule =
    JobRule { kind: "start_up", takes_from: &["allocator", "host_code", "synchronisation", "host_bound"], detect };

/// A call into CUDA that takes this long, and waits for no kernel, is loading or initialising something.
const SHORTEST_LOADING: Nanos = Nanos::from_millis(100);

const ADVICE: Advice = Advice {
    text: "This happens once, so it does not slow a long job. Run a few steps before you measure, and judge those after them.",
    example: "torch.profiler.schedule(wait=1, warmup=3, active=5)  # or marey record --steps 5:",
};

fn detect(context: &Context) -> Result<Option<Candidate>, Error> {
    if let Some(survey) = context.survey(Steps::WithOperators, look)?
        && survey.steps_with_it == 1
    {
        let once = time(survey.time_in_a_step_with_it());
        let claim = format!("CUDA and its libraries start up inside the measured steps, for {once}; without that");
        return Ok(Some(Candidate::from_survey(survey, claim, ADVICE)));
    }
    let Some(survey) = survey_break(context, Break::Compilation)? else { return Ok(None) };
    let once = time(Nanos(survey.time.0 * survey.step_count as i64));
    let claim = format!("code is compiled for the first time inside the measured steps, for {once}; without that");
    Ok(Some(Candidate::from_survey(survey, claim, ADVICE)))
}

fn look(step: &Step, found: &mut Found) {
    let is_first = step.index == StepIndex::FIRST;
    let mut taken_until = step.time.start;
    for call in step.api_calls() {
        let reserves_memory = call.name.contains("Malloc") || call.name.contains("HostAlloc");
        // After the first step, time in the allocator is its own problem.
        let is_allocator = reserves_memory || call.name.contains("Free");
        let is_loading = length(&call.time) >= SHORTEST_LOADING && (is_first || !is_allocator);
        if call.time.start < taken_until {
            continue;
        }
        if is_loading {
            // The operator that sets a library off also reads it from the disk, in no call of its own.
            let whole = step.detail.operator_time_at(call.time.start).unwrap_or(call.time);
            found.shorten_host(whole.start.max(taken_until)..whole.end, 0.0);
            taken_until = whole.end;
        } else if is_first && reserves_memory {
            found.shorten_host(call.time, 0.0);
        }
    }
}

#[cfg(test)]
mod tests {
    use expect_test::expect;
    use marey_format::internal::words;
    use marey_sketch::script::{self, Script};

    use crate::testing::bottleneck;

    fn slow_first_product(job: &mut Script) {
        job.span(words::OPERATOR, "aten::mm", |job| {
            job.run(200.0);
            job.call(words::API, "cudaFree", 800.0);
            job.launch("gemm", 5.0);
        });
        job.sync();
    }

    #[test]
    fn a_library_that_loads_in_the_only_step_is_start_up() {
        let expected = expect![[r#"
            CUDA and its libraries start up inside the measured steps, for 1000 ms; without that, the average step would go from 1005 to 5.0 ms
            at aten::mm, 1000 ms
            try: This happens once, so it does not slow a long job"#]];
        expected.assert_eq(&bottleneck("start_up", script::record(1, slow_first_product)));
        assert_eq!(bottleneck("host_bound", script::record(1, slow_first_product)), "none");
    }

    #[test]
    fn what_happens_in_every_step_is_not() {
        assert_eq!(bottleneck("start_up", script::record(6, slow_first_product)), "none");
    }
}
