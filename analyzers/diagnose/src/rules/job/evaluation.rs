//! `evaluation`: Training stands still while the model is evaluated. Evaluate less often, on fewer samples, or in
//! another job.
//!
//! ```diff
//! -if step % 10 == 0:
//! +if step % 1000 == 0:
//!      evaluate(model)
//! ```
//!
//! Work beside an evaluation counts too, as far as it makes that step longer than usual.

use marey_graph::{Break, Error};

use crate::rules::breaks::{how_often_and_long, survey_break};
use crate::rules::candidate::{Advice, Candidate, JobRule};
use crate::rules::context::Context;

pub(super) const RULE: JobRule =
    JobRule { kind: "evaluation", takes_from: &["input_pipeline", "host_code", "host_bound"], detect };

const ADVICE: Advice = Advice {
    text: "Evaluate less often or on fewer samples, or evaluate saved checkpoints in another job.",
    example: "if step % 1000 == 0: evaluate(model)",
};

fn detect(context: &Context) -> Result<Option<Candidate>, Error> {
    let Some(survey) = survey_break(context, Break::Evaluation)? else { return Ok(None) };
    let claim = format!("evaluation holds up training {}; without it", how_often_and_long(&survey));
    Ok(Some(Candidate::from_survey(survey, claim, ADVICE)))
}

#[cfg(test)]
mod tests {
    use expect_test::expect;
    use marey_format::internal::words;
    use marey_sketch::script;

    use crate::testing::bottleneck;

    fn evaluating_for(milliseconds: f64) -> String {
        let job = script::record(21, |job| {
            job.operator("aten::mm", "gemm", 20.0);
            job.sync();
            if job.step % 10 == 5 {
                job.span(words::EVALUATION, "evaluation", |job| {
                    job.operator("aten::mm", "gemm", milliseconds);
                    job.sync();
                });
            }
        });
        bottleneck("evaluation", job)
    }

    #[test]
    fn its_kernels_go_with_it() {
        let expected = expect![[r#"
            evaluation holds up training in 2 of 20 steps, for 100 ms each; without it, the average step would go from 30 to 20 ms
            at cudaDeviceSynchronize, 10 ms
            try: Evaluate less often or on fewer samples, or evaluate saved checkpoints in another job."#]];
        expected.assert_eq(&evaluating_for(100.0));
        assert_eq!(evaluating_for(2.0), "none");
    }
}
