//! A trace: the processes of one attempt, whose rows are read on demand.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use arrow_array::RecordBatch;
use rustc_hash::FxHashSet;

use crate::engine::{Engine, Ticket};
use crate::error::printable;
use crate::files::rows_of_part;
use crate::layout::{Layout, PartFiles, ProcessFiles, files_ending};
use crate::model_graph::ModelGraph;
use crate::names::Names;
use crate::process::{Group, Process, parse_json, read_small};
use crate::read::{Reader, Recording, keep_steps};
use crate::schema::{Steps, TABLES};
use crate::table::Table;
use crate::{Error, attempt};

/// One attempt of a recorded job. Opening it reads the list of processes; rows are read when asked for.
#[derive(Debug)]
pub struct Trace {
    source: Arc<Source>,
    attempt: usize,
    /// Rows of other steps are not read.
    steps: Option<Range<i64>>,
    warnings: Vec<String>,
    engine: Option<Arc<dyn Engine>>,
}

#[derive(Debug)]
enum Source {
    Folder(Folder),
    /// Both in one order.
    Memory(Vec<Process>, Vec<Recording>),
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
        let mut lists = FxHashSet::<Arc<[i32]>>::default();
        for (name, file) in &described {
            match Process::load(name, file) {
                Ok(mut process) => {
                    // Each of ten thousand ranks may list all the others.
                    for Group { ranks, .. } in process.groups.values_mut() {
                        *ranks = lists.get(ranks).cloned().unwrap_or_else(|| ranks.clone());
                        lists.insert(ranks.clone());
                    }
                    processes.push(process);
                }
                Err(error @ Error::NewerFormat { .. }) => return Err(error),
                Err(error) => damage.push(format!("a process was left out, because {error}")),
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

    fn has_finished_step(&self, attempt: &[Process]) -> bool {
        attempt.iter().any(|process| !self.reader(process).table::<Steps>(&mut Names::default()).is_empty())
    }
}

fn all_files(files: &ProcessFiles) -> impl Iterator<Item = &Path> {
    files.values().flat_map(BTreeMap::values).flat_map(|part| [&part.sealed, &part.journal]).flatten().map(|it| &**it)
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
        self.processes().iter().map(|process| process.rank).collect::<BTreeSet<_>>().into_iter().collect()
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
        Ok(Self::new(Arc::new(Source::Folder(folder)), attempt, warnings))
    }

    fn new(source: Arc<Source>, attempt: usize, mut warnings: Vec<String>) -> Self {
        let trace = Self { source, attempt, steps: None, warnings: Vec::new(), engine: None };
        warnings.extend(describe_gaps(trace.processes()));
        if let ranks @ [_, ..] = &trace.ranks_out_of_reach()[..] {
            let ranks = name_ranks(ranks.iter().copied(), ranks.len());
            warnings.push(format!("{ranks}: the last minutes are in a spool that cannot be read from this machine"));
        }
        let first_whole = trace.processes().iter().filter_map(Process::first_whole_step).max();
        warnings.extend(
            first_whole.map(|step| format!("the detail before step {step} was retired, to keep within --max-size")),
        );
        let warnings = warnings.iter().map(|warning| printable(warning)).collect();
        Self { steps: first_whole.map(|first| first..i64::MAX), warnings, ..trace }
    }
}

#[doc(hidden)]
impl Trace {
    pub fn from_recordings(mut recordings: Vec<Recording>) -> Self {
        recordings.sort_by_key(|recording| (recording.process.rank, recording.process.started_ns));
        let processes = recordings.iter().map(|recording| recording.process.clone()).collect();
        Self::new(Arc::new(Source::Memory(processes, recordings)), 0, Vec::new())
    }

    /// The same trace, of which only these steps are read, and the rows outside any.
    pub fn within(&self, steps: Range<i64>) -> Self {
        let own = self.steps();
        let steps = Some(steps.start.max(own.start)..steps.end.min(own.end));
        Self {
            source: self.source.clone(),
            attempt: self.attempt,
            steps,
            warnings: self.warnings.clone(),
            engine: self.engine.clone(),
        }
    }

    /// Those whose rows are read. It leaves out what was retired.
    pub fn steps(&self) -> Range<i64> {
        self.steps.clone().unwrap_or(i64::MIN..i64::MAX)
    }

    /// Of its folder.
    pub fn attempt_count(&self) -> usize {
        match &*self.source {
            Source::Folder(folder) => folder.attempts.len(),
            Source::Memory(..) => 1,
        }
    }

    /// Its number among those of its folder.
    pub fn attempt(&self) -> usize {
        self.attempt
    }

    /// Another attempt of its folder.
    pub fn sibling(&self, attempt: usize) -> Option<Self> {
        let sibling = || Self::new(self.source.clone(), attempt, Vec::new()).on(self.engine.clone());
        (attempt < self.attempt_count()).then(sibling)
    }

