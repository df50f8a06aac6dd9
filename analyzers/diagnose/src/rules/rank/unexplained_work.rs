//! `unknown`: A rank is behind, and the trace lacks the detail to say why. Record full steps.
//!
//! ```diff
//! -with marey.record("runs/a", detail="light"):
//! +with marey.record("runs/a", detail="full"):
//!      train(batch)
//! ```
//!
//! `marey capture` asks a running job for full steps. In a GPU job, this can also be a CPU that is slower to launch the
//! work.

use marey_graph::{Cost, Peers};

use crate::compare::{Explanation, Lag};
use crate::rules::lagging::LagRule;

/// It holds [`Cost::Cpu`] or [`Cost::Device`].
pub(super) struct UnexplainedWork(pub Cost);

impl LagRule for UnexplainedWork {
    const CAUSE: &'static str = "unknown";

    fn explains(&self, _peers: &Peers, lag: &Lag) -> bool {
        lag.cost == self.0 && lag.explanation == Explanation::Unclear
    }

    fn time_lost(&self, _peers: &Peers, lag: &Lag) -> &'static str {
        if lag.cost == Cost::Device { "more in kernels" } else { "more at work" }
    }

    fn advice(&self, peers: &Peers, lag: &Lag) -> &'static str {
        if lag.cost == Cost::Cpu && peers.has_kernels {
            "Its host is slower to launch the work. Compare its CPU with its peers': clock speed, NUMA placement, and \
             what else runs on its cores."
        } else {
            "Record these steps with --detail full, and compare the ranks' operators."
        }
    }
}

#[cfg(test)]
mod tests {
    use expect_test::expect;

    use crate::testing::findings;

    #[test]
    fn light_steps_show_that_a_rank_is_slow_but_not_why() {
        let programs = ["work 40, all_reduce 3", "work 80, all_reduce 3"];
        let job = marey_sketch::record(2, 11, false, |rank, _| programs[rank].to_owned());
        let expected = expect![[r#"
            unknown: rank 1 spends 40 ms a step more at work while the others wait; fixing it takes the average step from 83 to 43 ms
            - rank 1: 80 ms working, against 40 ms on rank 0
            - none of these steps has its operators recorded
            - behind in steps 1-10, of 10 steady steps"#]];
        expected.assert_eq(&findings(job));
    }
}
