//! Small tables that people write, as any spreadsheet may have saved them or as a program holds them.
//!
//! Nothing in a table is passed over in silence: a column or a line is read, or named in a warning, or refused.

mod delimited;
mod heading;
mod numbers;
mod records;
#[cfg(test)]
mod tests;
mod units;

use std::collections::BTreeSet;

use marey_format::internal::printable;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::Error;
pub use delimited::read_sheet;
pub(crate) use records::RecordReader;
pub(crate) use units::Kind;

/// As many as a spreadsheet can have.
pub(crate) const MOST_COLUMNS: usize = 16_384;
/// Names are repeated in results, once for each pair of jobs.
const MOST_NAME_CHARS: usize = 256;
const MOST_QUOTED_CHARS: usize = 60;
const MOST_NAMED_COLUMNS: usize = 100;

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
    fn push(&mut self, origin: String, mut row: Row) {
        row.insert("origin".to_owned(), origin.into());
        self.rows.push(row);
    }
}

fn bad(place: impl ToString, reason: impl ToString) -> Error {
    Error::BadFile { place: place.to_string(), reason: reason.to_string() }
}

fn too_many_rows(place: &str, schema: &Schema) -> Error {
    bad(place, format!("it is over the limit of {} rows", schema.most_rows))
}

/// Text from a table, made short and safe for a message.
pub(crate) fn quoted(text: &str) -> String {
    let start: String = text.chars().take(MOST_QUOTED_CHARS).collect();
    let rest = if start.len() < text.len() { "..." } else { "" };
    format!("\"{}{rest}\"", printable(&start))
}

/// `noun` is what the source calls a column. The names are quoted already.
fn warn_of_unused(place: &str, noun: &str, unused: &BTreeSet<String>, fields: &[Field]) -> Option<String> {
    let named: Vec<_> = unused.iter().take(MOST_NAMED_COLUMNS).map(String::as_str).collect();
    let subject = match unused.len() {
        0 => return None,
        1 => format!("the {noun} {} is", named[0]),
        2..=MOST_NAMED_COLUMNS => format!("the {noun}s {} are", named.join(", ")),
        all => format!("the {noun}s {} and {} more are", named.join(", "), all - MOST_NAMED_COLUMNS),
    };
    Some(format!("{place}: {subject} not used; marey reads {}", names_of(fields)))
}

fn names_of<'a>(fields: impl IntoIterator<Item = &'a Field>) -> String {
    let names: Vec<_> = fields.into_iter().map(|field| field.name.as_str()).collect();
    names.join(", ")
}
