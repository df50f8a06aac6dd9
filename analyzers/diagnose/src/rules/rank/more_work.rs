//! A rank has larger inputs than its peers, or more of them.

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

    fn advice(&self, _peers: &Peers, _lag: &Lag) -> &'static str {
        "Even out batch sizes or sequence lengths between ranks, by packing or by bucketing."
    }
}

#[cfg(test)]
mod tests {
    use expect_test::expect;

    use crate::testing::{findings, on_cpus};

    #[test]
    fn extra_work_is_shared_out_and_not_removed() {
        let expected = expect![[r#"
            more_work: rank 1 spends 40 ms a step on extra work while the others wait; spreading the work takes the step from 63 to 43 ms
            - rank 1: 60 ms working, against 20 ms on rank 0
            - aten::mm takes 60 ms a step against 20 ms on rank 0, on inputs that are 200% larger
            - behind in steps 1-10, of 10 steady steps"#]];
        expected.assert_eq(&findings(on_cpus(&["work 20, all_reduce 3", "heavy 60, all_reduce 3"])));
    }
}
