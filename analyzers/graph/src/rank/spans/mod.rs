//! The tree of a recording's spans on all its threads, and the span that launched each kernel.
//!
//! The tables and the planners ask this which span is inside which. It knows nothing of steps, waiting or the graph.

mod nesting;
mod origins;
mod tree;

pub use tree::{AUTOGRAD_NODE, Origin, SpanIndex, SpanNode, SpanTree};

use marey_format::internal::Tables;
use typed_index_collections::TiSlice;

use super::device::{FinishedIndex, FinishedKernel};

/// `kernels` are the recording's [`crate::finished_kernels`].
pub fn span_tree(
    tables: &Tables,
    main_thread: Option<i64>,
    kernels: &TiSlice<FinishedIndex, FinishedKernel>,
) -> SpanTree {
    let (mut tree, calls) = nesting::nest_spans(tables, main_thread);
    origins::find_origins(&mut tree, tables, kernels, calls);
    tree
}
