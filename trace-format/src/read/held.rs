//! Imported rows that stay in memory, so that they need not be encoded only to be decoded again.

use std::collections::HashMap;
use std::path::Path;
use std::sync::Arc;

use crate::base::error::Error;
use crate::base::interrupt::stop_if_interrupted;
use crate::description::process::Process;
use crate::files::layout::Layout;
use crate::read::reader::{Recording, forget_unfinished_steps};
use crate::tables::schema::{TABLES, Tables};
use crate::write::seal::write_whole_part;

/// The rows of those of a folder's processes that have a description there and no parts, by the process's name.
#[derive(Clone, Debug, Default)]
pub struct HeldRows(HashMap<String, Arc<Recording>>);

impl HeldRows {
    /// The process's description must have been saved. The rows then read as they would from its parts.
    pub fn add(&mut self, layout: &Layout, process: &str, mut tables: Tables) -> Result<(), Error> {
        let process = Process::load(process, &layout.process_file(process))?;
        forget_unfinished_steps(&mut tables);
        self.0.insert(process.name.clone(), Arc::new(Recording { process, tables, damage: Vec::new() }));
        Ok(())
    }

    pub fn extend(&mut self, other: Self) {
        self.0.extend(other.0);
    }

    pub(crate) fn of(&self, process: &Process) -> Option<&Arc<Recording>> {
        self.0.get(&process.name)
    }

    /// Makes the folder a whole trace, with as many parts as its descriptions promise.
    pub fn write(&self, folder: &Path) -> Result<(), Error> {
        let layout = Layout::new(folder);
        for Recording { process, tables, .. } in self.0.values().map(Arc::as_ref) {
            for table in TABLES {
                let Some(rows) = tables.batch(table.name, process.rank, &process.name) else { continue };
                let count = process.parts.get(table.name).copied().unwrap_or(1);
                let first_row = |part: u32| rows.num_rows() * part as usize / count as usize;
                for part in 0..count {
                    stop_if_interrupted();
                    let share = rows.slice(first_row(part), first_row(part + 1) - first_row(part));
                    write_whole_part(&layout, table, (&process.name, part), share)?;
                }
            }
        }
        Ok(())
    }
}
