//! The processes and the files in a trace's folder.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::path::Path;
use std::sync::Arc;

use rustc_hash::FxHashSet;

use crate::layout::{Layout, ProcessFiles, files_ending};
use crate::names::Names;
use crate::process::{Group, Process};
use crate::read::Reader;
use crate::schema::Steps;
use crate::table::Table;
use crate::{Error, attempt};

/// What a trace's folder holds, of all attempts.
#[derive(Debug)]
pub(crate) struct Folder {
    pub layout: Layout,
    pub attempts: Vec<Vec<Process>>,
    pub files: HashMap<String, ProcessFiles>,
    pub damage: Vec<String>,
}

impl Folder {
    pub(crate) fn open(path: &Path) -> Result<Self, Error> {
        let not_a_trace = |reason: &str| Error::NotATrace { path: path.to_owned(), reason: reason.to_owned() };
        if !path.is_dir() {
            return Err(not_a_trace(if path.exists() { "it is not a folder" } else { "it does not exist" }));
        }
        let layout = Layout::new(path);
        let (mut processes, mut damage) = (Vec::new(), Vec::new());
        // Descriptions before rows: a process that is closed by then has all its parts in place.
        let described = files_ending(&layout.processes(), ".json")?;
        let mut lists = FxHashSet::<Arc<[i32]>>::default();
        for (name, file) in &described {
            match Process::load(name, file).and_then(|process| within_limit(process, file)) {
                Ok(mut process) => {
                    // Each of ten thousand ranks may list all the others.
                    for Group { ranks, .. } in process.groups.values_mut() {
                        *ranks = lists.get(ranks).cloned().unwrap_or_else(|| ranks.clone());
                        lists.insert(ranks.clone());
                    }
                    processes.push(process);
                }
                Err(error @ Error::NewerFormat { .. }) => return Err(error),
                Err(error) => damage.push(format!("a process was left out, because {}", error.relative_to(path))),
            }
        }
        if processes.is_empty() {
            return Err(not_a_trace(damage.first().map_or("it has no processes/*.json", String::as_str)));
        }
        let spools = processes.iter().filter(|it| !it.closed).filter_map(|it| Some(&it.spool.as_ref()?.folder));
        let mut files = layout.list_with(spools.collect::<BTreeSet<_>>().into_iter())?;
        // A part is retired in the description first, so this accounts for all that the listing lacks.
        for process in processes.iter_mut().filter(|process| !process.closed && process.retired.is_some()) {
            let again = Process::load(&process.name, &layout.processes().join(format!("{}.json", process.name)));
            process.retired = again.map_or(process.retired.take(), |again| again.retired);
        }
        let names: BTreeSet<_> = described.iter().map(|(name, _)| name).collect();
        // A spool may serve other traces too.
        files.retain(|name, own| names.contains(name) || all_files(own).any(|file| file.starts_with(path)));
        for orphan in files.keys().filter(|name| !names.contains(name)).collect::<BTreeSet<_>>() {
            damage.push(format!("the rows of process {orphan} were left out, because it has no file in processes/"));
        }
        for process in &processes {
            files.entry(process.name.clone()).or_default();
        }
        Ok(Self { layout, attempts: attempt::group(processes), files, damage })
    }

    pub(crate) fn reader<'a>(&'a self, process: &'a Process) -> Reader<'a> {
        Reader::new(&self.layout, process, &self.files[&process.name])
    }

    /// Whether its latest rows are in a spool that cannot be read from here.
    pub(crate) fn is_out_of_reach(&self, process: &Process) -> bool {
        let Some(spool) = process.spool.as_ref().filter(|spool| !process.closed && !spool.is_copied) else {
            return false;
        };
        !all_files(&self.files[&process.name]).any(|file| file.parent() == Some(&spool.folder))
    }

    pub(crate) fn has_finished_step(&self, attempt: &[Process]) -> bool {
        attempt.iter().any(|process| !self.reader(process).table::<Steps>(&mut Names::default()).is_empty())
    }
}

/// Analyses list the ranks that left no recording, so the world size must be no larger than a rank can be.
fn within_limit(process: Process, file: &Path) -> Result<Process, Error> {
    match process.world_size {
        Some(size) if size > Process::MAX_RANKS => Err(Error::damaged(
            file,
            format!("its world size {size} is past the limit of {} ranks", Process::MAX_RANKS),
        )),
        _ => Ok(process),
    }
}

fn all_files(files: &ProcessFiles) -> impl Iterator<Item = &Path> {
    files.values().flat_map(BTreeMap::values).flat_map(|part| [&part.sealed, &part.journal]).flatten().map(|it| &**it)
}
