//! The GPUs run out of kernels, because their hosts launch them too slowly.

use marey_graph::{Cost, Edits, Error};

use crate::rules::candidate::{Candidate, JobRule};
use crate::rules::context::Context;

pub(super) const RULE: JobRule = JobRule {
    kind: "host_bound",
    advice: "Launch fewer and larger kernels: torch.compile, CUDA graphs, fused optimizers or a larger batch. A \
             profiler slows the host too, so check the step time without it.",
    detect,
};

fn detect(context: &Context) -> Result<Option<Candidate>, Error> {
    if !context.has_hosts_and_gpus() {
        return Ok(None);
    }
    let mut edits = Edits::without([Cost::Cpu, Cost::Stall]);
    // A starved job's time in the run queue is a bottleneck of its own.
    if context.starvation.is_none() {
        edits.removed.push(Cost::RunQueue);
    }
    Ok(Some(Candidate::new(edits, "the GPU waits for the host to launch its work; with a host that took no time")))
}

#[cfg(test)]
mod tests {
    use expect_test::expect;

    use crate::testing::{bottleneck, on_gpus};

    #[test]
    fn kernels_that_are_shorter_than_their_launches_leave_the_gpu_idle() {
        let expected = expect![
            "the GPU waits for the host to launch its work; with a host that took no time, the step would go from 4.0 ms to 404 us"
        ];
        expected.assert_eq(&bottleneck("host_bound", on_gpus(&["kernels 400 0.001, sync"])));
        assert_eq!(bottleneck("host_bound", on_gpus(&["kernels 40 1, sync"])), "none");
    }
}
