//! `cpu_contention`: All ranks wait for a free CPU core. Run fewer threads, workers or ranks on each machine, and check
//! the container's CPU limit.
//!
//! ```diff
//! -torch.set_num_threads(cores)
//! +torch.set_num_threads(cores // ranks_on_this_host)
//! ```
//!
//! marey reports this when most ranks wait for a core during a fifth of the time in which they want to run. The gain is
//! that of a core for every thread. Gloo is then slow on any link, so marey judges only a change in its transfers.

use marey_graph::{Cost, Edits, Error, query, share};
use marey_text::percent;

use crate::rules::candidate::{Advice, Candidate, JobRule};
use crate::rules::context::Context;

pub(super) const RULE: JobRule = JobRule { kind: "cpu_contention", takes_from: &["host_code", "host_bound"], detect };

const ADVICE: Advice = Advice {
    text: "Find what else runs on its cores, such as another job, loader workers, too many OpenMP threads or more ranks than \
           cores, and check the container's CPU limit. Judge Gloo's transfers only afterwards.",
    example: "torch.set_num_threads(cores // ranks_on_this_host)",
};

fn detect(context: &Context) -> Result<Option<Candidate>, Error> {
    let Some(starvation) = &context.starvation else { return Ok(None) };
    let mut edits = Edits::without([Cost::RunQueue]);
    // The counters are the training thread's. Gloo's threads are taken to have got the same share of a CPU.
    for collective in query::collectives(context.job) {
        if collective.first_call().is_on_host() {
            edits.transfer_limits.insert(collective.index, share(collective.transfer, starvation.running_share));
        }
    }
    let evidence =
        format!("a thread that wants to run gets a CPU for {} of the time", percent(starvation.running_share));
    let claim = "the job is short of CPUs, and its threads queue for one; with a CPU for each";
    Ok(Some(Candidate::new(edits, claim, ADVICE).with_evidence([evidence]).priced_by_idle_gpu(context)))
}

#[cfg(test)]
mod tests {
    use expect_test::expect;

    use crate::testing::{bottleneck, on_cpus};

    #[test]
    fn starved_ranks_gain_in_their_work_and_in_their_transfers() {
        let job = on_cpus(&["contended 20, all_reduce 10"; 2]);
        let expected = expect![[r#"
            the job is short of CPUs, and its threads queue for one; with a CPU for each, the average step would go from 50 to 25 ms
            - a thread that wants to run gets a CPU for 50% of the time
            try: Find what else runs on its cores, such as another job, loader workers, too many OpenMP threads or more ranks than cores, and check the container's CPU limit"#]];
        expected.assert_eq(&bottleneck("cpu_contention", job));
    }
}
