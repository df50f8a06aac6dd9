//! The precision in which each matrix product, convolution and attention ran.

use marey_format::internal::Tables;
use marey_gpus::{KernelName, Precision};
use marey_graph::{CountedOperator, FinishedIndex, FinishedKernel, SpanIndex, SpanTree, length};
use rustc_hash::FxHashMap;

pub(crate) struct Precisions {
    /// What the names of each counted operator's kernels say.
    by_kernels: FxHashMap<SpanIndex, Option<Precision>>,
    /// The share of the time of arithmetic kernels that no counted operator launched.
    pub uncounted_share: f64,
}

impl Precisions {
    pub(crate) fn read<'a>(
        tables: &Tables,
        tree: &SpanTree,
        counted: &[CountedOperator],
        kernels: impl Iterator<Item = (FinishedIndex, &'a FinishedKernel)>,
    ) -> Self {
        let mut by_kernels: FxHashMap<_, Option<Precision>> = counted.iter().map(|it| (it.span, None)).collect();
        let mut names = FxHashMap::default();
        let mut arithmetic_ns = 0;
        let mut uncounted_ns = 0;
        for (index, kernel) in kernels {
            let name = tables.kernels.name.get(kernel.row);
            let by_name = *names.entry(name).or_insert_with(|| KernelName::read(&tables.names[name]));
            // A kernel with no launch is left over from before the recording.
            if !by_name.is_arithmetic || tree.origins[index].launch.is_none() {
                continue;
            }
            arithmetic_ns += length(&kernel.time).0;
            let mut around = tree.origins[index].owner.into_iter().flat_map(|owner| tree.outwards(owner));
            match around.find(|span| by_kernels.contains_key(span)) {
                Some(span) => _ = by_kernels.entry(span).and_modify(|known| *known = known.or(by_name.precision)),
                None => uncounted_ns += length(&kernel.time).0,
            }
        }
        Self { by_kernels, uncounted_share: uncounted_ns as f64 / arithmetic_ns.max(1) as f64 }
    }

    /// Only a kernel's name tells float32 from TF32.
    pub(crate) fn of(&self, operator: &CountedOperator) -> Option<Precision> {
        operator.dtype().and_then(Precision::from_dtype).or(*self.by_kernels.get(&operator.span)?)
    }
}
