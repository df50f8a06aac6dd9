//! `gc`: Ranks pause for Python's garbage collector at different times, so they wait for each other. Collect on all in
//! the same step.
//!
//! ```diff
//! -gc.enable()
//! +gc.disable()
//! +if step % 100 == 0:
//! +    gc.collect()
//! ```
//!
//! A rank that simply spends longer in the collector than the others is reported too.

use marey_graph::{Cost, Peers};

use crate::compare::Lag;
use crate::rules::lagging::LagRule;

pub(super) struct Gc;

impl LagRule for Gc {
    const CAUSE: &'static str = "gc";

    fn explains(&self, _peers: &Peers, lag: &Lag) -> bool {
        lag.cost == Cost::Gc
    }

    fn advice(&self, _peers: &Peers, _lag: &Lag) -> &'static str {
        "Call gc.freeze() after set-up, or turn automatic collection off and collect on all ranks in the same step."
    }
}

#[cfg(test)]
mod tests {
    use expect_test::expect;

    use crate::testing::{findings, on_cpus};

    #[test]
    fn a_rank_that_collects_in_every_step_is_named() {
        let expected = expect![[r#"
            gc: rank 1 spends 30 ms a step collecting garbage while the others wait; fixing it takes the average step from 73 to 43 ms
            - rank 1: 30 ms collecting garbage, against 0 on rank 0
            - behind in steps 1-10, of 10 steady steps"#]];
        expected.assert_eq(&findings(on_cpus(&["work 40, all_reduce 3", "gc 30, work 40, all_reduce 3"])));
    }
}
