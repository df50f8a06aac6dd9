//! A finished table, with its JSON and its text. Nothing here knows a trace, or how the rows were summed.

mod cells;
mod finished;
mod json;
mod text;

pub(crate) use cells::values;
pub use cells::{Column, Unit, Value};
pub use finished::{SummaryTable, TableError};
