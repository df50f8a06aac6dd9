//! Reading one process's rows from its parts and journals. Damage is counted, not fatal.

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::Path;

use rustc_hash::FxHashSet;

use crate::base::error::Error;
use crate::base::warning::{Warning, WarningKind};
use crate::description::process::Process;
use crate::files::journal::{Tail, read_journal};
use crate::files::layout::{Layout, PartFiles, ProcessFiles, STARTS};
use crate::files::part::{Wanted, read_part};
use crate::files::remote::Remote;
use crate::tables::declare::{Table, TableVisitor};
use crate::tables::names::Names;
use crate::tables::schema::{Collectives, SOURCE_IDS, Steps, Tables};

/// The footers of so many of a remote table's parts are fetched at once.
const PARTS_AHEAD: usize = 32;

/// All that one process recorded. Rows are in no particular order.
#[derive(Clone, Debug, Default)]
pub struct Recording {
    pub process: Process,
    pub tables: Tables,
    /// What could not be read.
    pub damage: Vec<Warning>,
}

pub(crate) struct Reader<'a> {
    layout: &'a Layout,
    process: &'a Process,
    files: &'a ProcessFiles,
    /// The tables that are read besides `steps`, unless all are.
    only: Option<&'a [&'a str]>,
    /// Its skipped columns may name tables too.
    wanted: Wanted,
    damage: Vec<Warning>,
    torn_batches: u64,
    /// A file of a newer format or a bucket out of reach, which fails the whole read.
    refusal: Option<Error>,
}

/// The last `count` finished steps of one process, without reading the parts before them.
pub fn read_last_steps(layout: &Layout, process: &Process, count: usize) -> Result<Recording, Error> {
    let files = layout.list()?.remove(&process.name).unwrap_or_default();
    let mut reader = Reader::new(layout, process, &files);
    let mut steps: Vec<_> = reader.table::<Steps>(&mut Names::default()).step.iter().flatten().collect();
    steps.sort_unstable();
    let first = steps.get(steps.len().saturating_sub(count)).copied().unwrap_or(i64::MAX);
    let first_whole = first.max(process.first_whole_step().unwrap_or(first));
    let mut recording = reader.within(Some(first_whole..i64::MAX)).read(None)?;
    recording.tables.visit(&mut Retain(|step: Option<i64>| step.is_some()));
    Ok(recording)
}

impl<'a> Reader<'a> {
    pub(crate) fn new(layout: &'a Layout, process: &'a Process, files: &'a ProcessFiles) -> Self {
        Self {
            layout,
            process,
            files,
            only: None,
            wanted: Wanted::default(),
            damage: Vec::new(),
            torn_batches: 0,
            refusal: None,
        }
    }

    pub(crate) fn within(mut self, steps: Option<Range<i64>>) -> Self {
        self.wanted.steps = steps;
        self
    }

    pub(crate) fn without_details(mut self) -> Self {
        let details =
            ["allocations", "live_blocks", "args", "shapes", "block", "registers", "shared_bytes", "graph_node"];
        self.wanted.skipped_columns = [SOURCE_IDS, &details].concat();
        self
    }

