//! The columns that all tables share, as plain Rust values. Any Parquet reader gives the rest.

use std::sync::Arc;

use crate::base::error::Error;
use crate::tables::column::Column;
use crate::tables::names::{NameId, Names};
use crate::trace::Trace;

/// A row of any table.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Event {
    pub rank: i32,
    /// `None` outside steps.
    pub step: Option<i64>,
    /// The name of a span or a kernel, or a collective's operation.
    pub name: Option<Arc<str>>,
    /// On the clock of the rank's host. `None` for work that was launched and never began.
    pub start_ns: Option<i64>,
    /// `None` for work that never finished.
    pub duration_ns: Option<i64>,
}

/// The rows of one table.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Events {
    /// Ordered by rank, then by start.
    pub rows: Vec<Event>,
    /// Damage that was met while reading them.
    pub warnings: Vec<String>,
}

impl Trace {
    /// Reads the table of this name, such as `steps`, `spans`, `kernels` or `collectives`.
    pub fn events(&self, table: &str) -> Result<Events, Error> {
        let (batches, damage) = self.batches(table)?;
        let mut rows = Vec::new();
        let mut names = Names::default();
        for (batch, process) in batches.iter().zip(self.processes()) {
            let damaged = |reason| Error::damaged(table.as_ref(), reason);
            let mut name = Column::<Option<NameId>>::default();
            name.append(if table == "collectives" { "op" } else { "name" }, batch, &mut names).map_err(damaged)?;
            let mut numbers: [Column<Option<i64>>; 3] = Default::default();
            for (column, title) in numbers.iter_mut().zip(["step", "start_ns", "duration_ns"]) {
                column.append(title, batch, &mut names).map_err(damaged)?;
            }
            rows.extend((0..batch.num_rows()).map(|row| {
                let [step, start_ns, duration_ns] = numbers.each_ref().map(|column| column.get(row));
                Event { rank: process.rank, step, name: name.get(row).map(|id| names.share(id)), start_ns, duration_ns }
            }));
        }
        rows.sort_by_key(|event| (event.rank, event.start_ns));
        Ok(Events { rows, warnings: damage.texts() })
    }
}
