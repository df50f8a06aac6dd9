//! `barriers`: The job calls a barrier in most steps. Remove it, since the other collectives already keep the ranks
//! together.
//!
//! ```diff
//!  optimizer.step()
//! -dist.barrier()
//! ```
//!
//! The gain leaves out the waiting that would only move to the next collective.

use marey_graph::{Error, length};

use crate::look::{Found, Step, Steps};
use crate::rules::candidate::{Advice, Candidate, JobRule};
use crate::rules::context::Context;

pub(super) const RULE: JobRule =
    JobRule { kind: "barriers", takes_from: &["exposed_communication", "synchronisation"], detect };

const ADVICE: Advice = Advice {
    text: "Remove dist.barrier() from the training loop. The collectives that the ranks make anyway keep them together.",
    example: "",
};

fn detect(context: &Context) -> Result<Option<Candidate>, Error> {
    let Some(survey) = context.survey(Steps::All, look)? else { return Ok(None) };
    let claim = format!("the job calls {} a step; with none", survey.count_of("barrier"));
    Ok((survey.steps_with_it * 2 > survey.step_count).then(|| Candidate::from_survey(survey, claim, ADVICE)))
}

/// The replay moves the waiting to the next collective, so only what the barriers add is gained.
fn look(step: &Step, found: &mut Found) {
    for &(index, call) in step.calls.iter().filter(|(_, call)| &*call.op == "barrier") {
        if step.detail.host_piece_at(call.launch).in_break.is_none() {
            found.count += 1;
            found.drop_call(index);
            found.skip_waits(step.waits.iter().filter(|wait| wait.time.contains(&call.run.start.max(call.launch))));
            found.charge(call.launch..call.run.end, length(&call.run));
        }
    }
}

#[cfg(test)]
mod tests {
    use expect_test::expect;
    use marey_format::internal::{Collective, words};
    use marey_sketch::change_rows;

    use crate::testing::{bottleneck, on_cpus};

    /// Each broadcast stands for a barrier.
    fn with_barriers(programs: &[&str]) -> String {
        let mut job = on_cpus(programs);
        for recording in &mut job {
            let op = |op| if op == words::BROADCAST { words::BARRIER } else { op };
            change_rows(&mut recording.tables.collectives, |row| Collective { op: op(row.op), ..row });
        }
        bottleneck("barriers", job)
    }

    #[test]
    fn a_barrier_costs_only_the_waiting_that_no_other_collective_would() {
        let expected = expect![[r#"
            the job calls 1 barrier a step; with none, the average step would go from 46 to 41 ms
            try: Remove dist.barrier() from the training loop"#]];
        expected.assert_eq(&with_barriers(&["work 20, broadcast 5, work 20, all_reduce 1"; 2]));
        let uneven = ["work 40, broadcast 0.1, all_reduce 1", "work 41, broadcast 0.1, all_reduce 1"];
        assert_eq!(with_barriers(&uneven), "none");
    }
}
