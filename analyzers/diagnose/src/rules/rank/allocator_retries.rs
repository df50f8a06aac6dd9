//! `allocator`: One rank keeps asking the GPU's driver for memory, often because it is nearly full. Let the allocator's
//! segments grow.
//!
//! ```diff
//! +os.environ["PYTORCH_CUDA_ALLOC_CONF"] = "expandable_segments:True"
//!  import torch
//! ```
//!
//! To see this, marey needs full steps on a GPU.

use marey_graph::{Cost, Peers};

use crate::compare::{Lag, usual_stall_span};
use crate::rules::fault::Hardware;
use crate::rules::lagging::LagRule;
use crate::rules::shared_advice::{FOR_THE_ALLOCATOR, is_allocator_call};

pub(super) struct AllocatorRetries;

impl LagRule for AllocatorRetries {
    const CAUSE: &'static str = "allocator";
    const HARDWARE: Hardware = Hardware::LocatesRanks;

    fn explains(&self, peers: &Peers, lag: &Lag) -> bool {
        lag.cost == Cost::Stall && usual_stall_span(peers, lag).is_some_and(is_allocator_call)
    }

    fn time_lost(&self, _peers: &Peers, _lag: &Lag) -> &'static str {
        "in its allocator's calls to the driver"
    }

    fn evidence(&self, peers: &Peers, lag: &Lag) -> Vec<String> {
        vec![lag.in_words(peers, self.time_lost(peers, lag))]
    }

    fn advice(&self, _peers: &Peers, _lag: &Lag) -> &'static str {
        FOR_THE_ALLOCATOR.text
    }
}

#[cfg(test)]
mod tests {
    use expect_test::expect;
    use marey_format::internal::{Span, words};
    use marey_sketch::change_rows;

    use crate::testing::{findings, on_gpus};

    #[test]
    fn a_stall_in_cuda_malloc_is_the_allocators() {
        let programs = ["load 0.1", "load 30"].map(|stall| format!("{stall}, kernels 10 2, all_reduce 2, wait, sync"));
        let mut job = on_gpus(&[&programs[0], &programs[1]]);
        for recording in &mut job {
            let name = recording.tables.names.intern("cudaMalloc");
            change_rows(&mut recording.tables.spans, |row| match row.kind {
                words::DATA_LOADING => Span { kind: words::API, name, ..row },
                _ => row,
            });
        }
        let expected = expect![[r#"
            allocator: rank 1 spends 30 ms a step in its allocator's calls to the driver while the others wait; fixing it takes the average step from 52 to 22 ms
            - rank 1: 30 ms in its allocator's calls to the driver, against 0 on rank 0
            - behind in steps 1-10, of 10 steady steps
            - rank 1 runs on GPU 0 of host node"#]];
        expected.assert_eq(&findings(job));
    }
}
