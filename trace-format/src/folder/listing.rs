//! The processes and the files in a trace's folder.

use std::collections::{BTreeSet, HashMap};
use std::path::Path;
use std::sync::Arc;

use rustc_hash::FxHashSet;

use super::grouping;
use crate::base::error::Error;
use crate::description::process::{Group, Process};
use crate::files::layout::{Layout, ProcessFiles, files_ending, paths_in};
use crate::read::held::HeldRows;
use crate::read::reader::Reader;

/// What a trace's folder holds, of all attempts.
#[derive(Debug)]
pub(crate) struct Folder {
    pub layout: Layout,
    /// Oldest first. Each is ordered by rank, and a rank's recordings by time.
    pub attempts: Vec<Vec<Process>>,
    /// By the name of the process.
    pub files: HashMap<String, ProcessFiles>,
    pub held: HeldRows,
    /// Sentences on the processes that were left out.
    pub damage: Vec<String>,
}

impl Folder {
    pub(crate) fn open(path: &Path) -> Result<Self, Error> {
        let not_a_trace = |reason: &str| Error::NotATrace { path: path.to_owned(), reason: reason.to_owned() };
        if !path.is_dir() {
            return Err(not_a_trace(if path.exists() { "it is not a folder" } else { "it does not exist" }));
        }
        let layout = Layout::new(path);

        // Descriptions are read before rows are listed: a process that is closed by then has all its parts in place.
        let described = files_ending(&layout.processes(), ".json")?;
        let mut processes = Vec::new();
        let mut damage = Vec::new();
        let mut member_lists = FxHashSet::default();
        for (name, file) in &described {
            match load_process(name, file, &mut member_lists) {
                Ok(process) => processes.push(process),
                Err(error @ Error::NewerFormat { .. }) => return Err(error),
                Err(error) => damage.push(format!("a process was left out, because {}", error.relative_to(path))),
            }
        }
        if processes.is_empty() {
            return Err(not_a_trace(damage.first().map_or("it has no processes/*.json", String::as_str)));
        }

        let unclosed = processes.iter().filter(|process| !process.closed);
        let spools: BTreeSet<_> = unclosed.filter_map(|process| Some(&process.spool.as_ref()?.folder)).collect();
        let mut files = layout.list_with(spools.into_iter())?;
        learn_of_deletions(&mut processes, &layout);
        let names: BTreeSet<_> = described.iter().map(|(name, _)| name).collect();
        // A spool may serve other traces too.
        files.retain(|name, files| names.contains(name) || paths_in(files).any(|file| file.starts_with(path)));
        for orphan in files.keys().filter(|name| !names.contains(name)).collect::<BTreeSet<_>>() {
            damage.push(format!("the rows of process {orphan} were left out, because it has no file in processes/"));
        }
        for process in &processes {
            files.entry(process.name.clone()).or_default();
        }
        Ok(Self { layout, attempts: grouping::group(processes), files, held: HeldRows::default(), damage })
    }

    /// The processes of all attempts.
    pub(crate) fn processes(&self) -> impl Iterator<Item = &Process> {
        self.attempts.iter().flatten()
    }

    pub(crate) fn reader<'a>(&'a self, process: &'a Process) -> Reader<'a> {
        Reader::new(&self.layout, process, &self.files[&process.name])
    }

    /// Whether the process's latest rows are in a spool that cannot be read from here.
    pub(crate) fn is_out_of_reach(&self, process: &Process) -> bool {
        let Some(spool) = &process.spool else { return false };
        if process.closed || spool.is_copied {
            return false;
        }
        !paths_in(&self.files[&process.name]).any(|file| file.parent() == Some(&spool.folder))
    }
}

/// Each of ten thousand ranks may list all the others, so equal lists of members are shared through `member_lists`.
fn load_process(name: &str, file: &Path, member_lists: &mut FxHashSet<Arc<[i32]>>) -> Result<Process, Error> {
    let mut process = Process::load(name, file)?;
    // Analyses list the ranks that left no recording, so the world size must be no larger than a rank can be.
    if let Some(size) = process.world_size.filter(|&size| size > Process::MAX_RANKS) {
        let reason = format!("its world size {size} is past the limit of {} ranks", Process::MAX_RANKS);
        return Err(Error::damaged(file, reason));
    }
    for Group { ranks, .. } in process.groups.values_mut() {
        if let Some(shared) = member_lists.get(ranks) {
            *ranks = shared.clone();
        } else {
            member_lists.insert(ranks.clone());
        }
    }
    Ok(process)
}

/// A recorder notes a deletion in its description first, so reading that again accounts for all that a listing lacks.
/// If it cannot be read again, the missing parts are reported as damage.
fn learn_of_deletions(processes: &mut [Process], layout: &Layout) {
    for process in processes {
        let may_delete = !process.closed && process.retired.is_some();
        if may_delete && let Ok(newer) = Process::load(&process.name, &layout.process_file(&process.name)) {
            process.retired = newer.retired;
        }
    }
}
