//! One column of a table, in memory.

use arrow_array::{ArrayRef, RecordBatch};

use crate::tables::cell::{Cell, Stored};
use crate::tables::names::{NameId, Names};
use crate::tables::null_columns::NullColumns;

#[derive(Clone, Debug)]
pub struct Column<C: Cell> {
    /// The rows after these are null, so a column that a source never fills costs nothing.
    values: Vec<C::Stored>,
    rows: usize,
}

impl<C: Cell> Default for Column<C> {
    fn default() -> Self {
        Self { values: Vec::new(), rows: 0 }
    }
}

impl<C: Cell> Column<C> {
    #[inline]
    fn stored(&self, row: usize) -> C::Stored {
        debug_assert!(row < self.rows);
        self.values.get(row).copied().unwrap_or(Stored::NULL)
    }

    #[inline]
    pub fn get(&self, row: usize) -> C {
        C::load(self.stored(row))
    }

    pub fn set(&mut self, row: usize, value: C) {
        self.spell_out_nulls();
        self.values[row] = value.store();
    }

    pub fn iter(&self) -> impl DoubleEndedIterator<Item = C> + ExactSizeIterator + '_ {
        (0..self.rows).map(|row| self.get(row))
    }

    #[inline]
    fn spell_out_nulls(&mut self) {
        if self.values.len() < self.rows {
            self.values.resize(self.rows, Stored::NULL);
        }
    }

    #[inline(always)]
    pub(crate) fn push(&mut self, value: C) {
        let stored = value.store();
        if stored != Stored::NULL {
            self.spell_out_nulls();
            self.values.push(stored);
        }
        self.rows += 1;
    }

    pub(crate) fn truncate(&mut self, rows: usize) {
        self.values.truncate(rows);
        self.rows = self.rows.min(rows);
    }

    pub(crate) fn reorder(&mut self, order: &[usize]) {
        if !self.values.is_empty() {
            self.values = order.iter().map(|&row| self.stored(row)).collect();
        }
        self.rows = order.len();
    }

    pub(crate) fn make_room_for(&mut self, sample: &Self, rows: usize) {
        if !sample.values.is_empty() {
            self.values.reserve_exact(rows.saturating_sub(self.values.len()));
        }
    }

    pub(crate) fn append_rows(&mut self, other: &Self, rows: &[usize], rename: &mut impl FnMut(NameId) -> NameId) {
        if !other.values.is_empty() {
            self.spell_out_nulls();
            self.values.extend(rows.iter().map(|&row| {
                let mut value = other.stored(row);
                value.rename(rename);
                value
            }));
        }
        self.rows += rows.len();
    }

    pub(crate) fn rename(&mut self, rename: &mut impl FnMut(NameId) -> NameId) {
        for value in &mut self.values {
            value.rename(rename);
        }
    }

    pub(crate) fn to_array(&self, names: &Names, nulls: &mut NullColumns) -> ArrayRef {
        match self.values.len() {
            count if count == self.rows => Stored::to_array(&self.values, names),
            0 => nulls.get(&C::Stored::data_type()),
            _ => Stored::to_array(&(0..self.rows).map(|row| self.stored(row)).collect::<Vec<_>>(), names),
        }
    }

    #[inline]
    pub(crate) fn lacks_required(&self, row: usize) -> bool {
        C::REQUIRED && self.stored(row) == Stored::NULL
    }

    pub fn append(&mut self, name: &str, batch: &RecordBatch, names: &mut Names) -> Result<(), String> {
        match batch.column_by_name(name) {
            Some(array) if array.logical_null_count() < array.len() => {
                self.spell_out_nulls();
                if !Stored::extend(&mut self.values, array, names) {
                    return Err(format!("column `{name}` is {}, not {}", array.data_type(), C::Stored::TYPE_NAME));
                }
            }
            None if C::REQUIRED => return Err(format!("it has no column `{name}`")),
            _ => {}
        }
        self.rows += batch.num_rows();
        Ok(())
    }
}