    /// Reads every table, or `steps` and some others.
    pub(crate) fn read(mut self, only: Option<&'a [&'a str]>) -> Result<Recording, Error> {
        self.only = only;
        let wanted_tables: Vec<_> = self.files.iter().filter(|(name, _)| self.wants(name)).collect();
        self.fetch_ahead(wanted_tables.into_iter().filter_map(|(_, parts)| parts.values().next_back()));
        let mut tables = Tables::default();
        tables.visit(&mut self);
        if only.is_none_or(|tables| tables.contains(&Collectives::SPEC.name)) {
            let unfinished = self.unfinished(&tables.collectives, &mut tables.names);
            for row in unfinished.rows() {
                tables.collectives.push(row);
            }
        }
        if let Some(steps) = &self.wanted.steps {
            keep_steps(&mut tables, steps);
        }
        forget_unfinished_steps(&mut tables);
        // A live writer is always caught in mid-batch now and then.
        if self.torn_batches > 0 && !self.process.is_recording() {
            let torn = self.torn_batches;
            self.note(WarningKind::CutShort, format!("{torn} torn batch(es) at the end of its journals were dropped"));
        }
        if let Some(refusal) = self.refusal {
            return Err(refusal);
        }
        Ok(Recording { process: self.process.clone(), tables, damage: self.damage })
    }

    pub(crate) fn table<T: Table>(&mut self, names: &mut Names) -> T {
        let mut table = T::default();
        self.fill(T::SPEC.name, &mut table, names);
        table
    }

    /// The latest word on each collective that began and is not among `finished`.
    pub(crate) fn unfinished(&mut self, finished: &Collectives, names: &mut Names) -> Collectives {
        let mut starts = Collectives::default();
        self.fill(STARTS, &mut starts, names);
        let mut latest: BTreeMap<_, _> = starts.rows().map(|row| (row.launch_id, row)).collect();
        for id in finished.launch_id.iter() {
            latest.remove(&id);
        }
        // The row of its end may have been deleted.
        latest.retain(|_, row| row.step.is_none() || row.step >= self.process.first_whole_step());
        let mut unfinished = Collectives::default();
        for row in latest.into_values() {
            unfinished.push(row);
        }
        unfinished
    }

    fn note(&mut self, kind: WarningKind, text: String) {
        self.damage.push(Warning::new(kind, format!("rank {}: {text}", self.process.rank)));
    }

    fn wants(&self, table: &str) -> bool {
        self.only.is_none_or(|only| only.contains(&table) || table == Steps::SPEC.name)
            && !self.wanted.skipped_columns.contains(&table)
    }

    /// Has the footers of parts that are about to be read fetched together, if the trace is remote.
    fn fetch_ahead(&mut self, parts: impl Iterator<Item = &'a PartFiles>) {
        if let Some(remote) = Remote::of(&self.layout.root).filter(|_| self.refusal.is_none()) {
            self.refusal = remote.fetch_tails(parts.filter_map(|part| part.sealed.as_deref())).err();
        }
    }

    fn fill<T: Table>(&mut self, name: &str, table: &mut T, names: &mut Names) {
        let Some(parts) = self.files.get(name) else { return };
        let parts = parts.range(self.process.deleted_parts(name)..);
        // The recorder's own parts are in the order of time, and its oldest may be about to be deleted.
        let is_in_order = self.process.os_process.is_some() && name != STARTS;
        let first = match &self.wanted.steps {
            Some(steps) if is_in_order => steps.start,
            _ => {
                self.fetch_ahead(parts.clone().map(|(_, files)| files));
                for (&part, files) in parts {
                    self.append(name, part, files, table, names);
                }
                return;
            }
        };
        // The latest parts are read first, until one ends before the wanted steps. The rows are then put back in order.
        let mut pieces = Vec::new();
        let latest_first: Vec<_> = parts.rev().collect();
        for (position, &(&part, files)) in latest_first.iter().enumerate() {
            if position % PARTS_AHEAD == 0 {
                self.fetch_ahead(latest_first[position..].iter().take(PARTS_AHEAD).map(|&(_, files)| files));
            }
            let before = table.len();
            let last_step = self.append(name, part, files, table, names);
            pieces.push(before..table.len());
            if last_step.is_some_and(|last| last < first) {
                break;
            }
        }
        if pieces.iter().filter(|rows| !rows.is_empty()).count() > 1 {
            table.reorder(&pieces.into_iter().rev().flatten().collect::<Vec<_>>());
        }
    }

    /// Returns the part's last step, if it is known.
    fn append<T: Table>(
        &mut self,
        name: &str,
        part: u32,
        files: &PartFiles,
        table: &mut T,
        names: &mut Names,
    ) -> Option<i64> {
        if self.refusal.is_some() {
            return None;
        }
        let mut incomplete_rows = 0;
        let mut last_step = None;
        let mut read = |path: &Path, sealed: bool| {
            let sink = &mut |batch| {
                incomplete_rows += table.append(&batch, names).map_err(|reason| Error::damaged(path, reason))?;
                Ok(())
            };
            if !sealed {
                return read_journal(path, sink);
            }
            last_step = read_part(path, &self.wanted, sink)?;
            Ok(Tail::Whole)
        };
        let outcome = match (&files.sealed, &files.journal) {
            (Some(sealed), _) => read(sealed, true),
            (None, Some(journal)) => match read(journal, false) {
                // Its writer has sealed or superseded it since the listing.
                Err(error) if error.is_not_found() && name == STARTS => Ok(Tail::Whole),
                Err(error) if error.is_not_found() => read(&self.layout.part(name, &self.process.name, part), true),
                outcome => outcome,
            },
            (None, None) => Ok(Tail::Whole),
        };
        match outcome {
            Ok(tail) => self.torn_batches += u64::from(tail == Tail::Torn),
            Err(error @ (Error::NewerFormat { .. } | Error::Unreachable { .. })) => self.refusal = Some(error),
            Err(error) => {
                // Warnings go into reports and exports, which get shared.
                let error = error.relative_to(&self.layout.root);
                self.note(WarningKind::DamagedFile, format!("rows are missing, because {error}"));
            }
        }
        if incomplete_rows > 0 {
            self.note(WarningKind::DamagedFile, format!("{incomplete_rows} rows of `{name}` lack a required value"));
        }
        last_step
    }

    fn report_missing_parts(&mut self, name: &str) {
        let parts = self.files.get(name);
        let deleted = self.process.deleted_parts(name);
        let present = u64::from(deleted) + parts.map_or(0, |parts| parts.range(deleted..).count() as u64);
        let expected = parts.and_then(|parts| parts.keys().next_back()).map_or(0, |&last| u64::from(last) + 1);
        // Tables beyond the first four are optional, so that other tools need not write them.
        let needs_part = self.process.closed && ["steps", "spans", "kernels", "collectives"].contains(&name);
        let written = self.process.parts.get(name).copied().unwrap_or(0);
        let missing = expected.max(written.into()).max(needs_part.into()).saturating_sub(present);
        if missing > 0 {
            self.note(WarningKind::DamagedFile, format!("{missing} part(s) of `{name}` are missing"));
        }
    }
}

