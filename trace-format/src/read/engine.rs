//! Work that may be done on other machines.

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::base::error::Error;
use crate::description::process::Process;
use crate::files::layout::{Layout, PartFiles, ProcessFiles, journal_names};
use crate::read::reader::{Reader, Recording};

/// Runs tasks wherever it likes. A task may run twice, if its worker is lost.
pub trait Engine: Send + Sync + std::panic::RefUnwindSafe + std::fmt::Debug {
    /// The outcomes, in the order of the tasks.
    fn run(&self, kind: TaskKind, tasks: Vec<Vec<u8>>) -> Result<Vec<Vec<u8>>, String>;
}

/// Which crate's `run_task` a worker is to call.
#[derive(Clone, Copy, Debug)]
pub enum TaskKind {
    Import,
    Reduction,
}

/// All that it takes to read one closed process, without listing the folder or opening any other's files.
#[derive(Serialize, Deserialize)]
pub struct Ticket {
    root: PathBuf,
    name: String,
    process: Process,
    files: BTreeMap<String, BTreeMap<u32, PartFiles>>,
    steps: Option<Range<i64>>,
}

impl Ticket {
    pub(crate) fn new(layout: &Layout, process: &Process, files: &ProcessFiles, steps: Option<Range<i64>>) -> Self {
        let mut absolute_files = BTreeMap::new();
        for (&table, parts) in files {
            let parts = parts.iter().map(|(&part, files)| (part, absolute_part(files)));
            absolute_files.insert(table.to_owned(), parts.collect());
        }
        Self {
            root: absolute(&layout.root),
            name: process.name.clone(),
            process: Process {
                rank: process.rank,
                closed: process.closed,
                os_process: process.os_process.clone(),
                retired: process.retired.clone(),
                ..Process::default()
            },
            files: absolute_files,
            steps,
        }
    }

    /// As [`crate::Trace::read_times`], but the process has little more than its rank.
    pub fn read_times(mut self) -> Result<Recording, Error> {
        if !self.root.is_dir() {
            return Err(Error::NotShared { path: self.root });
        }
        let files = journal_names().filter_map(|table| Some((table, self.files.remove(table)?))).collect();
        let process = Process { name: self.name, ..self.process };
        Reader::new(&Layout::new(self.root), &process, &files).within(self.steps).without_details().read(None)
    }
}

fn absolute_part(files: &PartFiles) -> PartFiles {
    PartFiles { sealed: files.sealed.as_deref().map(absolute), journal: files.journal.as_deref().map(absolute) }
}

/// A worker has another working directory.
fn absolute(path: &Path) -> PathBuf {
    std::path::absolute(path).unwrap_or_else(|_| path.to_owned())
}
