//! A trace: the processes of one attempt, whose rows are read on demand.

use std::collections::BTreeSet;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use arrow_array::RecordBatch;

use crate::base::error::Error;
use crate::base::warning::{Warning, WarningKind, Warnings};
use crate::description::gaps::{describe_gaps, name_ranks};
use crate::description::model_graph::ModelGraph;
use crate::description::process::Process;
use crate::files::json::{parse_json, read_small};
use crate::files::layout::PartFiles;
use crate::files::part::rows_of_part;
use crate::files::remote::Remote;
use crate::folder::{Folder, choice};
use crate::read::engine::{Engine, Ticket};
use crate::read::held::HeldRows;
use crate::read::reader::Recording;
use crate::tables::schema::TABLES;

/// One attempt of a recorded job. Opening it reads the list of processes; rows are read when asked for.
#[derive(Debug)]
pub struct Trace {
    source: Arc<Source>,
    attempt: usize,
    /// Rows of other steps are not read.
    steps: Option<Range<i64>>,
    warnings: Warnings,
    /// The sentences of `warnings`, for the public interface.
    warning_texts: Vec<String>,
    engine: Option<Arc<dyn Engine>>,
}

#[derive(Debug)]
enum Source {
    Folder(Folder),
    /// The recordings, and their processes in the same order.
    Memory(Vec<Process>, Vec<Arc<Recording>>),
}

impl Trace {
    /// Opens the latest attempt that finished a step, and is not a shorter job beside another.
    pub fn open(folder: impl AsRef<Path>) -> Result<Self, Error> {
        Self::open_holding(folder.as_ref(), None, HeldRows::default())
    }

    /// Opens one attempt. They count from 0, oldest first.
    pub fn open_attempt(folder: impl AsRef<Path>, attempt: usize) -> Result<Self, Error> {
        Self::open_holding(folder.as_ref(), Some(attempt), HeldRows::default())
    }

    /// The ranks that were recorded, in order.
    pub fn ranks(&self) -> Vec<i32> {
        self.processes().iter().map(|process| process.rank).collect::<BTreeSet<_>>().into_iter().collect()
    }

    /// What a reader should know before trusting the rows: missing ranks, dropped events, a recording cut short.
    pub fn warnings(&self) -> &[String] {
        &self.warning_texts
    }

    /// For a folder whose rows may be in memory, and not in its parts.
    #[doc(hidden)]
    pub fn open_holding(path: &Path, asked: Option<usize>, held: HeldRows) -> Result<Self, Error> {
        let folder = Folder { held, ..Folder::open(path)? };
        let count = folder.attempts.len();
        let mut warnings: Warnings =
            folder.damage.iter().map(|text| Warning::new(WarningKind::DamagedFile, text)).collect();
        let attempt = match asked {
            Some(asked) if asked >= count => return Err(Error::NoSuchAttempt { path: path.to_owned(), asked, count }),
            Some(asked) => asked,
            None if count == 1 => 0,
            None => {
                let (attempt, reason) = choice::default_attempt(&folder);
                warnings.push(choice::note_on_choice(attempt, count, &reason));
                attempt
            }
        };
        Ok(Self::new(Arc::new(Source::Folder(folder)), attempt, warnings))
    }

    fn folder(&self) -> Option<&Folder> {
        match &*self.source {
            Source::Folder(folder) => Some(folder),
            Source::Memory(..) => None,
        }
    }

    fn in_memory(&self, process: usize) -> Option<&Arc<Recording>> {
        match &*self.source {
            Source::Folder(folder) => folder.held.of(&self.processes()[process]),
            Source::Memory(_, recordings) => recordings.get(process),
        }
    }

