//! The errors and warnings that tables of every form share.

use std::collections::BTreeSet;

use marey_format::internal::printable;

use super::schema::{Field, Schema};
use crate::base::error::Error;

const MAX_QUOTED_CHARS: usize = 60;
const MAX_NAMED_COLUMNS: usize = 100;

pub(super) fn bad(place: impl ToString, reason: impl ToString) -> Error {
    Error::BadFile { place: place.to_string(), reason: reason.to_string() }
}

pub(super) fn too_many_rows(place: &str, schema: &Schema) -> Error {
    bad(place, format!("it is over the limit of {} rows", schema.most_rows))
}

/// Text from a table, made short and safe for a message.
pub(crate) fn quoted(text: &str) -> String {
    let start: String = text.chars().take(MAX_QUOTED_CHARS).collect();
    let rest = if start.len() < text.len() { "..." } else { "" };
    format!("\"{}{rest}\"", printable(&start))
}

/// `noun` is what the source calls a column. The names are quoted already.
pub(super) fn warn_of_unused(place: &str, noun: &str, unused: &BTreeSet<String>, fields: &[Field]) -> Option<String> {
    let named: Vec<_> = unused.iter().take(MAX_NAMED_COLUMNS).map(String::as_str).collect();
    let subject = match unused.len() {
        0 => return None,
        1 => format!("the {noun} {} is", named[0]),
        2..=MAX_NAMED_COLUMNS => format!("the {noun}s {} are", named.join(", ")),
        count => format!("the {noun}s {} and {} more are", named.join(", "), count - MAX_NAMED_COLUMNS),
    };
    Some(format!("{place}: {subject} not used; marey reads {}", names_of(fields)))
}

pub(super) fn names_of<'a>(fields: impl IntoIterator<Item = &'a Field>) -> String {
    let names: Vec<_> = fields.into_iter().map(|field| field.name.as_str()).collect();
    names.join(", ")
}
