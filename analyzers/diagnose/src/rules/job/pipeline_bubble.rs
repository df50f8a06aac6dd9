//! `pipeline_bubble`: The stages of a pipeline stand idle while it fills and drains. Use more microbatches, or an
//! interleaved schedule.
//!
//! ```diff
//! -schedule = Schedule1F1B(stage, n_microbatches=4)
//! +schedule = Schedule1F1B(stage, n_microbatches=16)
//! ```
//!
//! The replay cannot change a schedule. So the gain is the time in which even a step's busiest rank has nothing to do,
//! less what transfers account for. `marey predict --microbatches` gives the step time for other counts.

use marey_graph::{Cost, Edits, Error, StepProfile, mean, ratio};
use marey_text::percent;

use crate::rules::candidate::{Advice, Candidate, JobRule, Remedy};
use crate::rules::context::Context;

pub(super) const RULE: JobRule = JobRule { kind: "pipeline_bubble", takes_from: &[], detect };

const ADVICE: Advice = Advice {
    text: "Use more microbatches, or an interleaved or zero-bubble schedule. This gives the step for other counts:",
    example: "marey predict TRACE --microbatches 8,16,32",
};

fn detect(context: &Context) -> Result<Option<Candidate>, Error> {
    let peers = context.peers;
    if peers.stages.len() < 2 || context.are_transfers_starved() || !context.job.doubts().is_empty() {
        return Ok(None);
    }
    let busy = |step: &StepProfile| if peers.has_kernels { step.costs[Cost::Device] } else { step.costs.total() };
    // Where ranks take turns to be the busiest, each is idle while it waits for the others, and that is no bubble.
    let busiest_in = |step| peers.ranks.iter().map(|rank| busy(rank.profile(step))).max().unwrap_or_default();
    let busiest = mean(peers.steps().map(busiest_in));
    let in_transfers = context.gain(&Edits { transfer_factor: Some(0.0), ..Edits::default() })?;
    let gain = peers.mean_step - busiest - in_transfers;
    let claim = format!(
        "even the busiest stage is idle for {} of a step; with no bubble",
        percent(ratio(gain, peers.mean_step))
    );
    Ok(Some(Candidate { remedy: Remedy::Gain(gain), ..Candidate::new(Edits::default(), claim, ADVICE) }))
}

#[cfg(test)]
mod tests {
    use expect_test::expect;

    use crate::testing::{bottleneck, on_cpus};

    #[test]
    fn two_stages_with_one_microbatch_are_idle_for_half_the_time() {
        let job = on_cpus(&["work 20, send 1, recv 1, work 20", "recv 0, work 40, send 0"]);
        let expected = expect![[r#"
            even the busiest stage is idle for 49% of a step; with no bubble, the average step would go from 82 to 42 ms
            try: Use more microbatches, or an interleaved or zero-bubble schedule"#]];
        expected.assert_eq(&bottleneck("pipeline_bubble", job));
    }

    #[test]
    fn waiting_for_a_stage_that_is_busier_in_this_step_is_no_bubble() {
        let plan = |rank, step| {
            let work = if (step % 2 == 0) == (rank == 0) { 80 } else { 2 };
            match rank {
                0 => format!("work {work}, send 1, recv 1"),
                _ => format!("recv 0, work {work}, send 0"),
            }
        };
        assert_eq!(bottleneck("pipeline_bubble", marey_sketch::record(2, 12, true, plan)), "none");
    }
}
