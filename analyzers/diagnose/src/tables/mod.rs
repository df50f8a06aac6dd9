//! Tables of where time and memory go, each summed by the keys that the caller chooses.
//!
//! 1. `input` reads one recording at a time, and works out what several tables need of it.
//! 2. Each table in `catalog` turns that into facts, such as one kernel's run, and gives each fact its labels.
//! 3. `summing` adds up the facts that have the same labels.
//! 4. `result` holds the finished table, and writes it as JSON or text.
//!
//! To add a table, write one file in `catalog` and list its `SPEC` in `catalog/mod.rs`.
//!
//! Nothing here compares ranks, so no clock needs fitting, and nothing here knows the job's graph or its replay.

pub(crate) mod catalog;
pub(crate) mod input;
mod result;
mod roofline;
mod series;
pub(crate) mod summing;

use marey_format::Trace;
use marey_graph::Selection;

use catalog::TABLES;
pub use catalog::time::TimeSplit;
pub use result::{Column, SummaryTable, TableError, Unit, Value};
pub use series::{FlopRate, MemoryLevel, Series, series};
use summing::Request;

/// One table, with a row for each combination of the keys in `by`, or of the table's usual keys.
pub fn summary_table(
    trace: &Trace,
    selection: &Selection,
    name: &str,
    by: Option<&[String]>,
) -> Result<SummaryTable, TableError> {
    let Some(spec) = TABLES.iter().find(|spec| spec.name == name) else {
        return Err(TableError::NoSuchTable { name: name.to_owned(), known: table_names().join(", ") });
    };
    let request = Request::new(trace, selection, spec, by)?;
    (spec.build)(&request)
}

pub fn table_names() -> Vec<&'static str> {
    TABLES.iter().map(|spec| spec.name).collect()
}
