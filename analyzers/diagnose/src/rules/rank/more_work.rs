//! `more_work`: One rank has larger inputs than the others, or more of them. Even out the batches.
//!
//! ```diff
//! -shard = samples[rank * size : (rank + 1) * size]
//! +shard = sorted(samples, key=len)[rank::world_size]
//! ```
//!
//! In a mixture of experts, this rank may hold an expert that is in demand. To see the inputs' sizes, marey needs a
//! full step. The gain is that of spreading the same work evenly.

use marey_graph::{Edits, Peers};

use crate::compare::{Explanation, Lag, levelling};
use crate::model::sorted;
use crate::rules::fault::Hardware;
use crate::rules::lagging::LagRule;

pub(super) struct MoreWork;

impl LagRule for MoreWork {
    const CAUSE: &'static str = "more_work";
    const REMEDY: &'static str = "spreading the work";
    const HARDWARE: Hardware = Hardware::LocatesRanks;

    fn explains(&self, _peers: &Peers, lag: &Lag) -> bool {
        lag.explanation == Explanation::LargerInputs
    }

    fn time_lost(&self, _peers: &Peers, _lag: &Lag) -> &'static str {
        "on extra work"
    }

    /// The work has to be done somewhere, so the rank's peers take their share of it.
    fn fix(&self, peers: &Peers, lags: &[&Lag], edits: &mut Edits) {
        for class in &peers.classes {
            let in_class = lags.iter().filter(|lag| class.contains(&lag.rank));
            let steps = sorted(in_class.flat_map(|lag| lag.behind.iter().copied()));
            if !steps.is_empty() {
                levelling::spread_work(edits, peers, class, steps);
            }
        }
    }

    fn advice(&self, peers: &Peers, lag: &Lag) -> &'static str {
        // An all-to-all hands each rank the tokens of its experts, so a rank that gets more has an expert in demand.
        let calls = &peers.job.process(peers[lag.rank].first_process()).calls;
        if calls.iter().any(|call| &*call.op == "all_to_all") {
            return "If the job routes tokens to experts, this rank has a hot one. Raise the weight of the balancing loss, cap \
                    each expert's tokens, or move experts between ranks. Otherwise even out the ranks' sequence lengths.";
        }
        "Even out batch sizes or sequence lengths between ranks, by packing or by bucketing."
    }
}

#[cfg(test)]
mod tests {
    use expect_test::expect;
    use marey_format::Trace;
    use marey_format::internal::{Collective, words};
    use marey_sketch::change_rows;

    use crate::testing::{findings, on_cpus};

    #[test]
    fn extra_work_is_shared_out_and_not_removed() {
        let expected = expect![[r#"
            more_work: rank 1 spends 40 ms a step on extra work while the others wait; spreading the work takes the average step from 63 to 43 ms
            - rank 1: 60 ms working, against 20 ms on rank 0
            - aten::mm takes 60 ms a step against 20 ms on rank 0, on inputs that are 200% larger
            - behind in steps 1-10, of 10 steady steps"#]];
        expected.assert_eq(&findings(on_cpus(&["work 20, all_reduce 3", "heavy 60, all_reduce 3"])));
    }

    #[test]
    fn only_a_job_with_all_to_alls_is_told_of_a_hot_expert() {
        let advice = |op| {
            let mut job = on_cpus(&["work 20, all_reduce 3", "heavy 60, all_reduce 3"]);
            for recording in &mut job {
                change_rows(&mut recording.tables.collectives, |row| Collective { op, ..row });
            }
            crate::stragglers(&Trace::from_recordings(job), &Default::default()).unwrap().findings[0].advice
        };
        assert!(advice(words::ALL_TO_ALL).contains("hot one"));
        assert!(!advice(words::ALL_REDUCE).contains("expert"));
    }
}
