//! The two passes of an import that are independent across files, on this machine's threads or as an engine's tasks.

use std::fs;
use std::path::{Path, PathBuf};

use marey_format::internal::{Engine, Layout, Source, TaskKind};
use rayon::prelude::*;
use serde::{Deserialize, Serialize};

use super::{Format, Progress};
use crate::Error;
use crate::assemble::assemble;
use crate::stage::Stage;

#[derive(Serialize, Deserialize)]
pub(super) struct Reading {
    pub path: PathBuf,
    pub format: Format,
    pub bytes: u64,
    pub scratch: PathBuf,
}

/// With the reason, if the file was skipped.
type Read = (Stage, Option<String>);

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
    pub progress: &'a Progress,
}

impl Runner<'_> {
    pub(super) fn read(&self, files: Vec<Reading>) -> Result<Vec<Read>, Error> {
        self.progress.expect(files.iter().map(|file| file.bytes).sum());
        let Some(engine) = self.engine else { return files.into_par_iter().map(|it| it.run(self.progress)).collect() };
        let bytes = files.iter().map(|file| file.bytes).sum();
        let task =
            |file: Reading| Task::Read(Reading { path: std::path::absolute(&file.path).unwrap_or(file.path), ..file });
        let outcomes = send(engine, files.into_iter().map(task))?;
        self.progress.advance(bytes);
        outcomes.iter().map(|outcome| postcard::from_bytes(outcome).map_err(garbled)).collect()
    }

    /// Each stage comes with the size of its file.
    pub(super) fn write(&self, stages: Vec<(u64, Stage)>, layout: &Layout) -> Result<(), Error> {
        let Some(engine) = self.engine else {
            return stages.into_par_iter().try_for_each(|(bytes, stage)| {
                let (rows, scratch) = (stage.captures.iter().map(|capture| capture.rows).sum(), stage.scratch.clone());
                assemble(stage, layout, &mut self.progress.meter(bytes, rows))?;
                fs::remove_dir_all(&scratch).map_err(Error::io(&scratch))
            });
        };
        let task = |(_, stage): (u64, Stage)| {
            let names = stage.captures.iter().map(|capture| capture.process.name.clone()).collect();
            Task::Write { stage: Box::new(stage), names, root: layout.root.clone() }
        };
        send(engine, stages.into_iter().map(task)).map(drop)
    }
}

impl Reading {
    fn run(self, progress: &Progress) -> Result<Read, Error> {
        let Self { path, format, scratch, .. } = self;
        fs::create_dir(&scratch).map_err(Error::io(&scratch))?;
        let mut stage = Stage::new(scratch);
        let skipped = match format.read(&path, &mut stage, progress) {
            Err(Error::NotATrace { reason, .. }) => Some(reason),
            outcome => outcome.map(|()| None)?,
        };
        progress.check()?;
        for capture in &mut stage.captures {
            let file = path.file_name().unwrap_or_default().to_string_lossy().into_owned();
            capture.process.source = Some(Source { format: format.name().to_owned(), file });
        }
        stage.park().map(|()| (stage, skipped))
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
    let require =
        |path: &Path| path.exists().then_some(()).ok_or(marey_format::Error::NotShared { path: path.to_owned() });
    let progress = Progress::default();
    match postcard::from_bytes(task).map_err(garbled)? {
        Task::Read(file) => {
            [Some(&*file.path), file.scratch.parent()].into_iter().flatten().try_for_each(require)?;
            drop(fs::remove_dir_all(&file.scratch));
            postcard::to_stdvec(&file.run(&progress)?).map_err(garbled)
        }
        Task::Write { mut stage, names, root } => {
            require(&root)?;
            stage.rewind()?;
            stage.captures.iter_mut().zip(names).for_each(|(capture, name)| capture.process.name = name);
            assemble(*stage, &Layout::new(root), &mut progress.meter(0, 0)).map(|()| Vec::new())
        }
    }
}
