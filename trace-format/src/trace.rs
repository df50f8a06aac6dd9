//! A trace: the processes of one attempt, whose rows are read on demand.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::path::Path;

use arrow_array::RecordBatch;

use crate::error::printable;
use crate::layout::{Layout, ProcessFiles, files_ending};
use crate::model_graph::ModelGraph;
use crate::names::Names;
use crate::process::{Process, parse_json, read_small};
use crate::read::{Reader, Recording};
use crate::schema::{Steps, TABLES};
use crate::table::Table;
use crate::{Error, attempt};

/// One attempt of a recorded job. Opening it reads the list of processes; rows are read when asked for.
#[derive(Debug)]
pub struct Trace {
    processes: Vec<Process>,
    source: Source,
    warnings: Vec<String>,
}

#[derive(Debug)]
enum Source {
    Folder(Folder),
    /// In the order of `processes`.
    Memory(Vec<Recording>),
}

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
        for (name, file) in &described {
            match Process::load(name, file) {
                Ok(process) => processes.push(process),
                Err(error @ Error::NewerFormat { .. }) => return Err(error),
                Err(error) => damage.push(format!("a process was left out, because {error}")),
            }
        }
        if processes.is_empty() {
            return Err(not_a_trace(damage.first().map_or("it has no processes/*.json", String::as_str)));
        }
        let mut files = layout.list()?;
        let names: BTreeSet<_> = described.iter().map(|(name, _)| name).collect();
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

    fn has_finished_step(&self, attempt: &[Process]) -> bool {
        attempt.iter().any(|process| !self.reader(process).table::<Steps>(&mut Names::default()).is_empty())
    }
}

impl Trace {
    /// Opens the latest attempt that finished a step.
    pub fn open(folder: impl AsRef<Path>) -> Result<Self, Error> {
        Self::open_folder(folder.as_ref(), None)
    }

    /// Opens one attempt. They count from 0, oldest first.
    pub fn open_attempt(folder: impl AsRef<Path>, attempt: usize) -> Result<Self, Error> {
        Self::open_folder(folder.as_ref(), Some(attempt))
    }

    /// The ranks that were recorded, in order.
    pub fn ranks(&self) -> Vec<i32> {
        self.processes.iter().map(|process| process.rank).collect::<BTreeSet<_>>().into_iter().collect()
    }

    /// What a reader should know before trusting the rows: missing ranks, dropped events, a recording cut short.
    pub fn warnings(&self) -> &[String] {
        &self.warnings
    }

    fn open_folder(path: &Path, asked: Option<usize>) -> Result<Self, Error> {
        let folder = Folder::open(path)?;
        let count = folder.attempts.len();
        let mut warnings = folder.damage.clone();
        let attempt = match asked {
            Some(asked) if asked >= count => return Err(Error::NoSuchAttempt { path: path.to_owned(), asked, count }),
            Some(asked) => asked,
            None if count == 1 => 0,
            None => {
                let latest = folder.attempts.iter().rposition(|attempt| folder.has_finished_step(attempt));
                let (attempt, which) = latest.map_or((count - 1, ""), |at| (at, " with a finished step"));
                warnings.push(format!(
                    "the folder holds attempts 0 to {}; this is attempt {attempt}, the latest{which} \
                     (choose another with --attempt)",
                    count - 1
                ));
                attempt
            }
        };
        Ok(Self::new(folder.attempts[attempt].clone(), Source::Folder(folder), warnings))
    }

    fn new(processes: Vec<Process>, source: Source, mut warnings: Vec<String>) -> Self {
        warnings.extend(describe_gaps(&processes));
        Self { processes, source, warnings: warnings.iter().map(|warning| printable(warning)).collect() }
    }
}

#[doc(hidden)]
impl Trace {
    pub fn from_recordings(mut recordings: Vec<Recording>) -> Self {
        recordings.sort_by_key(|recording| (recording.process.rank, recording.process.started_ns));
        let processes = recordings.iter().map(|recording| recording.process.clone()).collect();
        Self::new(processes, Source::Memory(recordings), Vec::new())
    }

    /// Of its folder.
    pub fn attempt_count(&self) -> usize {
        match &self.source {
            Source::Folder(folder) => folder.attempts.len(),
            Source::Memory(_) => 1,
        }
    }

    /// Its number among those of its folder.
    pub fn attempt(&self) -> usize {
        let Source::Folder(folder) = &self.source else { return 0 };
        let name = |processes: &[Process]| processes.first().map(|process| process.name.clone());
        folder.attempts.iter().position(|attempt| name(attempt) == name(&self.processes)).unwrap_or(0)
    }

