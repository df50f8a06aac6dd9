//! Arrow spells out a column of nulls as zeros, and most of a recording's columns are such.

use arrow_array::{ArrayRef, new_null_array};
use arrow_schema::DataType;

/// Lets the null columns of one batch share their memory.
pub(crate) struct NullColumns {
    rows: usize,
    made: Vec<ArrayRef>,
}

impl NullColumns {
    pub(crate) fn new(rows: usize) -> Self {
        Self { rows, made: Vec::new() }
    }

    pub(crate) fn get(&mut self, data_type: &DataType) -> ArrayRef {
        if let Some(known) = self.made.iter().find(|array| array.data_type() == data_type) {
            return known.clone();
        }
        let array = new_null_array(data_type, self.rows);
        self.made.push(array.clone());
        array
    }
}
