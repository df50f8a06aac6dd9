//! A value that is worked out from a name's text once, however many rows have that name.

use marey_format::internal::{NameId, Names};

pub(crate) struct PerName<'a, T> {
    names: &'a Names,
    values: Vec<Option<T>>,
}

impl<'a, T: Copy> PerName<'a, T> {
    pub(crate) fn new(names: &'a Names) -> Self {
        Self { names, values: vec![None; names.count()] }
    }

    #[inline]
    pub(crate) fn get_or_compute(&mut self, name: NameId, compute: impl FnOnce(&str) -> T) -> T {
        *self.values[name.index()].get_or_insert_with(|| compute(&self.names[name]))
    }
}
