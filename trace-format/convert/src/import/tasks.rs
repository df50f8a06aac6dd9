//! The two passes of an import that are independent across files, on this machine's threads or as an engine's tasks.

use std::fs;
use std::path::{Path, PathBuf};

use marey_format::internal::{Engine, HeldRows, Layout, Source, TaskKind};
use rayon::prelude::*;
use serde::{Deserialize, Serialize};

use super::discover::Found;
use crate::assemble::{Destination, assemble};
use crate::base::error::Error;
use crate::base::progress::Progress;
use crate::readers::Format;
use crate::stage::{Budget, Stage};

#[derive(Serialize, Deserialize)]
pub(super) struct Reading {
    pub path: PathBuf,
    pub format: Format,
    pub bytes: u64,
    pub scratch: PathBuf,
}

#[derive(Serialize, Deserialize)]
pub(super) struct ReadOutcome {
    pub stage: Stage,
    pub why_skipped: Option<String>,
}

/// A file that has been read.
pub(super) struct Staged<'a> {
    pub file: &'a Found,
    pub stage: Stage,
}

#[derive(Serialize, Deserialize)]
enum Task {
    Read(Reading),
    /// A process's name is no part of its serialised form.
    Write {
        stage: Box<Stage>,
        names: Vec<String>,
        root: PathBuf,
    },
}

pub(super) struct Runner<'a> {
    pub engine: Option<&'a dyn Engine>,
    /// An engine's tasks have none.
    pub budget: Budget,
    pub progress: &'a Progress,
}

impl Runner<'_> {
    pub(super) fn read(&self, files: Vec<Reading>) -> Result<Vec<ReadOutcome>, Error> {
        let bytes: u64 = files.iter().map(|file| file.bytes).sum();
        self.progress.expect(bytes);
        let Some(engine) = self.engine else {
            let read = |file: Reading| {
                let threads = (file.bytes * rayon::current_num_threads() as u64).div_ceil(bytes.max(1));
                file.run(threads as usize, &self.budget, self.progress)
            };
            return files.into_par_iter().map(read).collect();
        };
        let tasks = files.into_iter().map(|file| {
            let path = std::path::absolute(&file.path).unwrap_or(file.path);
            Task::Read(Reading { path, ..file })
        });
        let outcomes = send(engine, tasks)?;
        self.progress.advance(bytes);
        outcomes.iter().map(|outcome| postcard::from_bytes(outcome).map_err(garbled)).collect()
    }

    pub(super) fn write(&self, staged: Vec<Staged>, layout: &Layout) -> Result<HeldRows, Error> {
        let Some(engine) = self.engine else {
            // The rows have drawn on the budget already.
            let fits = self.budget.take(staged.iter().map(|staged| staged.stage.text_bytes()).sum());
            let destination = if fits { Destination::Memory } else { Destination::Parts };
            let write = |staged| self.write_here(staged, layout, destination);
            let mut held = HeldRows::default();
            for of_file in staged.into_par_iter().map(write).collect::<Result<Vec<_>, _>>()? {
                held.extend(of_file);
            }
            return Ok(held);
        };
        let tasks = staged.into_iter().map(|Staged { stage, .. }| {
            let names = stage.captures.iter().map(|capture| capture.process.name.clone()).collect();
            Task::Write { stage: Box::new(stage), names, root: layout.root.clone() }
        });
        send(engine, tasks)?;
        Ok(HeldRows::default())
    }

    fn write_here(
        &self,
        Staged { file, stage }: Staged,
        layout: &Layout,
        destination: Destination,
    ) -> Result<HeldRows, Error> {
        let rows = stage.captures.iter().map(|capture| capture.rows).sum();
        let scratch = stage.scratch.clone();
        let held = assemble(stage, layout, destination, &mut self.progress.meter(file.bytes, rows))?;
        fs::remove_dir_all(&scratch).map_err(Error::io(&scratch))?;
        Ok(held)
    }
}

impl Reading {
    fn run(self, threads: usize, budget: &Budget, progress: &Progress) -> Result<ReadOutcome, Error> {
        let Self { path, format, scratch, .. } = self;
        fs::create_dir(&scratch).map_err(Error::io(&scratch))?;
        let mut stage = Stage::new(scratch, budget);
        let why_skipped = match format.read(&path, &mut stage, threads, progress) {
            Err(Error::NotATrace { reason, .. }) => Some(reason),
            Err(error) => return Err(error),
            Ok(()) => None,
        };
        progress.check()?;
        for capture in &mut stage.captures {
            let file = path.file_name().unwrap_or_default().to_string_lossy().into_owned();
            capture.process.source = Some(Source { format: format.name().to_owned(), file });
        }
        stage.park()?;
        Ok(ReadOutcome { stage, why_skipped })
    }
}

fn send(engine: &dyn Engine, tasks: impl Iterator<Item = Task>) -> Result<Vec<Vec<u8>>, Error> {
    let tasks = tasks.map(|task| postcard::to_stdvec(&task).map_err(garbled)).collect::<Result<_, _>>()?;
    engine.run(TaskKind::Import, tasks).map_err(Error::Engine)
}

fn garbled(error: postcard::Error) -> Error {
    Error::Engine(format!("a task cannot be passed on ({error}); all nodes need the same marey, and paths in UTF-8"))
}

/// A worker's side. It first clears away whatever a lost worker left of the same task.
pub fn run_task(task: &[u8]) -> Result<Vec<u8>, Error> {
    let progress = Progress::default();
    match postcard::from_bytes(task).map_err(garbled)? {
        Task::Read(file) => {
            require_shared(&file.path)?;
            if let Some(folder) = file.scratch.parent() {
                require_shared(folder)?;
            }
            // As a rule there is nothing to remove. If something stays, making the folder anew fails.
            drop(fs::remove_dir_all(&file.scratch));
            postcard::to_stdvec(&file.run(1, &Budget::default(), &progress)?).map_err(garbled)
        }
        Task::Write { mut stage, names, root } => {
            require_shared(&root)?;
            stage.rewind()?;
            for (capture, name) in stage.captures.iter_mut().zip(names) {
                capture.process.name = name;
            }
            assemble(*stage, &Layout::new(root), Destination::Parts, &mut progress.meter(0, 0))?;
            Ok(Vec::new())
        }
    }
}

fn require_shared(path: &Path) -> Result<(), marey_format::Error> {
    if path.exists() { Ok(()) } else { Err(marey_format::Error::NotShared { path: path.to_owned() }) }
}
