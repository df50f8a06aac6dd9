//! Input shapes as text, worked out once for each distinct list.

use marey_format::internal::NameId;
use marey_format::stored::MISSING_SHAPES;
use rustc_hash::FxHashMap;

use crate::assemble::output::Output;

/// Bounds memory when a job's shapes never repeat. Past it, operators keep their count of elements.
const MAX_SHAPES: usize = 100_000;

#[derive(Default)]
pub(crate) struct Shapes(FxHashMap<Box<[i32]>, (NameId, i64)>);

impl Shapes {
    /// The text and the number of elements. `dims` holds each tensor's rank and then its sizes.
    #[inline]
    pub(crate) fn describe(&mut self, dims: &[i32], output: &mut Output) -> (Option<NameId>, i64) {
        if let Some(&(text, elements)) = self.0.get(dims) {
            return (Some(text), elements);
        }
        let tensors = sizes_of_tensors(dims);
        let count = |sizes: &&[i32]| sizes.iter().map(|&size| i64::from(size)).fold(1, i64::saturating_mul);
        let elements = tensors.iter().map(count).fold(0, i64::saturating_add);
        if self.0.len() >= MAX_SHAPES {
            output.lose(MISSING_SHAPES, 1);
            return (None, elements);
        }
        let text = output.tables.names.intern(&format!("{tensors:?}").replace(' ', ""));
        self.0.insert(dims.into(), (text, elements));
        (Some(text), elements)
    }
}

fn sizes_of_tensors(mut dims: &[i32]) -> Vec<&[i32]> {
    let mut tensors = Vec::new();
    while let Some((&rank, after_rank)) = dims.split_first()
        && let Some((sizes, rest)) = after_rank.split_at_checked(rank as usize)
    {
        tensors.push(sizes);
        dims = rest;
    }
    tensors
}