    fn new(source: Arc<Source>, attempt: usize, mut warnings: Warnings) -> Self {
        let trace = Self {
            source,
            attempt,
            steps: None,
            warnings: Warnings::default(),
            warning_texts: Vec::new(),
            engine: None,
        };
        warnings.extend(describe_gaps(trace.processes()));
        if let Some(twin) = trace.folder().and_then(|folder| choice::twin_of(folder, attempt)) {
            let text = format!(
                "attempts {attempt} and {twin} began together and look alike, so their ranks may be swapped; \
                 record each job into a folder of its own"
            );
            warnings.add(WarningKind::MixedJobs, text);
        }
        if let ranks @ [_, ..] = &trace.ranks_out_of_reach()[..] {
            let ranks = name_ranks(ranks.iter().copied(), ranks.len());
            warnings.add(
                WarningKind::CutShort,
                format!("{ranks}: the last minutes are in a spool that cannot be read from this machine"),
            );
        }
        let first_whole = trace.processes().iter().filter_map(Process::first_whole_step).max();
        if let Some(step) = first_whole {
            let text = format!("the detail before step {step} was retired, to keep within --max-size");
            warnings.add(WarningKind::Retired, text);
        }
        Self { steps: first_whole.map(|first| first..i64::MAX), warning_texts: warnings.texts(), warnings, ..trace }
    }
}

#[doc(hidden)]
impl Trace {
    pub fn from_recordings(mut recordings: Vec<Recording>) -> Self {
        recordings.sort_by_key(|recording| (recording.process.rank, recording.process.started_ns));
        let processes = recordings.iter().map(|recording| recording.process.clone()).collect();
        let recordings = recordings.into_iter().map(Arc::new).collect();
        Self::new(Arc::new(Source::Memory(processes, recordings)), 0, Warnings::default())
    }

    /// [`Self::warnings`], each with its kind.
    pub fn typed_warnings(&self) -> &Warnings {
        &self.warnings
    }

    /// The same trace, of which only these steps are read, and the rows outside any.
    pub fn within(&self, steps: Range<i64>) -> Self {
        let readable = self.steps();
        let steps = Some(steps.start.max(readable.start)..steps.end.min(readable.end));
        Self {
            source: self.source.clone(),
            attempt: self.attempt,
            steps,
            warnings: self.warnings.clone(),
            warning_texts: self.warning_texts.clone(),
            engine: self.engine.clone(),
        }
    }

    /// The steps whose rows are read. Those that were deleted to keep within a size are left out.
    pub fn steps(&self) -> Range<i64> {
        self.steps.clone().unwrap_or(i64::MIN..i64::MAX)
    }

    /// How many attempts its folder holds.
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

    /// The attempts of its folder that are runs of the job, latest first. Probes and other side jobs are left out.
    pub fn runs(&self) -> impl Iterator<Item = usize> {
        self.folder().into_iter().flat_map(choice::runs)
    }

    /// The first of [`Self::runs`] or, if there is none, the latest attempt.
    pub fn latest_run(&self) -> usize {
        self.folder().map_or(0, choice::latest_run)
    }

    /// Tells the user that this attempt was chosen from several, for a reason such as "the latest that went badly".
    pub fn note_on_choice(&self, reason: &str) -> Warning {
        choice::note_on_choice(self.attempt, self.attempt_count(), reason)
    }

    /// The run of its folder to follow: the latest that is recording, else the latest.
    pub fn current_run(&self) -> Option<Self> {
        let folder = self.folder()?;
        self.sibling(choice::live_attempt(folder).or_else(|| choice::runs(folder).next())?)
    }

    /// The run that came before this one.
    pub fn predecessor(&self) -> Option<Self> {
        self.sibling(choice::predecessor_of(self.folder()?, self.attempt)?)
    }

    /// Another attempt of its folder.
    pub fn sibling(&self, attempt: usize) -> Option<Self> {
        let sibling = || Self::new(self.source.clone(), attempt, Warnings::default()).on(self.engine.clone());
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
        let folder = self.folder().filter(|_| self.in_memory(process).is_none())?;
        let process = &self.processes()[process];
        if process.is_recording() {
            return None;
        }
        Some(Ticket::new(&folder.layout, process, &folder.files[&process.name], self.steps.clone()))
    }

