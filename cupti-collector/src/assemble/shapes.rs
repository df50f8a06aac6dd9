//! Input shapes as text, worked out once for each distinct list.

use marey_format::internal::NameId;
use marey_format::stored::MISSING_SHAPES;
use rustc_hash::FxHashMap;

use super::Output;

/// Bounds memory when a job's shapes never repeat. Past it, operators keep their count of elements.
const MAX_SHAPES: usize = 100_000;

#[derive(Default)]
pub(super) struct Shapes(FxHashMap<Box<[i32]>, (NameId, i64)>);

impl Shapes {
    /// The text and the number of elements. `dims` holds each tensor's rank and then its sizes.
    #[inline]
    pub(super) fn describe(&mut self, dims: &[i32], output: &mut Output) -> (Option<NameId>, i64) {
        if let Some(&(text, elements)) = self.0.get(dims) {
            return (Some(text), elements);
        }
        let mut rest = dims;
        let tensors: Vec<&[i32]> = std::iter::from_fn(|| {
            let (&rank, sizes) = rest.split_first()?;
            let sizes_and_rest = sizes.split_at_checked(rank as usize)?;
            rest = sizes_and_rest.1;
            Some(sizes_and_rest.0)
        })
        .collect();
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
