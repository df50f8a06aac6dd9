//! `slow_device`: One rank's GPU or CPU takes longer for the same work. Check its clocks and temperature with
//! `nvidia-smi -q`, and replace it if it stays slow.
//!
//! ```diff
//! -os.environ["CUDA_VISIBLE_DEVICES"] = "0,1,2,3"
//! +os.environ["CUDA_VISIBLE_DEVICES"] = "0,1,2,4"
//! ```
//!
//! To see this, marey needs a full step, or light steps on a GPU. Without the inputs' sizes, a rank that always has a
//! larger batch looks the same, and the finding says so. `marey elastic` can give a slow device a smaller batch.

use marey_graph::{Cost, Peers};

use crate::compare::{Explanation, Lag};
use crate::rules::fault::Hardware;
use crate::rules::lagging::{CHECK_THE_GPU, LagRule};

pub(super) struct SlowDevice;

impl LagRule for SlowDevice {
    const CAUSE: &'static str = "slow_device";
    const HARDWARE: Hardware = Hardware::MayBeThrottled;

    fn explains(&self, _peers: &Peers, lag: &Lag) -> bool {
        lag.explanation == Explanation::SlowerAtSameWork
    }

    fn time_lost(&self, _peers: &Peers, lag: &Lag) -> &'static str {
        match lag.cost {
            Cost::Device if has_sizes(lag) => "more on the same kernels",
            Cost::Device => "more in kernels",
            _ => "more on the same work",
        }
    }

    fn advice(&self, _peers: &Peers, lag: &Lag) -> &'static str {
        match lag.cost {
            Cost::Device if has_sizes(lag) => CHECK_THE_GPU,
            Cost::Device => {
                "Without input sizes the trace cannot tell a slow GPU from a batch that is always larger. Compare the \
                 batches, then check that GPU's clocks, temperature and power cap with nvidia-smi -q."
            }
            _ => {
                "Compare its machine with its peers': clock speed, throttling, thread count, memory placement and \
                 neighbours on the same physical core."
            }
        }
    }
}

fn has_sizes(lag: &Lag) -> bool {
    lag.work.as_ref().is_some_and(|work| work.has_sizes())
}

#[cfg(test)]
mod tests {
    use expect_test::expect;

    use crate::testing::{findings, on_gpus};

    #[test]
    fn a_gpu_that_is_slower_at_the_same_kernels_is_named() {
        let job = on_gpus(&["kernels 20 1, all_reduce 3, wait, sync", "kernels 20 1.5, all_reduce 3, wait, sync"]);
        let expected = expect![[r#"
            slow_device: rank 1 spends 10 ms a step more on the same kernels while the others wait; fixing it takes the average step from 33 to 23 ms
            - rank 1: 30 ms in kernels, against 20 ms on rank 0
            - aten::mm takes 30 ms a step against 20 ms on rank 0, on inputs of the same size
            - behind in steps 1-10, of 10 steady steps
            - rank 1 runs on GPU 0 of host node"#]];
        expected.assert_eq(&findings(job));
    }
}
