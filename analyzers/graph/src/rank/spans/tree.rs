//! The tree, and the ways to walk it.

use std::ops::{Index, Range};

use marey_format::internal::{Nanos, RankTime};
use typed_index_collections::TiVec;

use crate::base::index_types;
use crate::rank::device::FinishedIndex;

/// How the name of the span around each node of a backward pass begins.
pub const AUTOGRAD_NODE: &str = "autograd::engine::evaluate_function";

index_types! {
    /// A node of a [`SpanTree`].
    pub struct SpanIndex;
}

pub struct SpanTree {
    /// By thread, and each before those inside it.
    pub nodes: TiVec<SpanIndex, SpanNode>,
    pub origins: TiVec<FinishedIndex, Origin>,
}

/// The `self_` times leave out the spans inside.
#[derive(Default)]
pub struct SpanNode {
    /// Its row in the `spans` table.
    pub row: usize,
    pub time: Range<RankTime>,
    pub(super) thread: Option<i64>,
    /// The moment that decides which span it is inside.
    pub(super) anchor: RankTime,
    /// The span around it. For the autograd thread's outermost, that is the annotation open on the main thread.
    pub parent: Option<SpanIndex>,
    /// The nodes inside it on its own thread.
    pub inside: Range<SpanIndex>,
    pub self_time: Nanos,
    pub self_device_time: Nanos,
    pub device_time: Nanos,
    pub kernel_count: i64,
}

/// Where a kernel came from.
#[derive(Clone, Copy, Default)]
pub struct Origin {
    /// The API call that launched it.
    pub launch: Option<SpanIndex>,
    /// The innermost span around that call.
    pub owner: Option<SpanIndex>,
}

impl SpanTree {
    /// The span, and then those around it.
    pub fn outwards(&self, span: SpanIndex) -> impl Iterator<Item = SpanIndex> {
        std::iter::successors(Some(span), |&inner| self[inner].parent)
    }

    /// The innermost span that is open on a thread at this moment.
    pub fn innermost_at(&self, thread: Option<i64>, moment: RankTime) -> Option<SpanIndex> {
        let last_begun =
            self.nodes.partition_point(|node| (node.thread, node.anchor) <= (thread, moment)).previous()?;
        let mut on_thread = self.outwards(last_begun).take_while(|&span| self[span].thread == thread);
        on_thread.find(|&span| moment < self[span].time.end)
    }
}

impl Index<SpanIndex> for SpanTree {
    type Output = SpanNode;

    #[inline]
    fn index(&self, span: SpanIndex) -> &SpanNode {
        &self.nodes[span]
    }
}
