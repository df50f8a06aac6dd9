//! What a table should hold, and what it turned out to hold.

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::units::Kind;

/// As many as a spreadsheet can have.
pub(crate) const MAX_COLUMNS: usize = 16_384;
/// Names are repeated in results, once for each pair of jobs.
pub(super) const MAX_NAME_CHARS: usize = 256;

/// What a table should hold.
#[derive(Debug, Deserialize)]
pub struct Schema {
    pub fields: Vec<Field>,
    pub most_rows: usize,
}

/// A value that each row may have, and the headings that give it.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct Field {
    /// Its key in a row.
    pub name: String,
    pub kind: Kind,
    pub is_needed: bool,
    /// Its headings with no unit, in lower case and with spaces between their words. Messages suggest the first.
    pub headings: Vec<String>,
    /// Words that leave a heading's meaning as it is, like `per` and `gpu` beside `batch size`.
    pub qualifiers: Vec<String>,
    /// Words that make an unknown heading likely to mean this field.
    pub hints: Vec<String>,
    /// The unit of its values in a row, if that is not seconds, bytes or bytes a second.
    pub unit: Option<String>,
    /// Whether a file format defines it. Its unit then need not be written, and `n/a` does not stand for no value.
    pub is_of_a_format: bool,
}

/// By the names of the fields that have a value.
pub(crate) type Row = Map<String, Value>;

#[derive(Debug, Default, Serialize)]
pub struct Sheet {
    /// Each also has its `origin`, such as the file and the line.
    pub rows: Vec<Row>,
    pub warnings: Vec<String>,
}

impl Sheet {
    pub(super) fn push(&mut self, origin: String, mut row: Row) {
        row.insert("origin".to_owned(), origin.into());
        self.rows.push(row);
    }
}