    /// Where its recordings are to be reduced; `None` is this machine's threads.
    pub fn on(self, engine: Option<Arc<dyn Engine>>) -> Self {
        Self { engine, ..self }
    }

    pub fn engine(&self) -> Option<&dyn Engine> {
        self.engine.as_deref()
    }

    /// `None` unless the process at this index has files that no longer change.
    pub fn ticket(&self, process: usize) -> Option<Ticket> {
        let (Source::Folder(folder), process) = (&*self.source, &self.processes()[process]) else { return None };
        (!process.is_recording())
            .then(|| Ticket::new(&folder.layout, process, &folder.files[&process.name], self.steps.clone()))
    }

    /// Ordered by rank, and a rank's recordings by time.
    pub fn processes(&self) -> &[Process] {
        match &*self.source {
            Source::Folder(folder) => &folder.attempts[self.attempt],
            Source::Memory(processes, _) => processes,
        }
    }

    /// Those whose latest rows are in a spool on another machine.
    pub fn ranks_out_of_reach(&self) -> Vec<i32> {
        let Source::Folder(folder) = &*self.source else { return Vec::new() };
        self.processes().iter().filter(|it| folder.is_out_of_reach(it)).map(|it| it.rank).collect()
    }

    /// Roughly how many rows the process at this index has, in one table or in all, without reading them. In memory it is 0.
    pub fn row_count(&self, process: usize, table: Option<&str>) -> u64 {
        const JOURNAL_ROW_BYTES: u64 = 100;
        match &*self.source {
            Source::Folder(folder) => {
                let tables = folder.files[&self.processes()[process].name].iter();
                let parts = tables.filter(|it| table.is_none_or(|table| table == *it.0)).flat_map(|it| it.1.values());
                let in_journal = |path: &Path| path.metadata().map_or(0, |file| file.len() / JOURNAL_ROW_BYTES);
                let rows = |part: &PartFiles| {
                    part.sealed.as_deref().map(rows_of_part).or(part.journal.as_deref().map(in_journal))
                };
                parts.filter_map(rows).fold(0, u64::saturating_add)
            }
            Source::Memory(..) => 0,
        }
    }

    /// `None` unless the process at this index captured one.
    pub fn model_graph(&self, process: usize) -> Result<Option<ModelGraph>, Error> {
        let Source::Folder(folder) = &*self.source else { return Ok(None) };
        let path = folder.layout.graph(&self.processes()[process].name);
        let json = match read_small(&path) {
            Err(error) if error.is_not_found() => return Ok(None),
            bytes => parse_json(&bytes?, &path)?,
        };
        let graph: ModelGraph = serde_json::from_value(json).map_err(|error| Error::damaged(&path, error))?;
        graph.fault().map_or(Ok(Some(graph)), |fault| Err(Error::damaged(&path, fault)))
    }

    /// Reads the process at this index of [`Self::processes`].
    pub fn read(&self, process: usize) -> Result<Recording, Error> {
        self.read_only(process, None, self.steps.clone())
    }

    /// The same, without what says nothing of when work ran or what it was: arguments, shapes, ids and allocations.
    pub fn read_times(&self, process: usize) -> Result<Recording, Error> {
        let Source::Folder(folder) = &*self.source else { return self.read(process) };
        folder.reader(&self.processes()[process]).within(self.steps.clone()).without_details().read(None)
    }

    /// Its `steps` and at least this table, also where the rest has been retired.
    pub fn read_table(&self, process: usize, table: &str) -> Result<Recording, Error> {
        self.read_only(process, Some(table), None)
    }

    /// A whole table, a batch for each process, and the damage met on the way.
    pub fn batches(&self, table: &str) -> Result<(Vec<RecordBatch>, Vec<String>), Error> {
        let (mut batches, mut damage) = (Vec::new(), Vec::new());
        for index in 0..self.processes().len() {
            let Recording { process, tables, damage: found } = self.read_table(index, table)?;
            batches.push(tables.batch(table, process.rank, &process.name).ok_or_else(|| Error::NoSuchTable {
                name: table.to_owned(),
                known: TABLES.iter().map(|table| table.name).collect::<Vec<_>>().join(", "),
            })?);
            damage.extend(found);
        }
        Ok((batches, damage))
    }

    fn read_only(&self, process: usize, table: Option<&str>, steps: Option<Range<i64>>) -> Result<Recording, Error> {
        match &*self.source {
            Source::Folder(folder) => folder.reader(&self.processes()[process]).within(steps).read(table),
            Source::Memory(_, recordings) => {
                let mut recording = recordings[process].clone();
                steps.inspect(|steps| keep_steps(&mut recording.tables, steps));
                Ok(recording)
            }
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
