//! `cpu_contention`: One rank waits for a CPU core that something else uses. Give each rank cores of its own.
//!
//! ```diff
//! -os.sched_setaffinity(0, all_cores)
//! +os.sched_setaffinity(0, cores_of_this_rank)
//! ```
//!
//! To see this, marey needs the scheduler's run-queue times, which only its own recordings have.

use marey_graph::{Cost, Peers};

use crate::compare::Lag;
use crate::rules::lagging::{LagRule, usual_evidence};

pub(super) struct CpuContention;

impl LagRule for CpuContention {
    const CAUSE: &'static str = "cpu_contention";

    fn explains(&self, _peers: &Peers, lag: &Lag) -> bool {
        lag.cost == Cost::RunQueue
    }

    fn evidence(&self, peers: &Peers, lag: &Lag) -> Vec<String> {
        const UNMEASURED: &str =
            "its Gloo threads queue too, for a time that the trace cannot tell, so the gain may be larger";
        let mut evidence = usual_evidence(peers, lag);
        let calls = &peers.job.process(peers[lag.rank].first_process()).calls;
        if calls.iter().any(|call| call.is_on_host()) {
            evidence.push(UNMEASURED.to_owned());
        }
        evidence
    }

    fn advice(&self, _peers: &Peers, _lag: &Lag) -> &'static str {
        "Find what else runs on its cores, such as another job, loader workers or too many OpenMP threads, and give \
         the rank cores of its own."
    }
}

#[cfg(test)]
mod tests {
    use expect_test::expect;

    use crate::testing::{findings, on_cpus};

    #[test]
    fn a_rank_that_shares_its_core_is_named() {
        let expected = expect![[r#"
            cpu_contention: rank 1 spends 40 ms a step queueing for a CPU while the others wait; fixing it takes the average step from 83 to 43 ms
            - rank 1: 40 ms queueing for a CPU, against 0 on rank 0
            - its Gloo threads queue too, for a time that the trace cannot tell, so the gain may be larger
            - behind in steps 1-10, of 10 steady steps"#]];
        expected.assert_eq(&findings(on_cpus(&["work 40, all_reduce 3", "contended 40, all_reduce 3"])));
    }

    #[test]
    fn among_ranks_that_all_queue_a_slow_core_is_no_neighbour() {
        let said = |usual: &str, last: &str| findings(on_cpus(&[usual, usual, last]));
        let slow_core = said("contended 40, all_reduce 3", "contended 60, all_reduce 3");
        assert!(slow_core.starts_with("slow_device: rank 2") && !slow_core.contains("cpu_contention"), "{slow_core}");
        let neighbour = said("contended 20, work 20, all_reduce 3", "contended 40, all_reduce 3");
        assert!(neighbour.starts_with("cpu_contention: rank 2"), "{neighbour}");
    }

    #[test]
    fn stages_that_all_queue_must_differ_by_much() {
        let said = |last: &str| findings(on_cpus(&["contended 20, work 20, send 1, recv 1", last]));
        assert!(!said("recv 0, contended 38, work 2, send 0").contains("cpu_contention"));
        assert!(said("recv 0, contended 80, send 0").contains("cpu_contention: rank 1"));
    }
}
