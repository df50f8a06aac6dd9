//! `data_loading`: One rank waits longer for its data than the others. Check its storage and its shard, or load further
//! ahead.
//!
//! ```diff
//! -loader = DataLoader(dataset, num_workers=1)
//! +loader = DataLoader(dataset, num_workers=4, prefetch_factor=4)
//! ```
//!
//! marey sees any DataLoader. Mark a loader of another kind with `marey record --span data_loading=TARGET`.

use marey_graph::{Cost, Peers};

use crate::compare::Lag;
use crate::rules::lagging::LagRule;

pub(super) struct DataLoading;

impl LagRule for DataLoading {
    const CAUSE: &'static str = "data_loading";

    fn explains(&self, _peers: &Peers, lag: &Lag) -> bool {
        lag.cost == Cost::DataLoading
    }

    fn advice(&self, _peers: &Peers, _lag: &Lag) -> &'static str {
        "Give its DataLoader more workers or more prefetching, and check the storage and the shard that it reads."
    }
}

#[cfg(test)]
mod tests {
    use expect_test::expect;

    use crate::testing::{findings, on_cpus};

    #[test]
    fn a_rank_with_a_slow_loader_is_named() {
        let job = on_cpus(&["load 1, work 40, all_reduce 3", "load 31, work 40, all_reduce 3"]);
        let expected = expect![[r#"
            data_loading: rank 1 spends 30 ms a step loading data while the others wait; fixing it takes the average step from 74 to 44 ms
            - rank 1: 31 ms loading data, against 1.0 ms on rank 0
            - behind in steps 1-10, of 10 steady steps"#]];
        expected.assert_eq(&findings(job));
    }
}