impl TableVisitor for Reader<'_> {
    fn visit<T: Table>(&mut self, table: &mut T, names: &mut Names) {
        let name = T::SPEC.name;
        if self.wants(name) {
            self.report_missing_parts(name);
            self.fill(name, table, names);
        }
    }
}

/// A row is written before its step ends, so it may name a step that never did.
pub(crate) fn forget_unfinished_steps(tables: &mut Tables) {
    let finished = tables.steps.step.iter().flatten().collect();
    tables.visit(&mut ForgetUnfinishedSteps { finished });
}

struct ForgetUnfinishedSteps {
    finished: FxHashSet<i64>,
}

impl TableVisitor for ForgetUnfinishedSteps {
    fn visit<T: Table>(&mut self, table: &mut T, _: &mut Names) {
        let rows = table.len();
        let steps = table.step_column();
        let mut last_finished = None;
        for row in 0..rows {
            match steps.get(row) {
                Some(step) if Some(step) == last_finished || self.finished.contains(&step) => {
                    last_finished = Some(step)
                }
                Some(_) => steps.set(row, None),
                None => {}
            }
        }
    }
}

/// Rows outside any step stay too.
fn keep_steps(tables: &mut Tables, steps: &Range<i64>) {
    tables.visit(&mut Retain(|step: Option<i64>| step.is_none_or(|step| steps.contains(&step))));
}

/// Keeps rows by their step.
struct Retain<F>(F);

impl<F: Fn(Option<i64>) -> bool> TableVisitor for Retain<F> {
    fn visit<T: Table>(&mut self, table: &mut T, _: &mut Names) {
        if !table.step_column().iter().all(&self.0) {
            let kept = table.step_column().iter().enumerate().filter(|&(_, step)| self.0(step));
            let kept: Vec<_> = kept.map(|(row, _)| row).collect();
            table.reorder(&kept);
        }
    }
}
