//! The finished rows of the `kernels` table, with their recorded times and their kinds.

use std::ops::Range;

use marey_format::internal::{Kernel as KernelRow, RankTime, Table, Tables, is_communication_kernel, words};
use typed_index_collections::TiVec;

use super::kernels::KernelKind;
use crate::base::{PerName, index_types};
use crate::rank::extent::extent;

index_types! {
    /// One of a recording's [`finished_kernels`].
    pub struct FinishedIndex;
}

/// A kernel, a copy or a memset. Unlike the graph's kernels, these keep their times even where they overlap.
pub struct FinishedKernel {
    /// Its row in the `kernels` table.
    pub row: usize,
    pub kind: KernelKind,
    /// When it kept the device busy. A merged run's busy time is put at its start.
    pub time: Range<RankTime>,
    /// The end of its row, which for a merged run is after that of `time`.
    pub end: RankTime,
}

/// In the order of their starts.
pub fn finished_kernels(tables: &Tables) -> TiVec<FinishedIndex, FinishedKernel> {
    let mut kinds = KernelKinds::new(tables);
    let mut kernels = Vec::new();
    for (position, row) in tables.kernels.rows().enumerate() {
        let Some(whole) = row.start_ns.and_then(|start| extent(start, row.duration_ns)) else { continue };
        let kind = kinds.kind_of(&row);
        let mut time = whole.clone();
        if kind == KernelKind::Merged
            && let Some(busy) = extent(whole.start, row.busy_ns)
        {
            time.end = busy.end.min(whole.end);
        }
        kernels.push(FinishedKernel { row: position, kind, time, end: whole.end });
    }
    kernels.sort_by_key(|kernel| kernel.time.start);
    kernels.into()
}

/// Tells the kind of each row.
pub(super) struct KernelKinds<'a> {
    communicates: PerName<'a, bool>,
}

impl<'a> KernelKinds<'a> {
    pub(super) fn new(tables: &'a Tables) -> Self {
        Self { communicates: PerName::new(&tables.names) }
    }

    #[inline]
    pub(super) fn kind_of(&mut self, row: &KernelRow) -> KernelKind {
        match row.kind {
            words::MEMCPY | words::MEMSET => KernelKind::Memory,
            words::BUSY => KernelKind::Merged,
            _ if self.communicates.get_or_compute(row.name, is_communication_kernel) => KernelKind::Communication,
            _ => KernelKind::Compute,
        }
    }
}
