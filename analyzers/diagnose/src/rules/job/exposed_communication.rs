//! Transfers take time in which nothing is computed.

use marey_graph::{Edits, Error};

use crate::rules::candidate::{Candidate, JobRule};
use crate::rules::context::Context;

pub(super) const RULE: JobRule = JobRule {
    kind: "exposed_communication",
    advice: "Overlap it (bucket sizes, prefetching, async_op), send less (lower precision, gradient accumulation), and \
             compare the bus bandwidth in `marey stragglers` with what the links should give.",
    detect,
};

fn detect(context: &Context) -> Result<Option<Candidate>, Error> {
    let communicates = context.job.processes().iter().any(|process| !process.calls.is_empty());
    if !communicates || context.are_transfers_starved() {
        return Ok(None);
    }
    let edits = Edits { transfer_factor: Some(0.0), ..Edits::default() };
    Ok(Some(Candidate::new(edits, "communication is not hidden behind computation; with transfers that took no time")))
}

#[cfg(test)]
mod tests {
    use expect_test::expect;

    use crate::testing::{bottleneck, on_cpus};

    const KIND: &str = "exposed_communication";

    #[test]
    fn only_a_transfer_that_no_work_hides_counts() {
        let expected = expect![
            "communication is not hidden behind computation; with transfers that took no time, the step would go from 50 to 40 ms"
        ];
        expected.assert_eq(&bottleneck(KIND, on_cpus(&["work 40, all_reduce 10"; 2])));
        assert_eq!(bottleneck(KIND, on_cpus(&["work 20, launch 10, work 20, wait"; 2])), "none");
    }

    #[test]
    fn the_transfers_of_starved_ranks_are_not_held_against_the_link() {
        assert_eq!(bottleneck(KIND, on_cpus(&["contended 20, all_reduce 10"; 2])), "none");
    }
}
