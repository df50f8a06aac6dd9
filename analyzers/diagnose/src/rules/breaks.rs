//! What the rules about breaks from training share.

use marey_graph::{Break, Edits, Error, HostState};
use marey_text::count;

use super::context::Context;
use crate::look::{Steps, Survey};

/// Its edits remove the break from every rank, with all that runs inside it.
pub(super) fn survey_break(context: &Context, kind: Break) -> Result<Option<Survey>, Error> {
    if !context.job.steps().iter().any(|step| step.settled && step.has_break) {
        return Ok(None);
    }
    let survey = context.survey(Steps::All, |step, found| {
        if !step.profile.has_break {
            return;
        }
        // A checkpoint's waits are for its own copies and collectives, and an evaluation's for its own kernels.
        for piece in step.host().filter(|piece| piece.in_break == Some(kind) && piece.state != HostState::Gc) {
            found.charge(piece.time.clone(), marey_graph::length(&piece.time));
        }
    })?;
    Ok(survey.map(|survey| survey.with_edits(Edits { removed_breaks: vec![kind], ..Edits::default() })))
}

/// Such as `in 10 of 40 steps, for 200 ms each`.
pub(super) fn how_often_and_long(survey: &Survey) -> String {
    let each = marey_text::time(survey.time_in_a_step_with_it());
    format!("in {} of {}, for {each} each", survey.steps_with_it, count(survey.step_count, "step"))
}
