//! The ranks wait for their data loaders.

use marey_graph::{Cost, Edits, Error};

use crate::rules::candidate::{Candidate, JobRule};
use crate::rules::context::Context;

pub(super) const RULE: JobRule = JobRule {
    kind: "input_pipeline",
    advice: "Give the DataLoader more workers or more prefetching, or make each sample cheaper to read and decode.",
    detect,
};

fn detect(context: &Context) -> Result<Option<Candidate>, Error> {
    if !context.has_cost(Cost::DataLoading) {
        return Ok(None);
    }
    let edits = Edits::without([Cost::DataLoading]);
    Ok(Some(Candidate::new(edits, "the job waits for its input; with data always ready")))
}

#[cfg(test)]
mod tests {
    use expect_test::expect;

    use crate::testing::{bottleneck, on_cpus, on_gpus};

    #[test]
    fn loading_on_every_rank_is_a_bottleneck() {
        let job = on_cpus(&["load 30, work 20, all_reduce 1"; 2]);
        let expected =
            expect!["the job waits for its input; with data always ready, the step would go from 51 to 21 ms"];
        expected.assert_eq(&bottleneck("input_pipeline", job));
    }

    #[test]
    fn loading_that_queued_kernels_hide_is_none() {
        let job = on_gpus(&["kernels 10 5, load 30, sync"]);
        assert_eq!(bottleneck("input_pipeline", job), "none");
    }
}
