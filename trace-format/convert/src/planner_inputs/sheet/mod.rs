//! Small tables that people write, as any spreadsheet may have saved them or as a program holds them.
//!
//! Nothing in a table is passed over in silence: a column or a line is read, or named in a warning, or refused.

mod delimited;
mod heading;
mod messages;
mod numbers;
mod records;
mod schema;
#[cfg(test)]
mod tests;
mod units;

pub use delimited::read_sheet;
pub(crate) use messages::quoted;
pub(crate) use records::RecordReader;
pub(crate) use schema::MAX_COLUMNS;
pub use schema::{Field, Sheet};
pub(crate) use units::Kind;
