//! The API calls that launch kernels.

use marey_graph::TiVec;
use marey_graph::{FinishedIndex, SpanIndex, SpanNode};

use super::recording::Input;

pub(crate) struct Launch<'a> {
    pub call: &'a SpanNode,
    /// A graph's launch has many kernels.
    pub first_kernel: FinishedIndex,
}

/// In the order of their first kernels' starts.
pub(crate) fn launches<'a>(input: &'a Input) -> Vec<Launch<'a>> {
    let tree = input.tree();
    let mut is_listed: TiVec<SpanIndex, bool> = vec![false; tree.nodes.len()].into();
    let mut launches = Vec::new();
    for (index, kernel) in input.kernels.iter_enumerated() {
        let Some(call) = tree.origins[index].launch else {
            if input.selects(input.tables.kernels.step.get(kernel.row)) {
                input.note("device work with no record of its launch, as in `light` steps, is left out");
            }
            continue;
        };
        if !is_listed[call] {
            is_listed[call] = true;
            launches.push(Launch { call: &tree[call], first_kernel: index });
        }
    }
    launches
}
