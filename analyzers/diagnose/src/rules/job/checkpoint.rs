//! `checkpoint`: Training stands still while a checkpoint is written. Save less often, or in the background, which
//! takes host memory.
//!
//! ```diff
//! -dcp.save(state, checkpoint_id=folder)
//! +saving = dcp.async_save(state, checkpoint_id=folder)
//! ```
//!
//! Here `dcp` is `torch.distributed.checkpoint`. Work beside a checkpoint counts too, as far as it makes that step
//! longer than usual.

use marey_graph::{Break, Error};

use crate::rules::breaks::{how_often_and_long, survey_break};
use crate::rules::candidate::{Advice, Candidate, JobRule};
use crate::rules::context::Context;

pub(super) const RULE: JobRule = JobRule { kind: "checkpoint", takes_from: &["host_code", "host_bound"], detect };

const SAVE_IN_BACKGROUND: Advice = Advice {
    text: "Save less often, or write in the background, which leaves only the copy to the host and takes that much memory.",
    example: "saving = torch.distributed.checkpoint.async_save(state, checkpoint_id=folder)",
};
const SAVE_LESS: Advice = Advice {
    text: "It is written in the background already, so this is the copy to the host. Save less often.",
    example: "",
};

fn detect(context: &Context) -> Result<Option<Candidate>, Error> {
    let Some(survey) = survey_break(context, Break::Checkpoint)? else { return Ok(None) };
    let is_asynchronous = context.surveyor()?.tried_steps().flat_map(|step| step.host()).any(|piece| {
        piece.in_break == Some(Break::Checkpoint)
            && (piece.name.contains("async_save") || piece.name.contains("Stager"))
    });
    let mut evidence = Vec::new();
    if survey.steps_with_it == 1 {
        evidence.push("the trace has one checkpoint, so the gain holds only if they come that often".to_owned());
    }
    let claim = format!("checkpoints hold up training {}; without that", how_often_and_long(&survey));
    let advice = if is_asynchronous { SAVE_LESS } else { SAVE_IN_BACKGROUND };
    Ok(Some(Candidate::from_survey(survey, claim, advice).with_evidence(evidence)))
}

#[cfg(test)]
mod tests {
    use expect_test::expect;
    use marey_format::internal::words;
    use marey_sketch::script;

    use crate::testing::bottleneck;

    fn saving_with(function: &str, milliseconds: f64) -> String {
        let job = script::record(21, |job| {
            job.call(words::OPERATOR, "aten::mm", 20.0);
            if job.step % 10 == 5 {
                job.call(words::CHECKPOINT, function, milliseconds);
            }
        });
        bottleneck("checkpoint", job)
    }

    #[test]
    fn rare_checkpoints_count_though_the_median_step_has_none() {
        let expected = expect![[r#"
            checkpoints hold up training in 2 of 20 steps, for 100 ms each; without that, the average step would go from 30 to 20 ms
            at torch.save, 10 ms
            try: Save less often, or write in the background, which leaves only the copy to the host and takes that much memory."#]];
        expected.assert_eq(&saving_with("torch.save", 100.0));
        assert_eq!(saving_with("torch.save", 2.0), "none");
    }

    #[test]
    fn a_job_that_saves_in_the_background_is_not_told_to() {
        assert!(saving_with("async_save", 100.0).contains("in the background already"));
    }

    #[test]
    fn gathering_the_state_counts_and_what_every_step_does_beside_it_does_not() {
        let job = script::record(21, |job| {
            job.span(words::MODULE, "model", |job| job.call(words::OPERATOR, "aten::mm", 15.0));
            job.run(5.0);
            if job.step % 10 == 5 {
                job.call(words::OPERATOR, "aten::clone", 100.0);
                job.call(words::CHECKPOINT, "torch.save", 100.0);
            }
        });
        let said = bottleneck("checkpoint", job);
        assert!(said.contains("for 200 ms each; without that, the average step would go from 40 to 20 ms"), "{said}");
    }
}
