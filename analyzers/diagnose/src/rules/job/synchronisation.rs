//! A call such as `.item()` makes the host wait for its GPU, which then runs out of kernels.

use marey_graph::{Edits, Error};

use crate::rules::candidate::{Candidate, JobRule};
use crate::rules::context::Context;

pub(super) const RULE: JobRule = JobRule {
    kind: "synchronisation",
    advice: "Look for .item(), .cpu(), printing of tensors, masks as indices, and copies without non_blocking=True.",
    detect,
};

fn detect(context: &Context) -> Result<Option<Candidate>, Error> {
    if !context.has_hosts_and_gpus() {
        return Ok(None);
    }
    let edits = Edits { without_synchronisation: true, ..Edits::default() };
    let claim = "the host waits for the GPU, which then waits for the host; if the host never waited";
    Ok(Some(Candidate::new(edits, claim)))
}

#[cfg(test)]
mod tests {
    use expect_test::expect;

    use crate::testing::{bottleneck, on_gpus};

    #[test]
    fn a_wait_costs_the_host_work_that_follows_it() {
        let job = on_gpus(&["kernels 10 2, sync, python 10, kernels 10 2, sync"]);
        let expected = expect![
            "the host waits for the GPU, which then waits for the host; if the host never waited, the step would go from 50 to 40 ms"
        ];
        expected.assert_eq(&bottleneck("synchronisation", job));
        assert_eq!(bottleneck("synchronisation", on_gpus(&["kernels 10 2, sync, kernels 10 2, sync"])), "none");
    }
}
