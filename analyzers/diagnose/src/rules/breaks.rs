//! What the rules about breaks from training share.

use marey_format::internal::Nanos;
use marey_graph::{Break, Error, HostPiece, HostState, length, ratio, share};
use marey_text::count;

use super::context::Context;
use crate::look::{Found, Step, Steps, Survey};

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
            found.charge(piece.time.clone(), length(&piece.time));
        }
        if matches!(kind, Break::Checkpoint | Break::Evaluation) {
            remove_work_beside(step, kind, context.peers.mean_step, found);
        }
    })?;
    Ok(survey.map(|mut survey| {
        survey.edits.removed_breaks.push(kind);
        survey
    }))
}

/// A job gathers its state before it saves it, and frees it afterwards. So what runs between the break and the training
/// around it goes too, as far as the step is longer than a usual one.
fn remove_work_beside(step: &Step, kind: Break, usual_step: Nanos, found: &mut Found) {
    let is_training = |piece: &HostPiece| {
        piece.in_break.is_none()
            && (piece.module.is_some()
                || piece.state == HostState::DataLoading
                || step.is_in_backward(piece.time.start)
                || step.is_in_optimizer(piece.time.start))
    };
    let pieces: Vec<_> = step.host().collect();
    let with_break = pieces.split(is_training).filter(|run| run.iter().any(|piece| piece.in_break == Some(kind)));
    let is_own_time =
        |piece: &&HostPiece| piece.in_break.is_none() && matches!(piece.state, HostState::Working | HostState::Asleep);
    let beside: Vec<_> = with_break.flatten().filter(is_own_time).map(|piece| piece.time.clone()).collect();

    let in_breaks: Nanos =
        pieces.iter().filter(|piece| piece.in_break.is_some()).map(|piece| length(&piece.time)).sum();
    let excess = length(&step.time) - in_breaks - usual_step;
    let removed = ratio(excess, beside.iter().map(length).sum()).clamp(0.0, 1.0);
    for time in beside {
        found.edit.shorten_host(time.clone(), 1.0 - removed);
        found.charge(time.clone(), share(length(&time), removed));
    }
}

/// Such as `in 10 of 40 steps, for 200 ms each`.
pub(super) fn how_often_and_long(survey: &Survey) -> String {
    let each = marey_text::time(survey.time_in_a_step_with_it());
    format!("in {} of {}, for {each} each", survey.steps_with_it, count(survey.step_count, "step"))
}