    /// Another attempt of its folder.
    pub fn sibling(&self, attempt: usize) -> Option<Self> {
        let Source::Folder(folder) = &self.source else { return None };
        Self::open_attempt(&folder.layout.root, attempt).ok()
    }

    /// Ordered by rank, and a rank's recordings by time.
    pub fn processes(&self) -> &[Process] {
        &self.processes
    }

    /// `None` unless the process at this index captured one.
    pub fn model_graph(&self, process: usize) -> Result<Option<ModelGraph>, Error> {
        let Source::Folder(folder) = &self.source else { return Ok(None) };
        let path = folder.layout.graph(&self.processes[process].name);
        let json = match read_small(&path) {
            Err(error) if error.is_not_found() => return Ok(None),
            bytes => parse_json(&bytes?, &path)?,
        };
        let graph: ModelGraph = serde_json::from_value(json).map_err(|error| Error::damaged(&path, error))?;
        graph.fault().map_or(Ok(Some(graph)), |fault| Err(Error::damaged(&path, fault)))
    }

    /// Reads the process at this index of [`Self::processes`].
    pub fn read(&self, process: usize) -> Result<Recording, Error> {
        self.read_only(process, None)
    }

    /// The same, without what says nothing of when work ran or what it was: arguments, shapes, ids and allocations.
    pub fn read_times(&self, process: usize) -> Result<Recording, Error> {
        match &self.source {
            Source::Folder(folder) => folder.reader(&self.processes[process]).without_details().read(None),
            Source::Memory(_) => self.read(process),
        }
    }

    /// A whole table, a batch for each process, and the damage met on the way.
    pub fn batches(&self, table: &str) -> Result<(Vec<RecordBatch>, Vec<String>), Error> {
        let (mut batches, mut damage) = (Vec::new(), Vec::new());
        for index in 0..self.processes.len() {
            let Recording { process, tables, damage: found } = self.read_only(index, Some(table))?;
            batches.push(tables.batch(table, process.rank, &process.name).ok_or_else(|| Error::NoSuchTable {
                name: table.to_owned(),
                known: TABLES.iter().map(|table| table.name).collect::<Vec<_>>().join(", "),
            })?);
            damage.extend(found);
        }
        Ok((batches, damage))
    }

    fn read_only(&self, process: usize, table: Option<&str>) -> Result<Recording, Error> {
        match &self.source {
            Source::Folder(folder) => folder.reader(&self.processes[process]).read(table),
            Source::Memory(recordings) => Ok(recordings[process].clone()),
        }
    }
}

/// Each fact once, with the ranks that it holds for, so that a thousand ranks do not give a thousand lines.
pub(crate) fn describe_gaps(processes: &[Process]) -> Vec<String> {
    let mut facts = BTreeMap::<&str, BTreeSet<i32>>::new();
    let mut losses = BTreeMap::<&str, (u64, BTreeSet<i32>)>::new();
    for process in processes {
        let unclosed = (!process.closed).then(|| match process.is_recording() {
            true => "still recording",
            false => {
                "the recording was cut short, and its last moments may be missing (`marey check --repair` seals it)"
            }
        });
        for fact in process.warnings.iter().map(String::as_str).chain(unclosed) {
            facts.entry(fact).or_default().insert(process.rank);
        }
        for (kind, &count) in process.losses.iter().filter(|(_, count)| **count > 0) {
            let (total, ranks) = losses.entry(kind).or_default();
            *total = total.saturating_add(count);
            ranks.insert(process.rank);
        }
    }
    let present: BTreeSet<_> = processes.iter().map(|process| process.rank).collect();
    let world = processes.iter().filter_map(|process| process.world_size).max().unwrap_or(0);
    let missing = (world.max(0) as usize).saturating_sub(present.range(..world).count());
    let mut warnings = Vec::new();
    if missing > 0 {
        let first = (0..world).filter(|rank| !present.contains(rank));
        warnings.push(format!("{} of {world} left no recording", name_ranks(first, missing)));
    }
    let name = |ranks: &BTreeSet<i32>| name_ranks(ranks.iter().copied(), ranks.len());
    warnings.extend(facts.iter().map(|(fact, ranks)| format!("{}: {fact}", name(ranks))));
    for (kind, (total, ranks)) in losses {
        warnings.push(format!("{}: {total} {}", name(&ranks), kind.replace('_', " ")));
    }
    warnings
}

fn name_ranks(ranks: impl Iterator<Item = i32>, count: usize) -> String {
    const SHOWN: usize = 8;
    let shown = ranks.take(SHOWN).map(|rank| rank.to_string()).collect::<Vec<_>>().join(", ");
    match count {
        1 => format!("rank {shown}"),
        ..=SHOWN => format!("ranks {shown}"),
        _ => format!("ranks {shown} and {} more", count - SHOWN),
    }
}
