//! `host_stall`: One rank sleeps, as when it waits for a file or a lock. Do that in the background.
//!
//! ```diff
//! -write_log(values)
//! +executor.submit(write_log, values)
//! ```
//!
//! A wait for a collective or for the GPU does not count. Where the operating system gives no run-queue times, the rank
//! may only lack a CPU core, so the cause is `unknown`.

use marey_graph::{Cost, Peers};

use crate::compare::{Lag, spent_on, usual_stall_span};
use crate::rules::lagging::{LOOK_FOR_OWN_CODE, LagRule};

pub(super) struct Stall;

/// The same, where the operating system does not count the time in its run queue. The rank may only lack a CPU.
pub(super) struct StallOrQueue;

impl LagRule for Stall {
    const CAUSE: &'static str = "host_stall";

    fn explains(&self, peers: &Peers, lag: &Lag) -> bool {
        lag.cost == Cost::Stall && peers[lag.rank].has_run_queue
    }

    /// Without the scheduler's counters, a stall is only something that took far too long.
    fn time_lost(&self, peers: &Peers, lag: &Lag) -> &'static str {
        if peers[lag.rank].has_cpu_times { spent_on(Cost::Stall) } else { "in stalls of its host" }
    }

    fn evidence(&self, peers: &Peers, lag: &Lag) -> Vec<String> {
        let mut evidence = vec![lag.in_words(peers, self.time_lost(peers, lag))];
        if let Some(span) = usual_stall_span(peers, lag) {
            evidence.push(match (span, peers[lag.rank].has_cpu_times) {
                ("", true) => "it sleeps outside any recorded span, and not for a communication".to_owned(),
                (span, true) => format!("it sleeps inside {span}, and not for a communication"),
                ("", false) => "its longest stalls are between operators".to_owned(),
                (span, false) => format!("its longest stalls are inside {span}"),
            });
        }
        evidence
    }

    fn advice(&self, peers: &Peers, lag: &Lag) -> &'static str {
        if peers[lag.rank].has_cpu_times {
            return LOOK_FOR_OWN_CODE;
        }
        "The trace has no CPU times to say why. Look for other users of its cores, Python's garbage collector, logging \
         and locks; `marey record` tells them apart."
    }
}

impl LagRule for StallOrQueue {
    const CAUSE: &'static str = "unknown";

    fn explains(&self, peers: &Peers, lag: &Lag) -> bool {
        lag.cost == Cost::Stall && !peers[lag.rank].has_run_queue
    }

    fn time_lost(&self, peers: &Peers, lag: &Lag) -> &'static str {
        Stall.time_lost(peers, lag)
    }

    fn evidence(&self, peers: &Peers, lag: &Lag) -> Vec<String> {
        Stall.evidence(peers, lag)
    }

    fn advice(&self, _peers: &Peers, _lag: &Lag) -> &'static str {
        "This kernel gives no run-queue times, so check both for blocking calls and for other users of its cores."
    }
}

#[cfg(test)]
mod tests {
    use expect_test::expect;
    use marey_format::internal::ThreadTime;
    use marey_sketch::change_rows;

    use crate::testing::{findings, on_cpus};

    const PROGRAMS: [&str; 2] = ["work 40, all_reduce 3", "sleep 30, work 40, all_reduce 3"];

    #[test]
    fn a_rank_that_sleeps_is_named() {
        let expected = expect![[r#"
            host_stall: rank 1 spends 30 ms a step stalled off the CPU while the others wait; fixing it takes the average step from 73 to 43 ms
            - rank 1: 30 ms stalled off the CPU, against 0 on rank 0
            - it sleeps outside any recorded span, and not for a communication
            - behind in steps 1-10, of 10 steady steps"#]];
        expected.assert_eq(&findings(on_cpus(&PROGRAMS)));
    }

    #[test]
    fn a_short_stall_counts_once_it_comes_in_nearly_every_step() {
        // The other rank's longer work hides half of it, so it gains under a tenth of the step.
        let in_steps = |is_stalled: fn(i64) -> bool| {
            marey_sketch::record(2, 21, true, |rank, step| match rank {
                1 if is_stalled(step) => "sleep 14, work 80, all_reduce 3".to_owned(),
                1 => "work 80, all_reduce 3".to_owned(),
                _ => "work 86, all_reduce 3".to_owned(),
            })
        };
        assert!(findings(in_steps(|_| true)).starts_with("host_stall: rank 1"));
        assert_eq!(findings(in_steps(|step| step % 3 != 0)), "none");
    }

    #[test]
    fn sleep_cannot_be_told_from_queueing_without_run_queue_times() {
        let mut job = on_cpus(&PROGRAMS);
        for recording in &mut job {
            change_rows(&mut recording.tables.thread_times, |row| ThreadTime { run_queue_ns: None, ..row });
        }
        let expected = expect![[r#"
            unknown: rank 1 spends 30 ms a step stalled off the CPU while the others wait; fixing it takes the average step from 73 to 43 ms
            - rank 1: 30 ms stalled off the CPU, against 0 on rank 0
            - it sleeps outside any recorded span, and not for a communication
            - behind in steps 1-10, of 10 steady steps"#]];
        expected.assert_eq(&findings(job));
    }
}