    /// Ordered by rank, and a rank's recordings by time.
    pub fn processes(&self) -> &[Process] {
        match &*self.source {
            Source::Folder(folder) => &folder.attempts[self.attempt],
            Source::Memory(processes, _) => processes,
        }
    }

    /// The ranks whose latest rows are in a spool on another machine.
    pub fn ranks_out_of_reach(&self) -> Vec<i32> {
        let Source::Folder(folder) = &*self.source else { return Vec::new() };
        self.processes().iter().filter(|process| folder.is_out_of_reach(process)).map(|process| process.rank).collect()
    }

    /// Roughly how many rows the process at this index has, in one table or in all, without reading them.
    pub fn row_count(&self, process: usize, table: Option<&str>) -> u64 {
        if let Some(Recording { tables, .. }) = self.in_memory(process).map(Arc::as_ref) {
            return table.map_or_else(|| tables.row_count(), |table| tables.rows_in(table)) as u64;
        }
        let Some(folder) = self.folder() else { return 0 };
        let mut rows = 0_u64;
        for (&name, parts) in &folder.files[&self.processes()[process].name] {
            if table.is_none_or(|table| table == name) {
                if let Some(remote) = Remote::of(&folder.layout.root)
                    && remote.fetch_tails(parts.values().filter_map(|part| part.sealed.as_deref())).is_err()
                {
                    // Reading the rows reports the failure.
                    return 0;
                }
                rows = parts.values().map(estimate_rows).fold(rows, u64::saturating_add);
            }
        }
        rows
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
        match graph.fault() {
            Some(fault) => Err(Error::damaged(&path, fault)),
            None => Ok(Some(graph)),
        }
    }

    /// Reads the process at this index of [`Self::processes`].
    pub fn read(&self, process: usize) -> Result<Recording, Error> {
        self.read_only(process, None, self.steps.clone())
    }

    /// As [`Self::read`], but it may lack what says nothing of when work ran or what it was: arguments, shapes, ids and
    /// allocations. Rows that are in memory are not copied.
    pub fn read_times(&self, process: usize) -> Result<Arc<Recording>, Error> {
        let recording = match (self.in_memory(process), self.folder()) {
            (Some(whole), _) if self.steps() == (i64::MIN..i64::MAX) => return Ok(whole.clone()),
            (None, Some(folder)) => {
                folder.reader(&self.processes()[process]).within(self.steps.clone()).without_details().read(None)
            }
            _ => self.read(process),
        };
        recording.map(Arc::new)
    }

    /// The process's `steps` and at least this table, also where the rest has been deleted.
    pub fn read_table(&self, process: usize, table: &str) -> Result<Recording, Error> {
        self.read_tables(process, &[table])
    }

    pub fn read_tables(&self, process: usize, tables: &[&str]) -> Result<Recording, Error> {
        self.read_only(process, Some(tables), None)
    }

    /// A whole table, a batch for each process, and the damage met on the way.
    pub fn batches(&self, table: &str) -> Result<(Vec<RecordBatch>, Warnings), Error> {
        let mut batches = Vec::new();
        let mut damage = Warnings::default();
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

    fn read_only(
        &self,
        process: usize,
        tables: Option<&[&str]>,
        steps: Option<Range<i64>>,
    ) -> Result<Recording, Error> {
        let whole = match &*self.source {
            Source::Folder(folder) => match folder.held.of(&self.processes()[process]) {
                Some(held) => held,
                None => return folder.reader(&self.processes()[process]).within(steps).read(tables),
            },
            Source::Memory(_, recordings) => &recordings[process],
        };
        let tables = whole.tables.select(tables, steps.as_ref());
        Ok(Recording { process: whole.process.clone(), tables, damage: whole.damage.clone() })
    }
}

fn estimate_rows(part: &PartFiles) -> u64 {
    const JOURNAL_ROW_BYTES: u64 = 100;
    match (&part.sealed, &part.journal) {
        (Some(sealed), _) => rows_of_part(sealed),
        (None, Some(journal)) => journal.metadata().map_or(0, |file| file.len() / JOURNAL_ROW_BYTES),
        (None, None) => 0,
    }
}
