//! `host_stall`: One rank runs Python code that the others do not, such as logging. Run it less often.
//!
//! ```diff
//! -if rank == 0:
//! +if rank == 0 and step % 100 == 0:
//!      log_weights(model)
//! ```
//!
//! To tell this code from the model's operators, marey needs full steps.

use marey_graph::Peers;

use crate::compare::{Explanation, Lag};
use crate::rules::lagging::{LOOK_FOR_OWN_CODE, LagRule};

pub(super) struct HostCode;

impl LagRule for HostCode {
    const CAUSE: &'static str = "host_stall";

    fn explains(&self, _peers: &Peers, lag: &Lag) -> bool {
        lag.explanation == Explanation::OutsideOperators
    }

    fn time_lost(&self, _peers: &Peers, _lag: &Lag) -> &'static str {
        "in code outside PyTorch's operators"
    }

    fn advice(&self, _peers: &Peers, _lag: &Lag) -> &'static str {
        LOOK_FOR_OWN_CODE
    }
}

#[cfg(test)]
mod tests {
    use expect_test::expect;

    use crate::testing::{findings, on_cpus};

    #[test]
    fn a_rank_that_runs_more_python_is_named() {
        let expected = expect![[r#"
            host_stall: rank 1 spends 30 ms a step in code outside PyTorch's operators while the others wait; fixing it takes the average step from 73 to 43 ms
            - rank 1: 70 ms working, against 40 ms on rank 0
            - 30 ms of that is on the CPU but in no operator, against 0 on rank 0
            - behind in steps 1-10, of 10 steady steps"#]];
        expected.assert_eq(&findings(on_cpus(&["work 40, all_reduce 3", "python 30, work 40, all_reduce 3"])));
    }
}
