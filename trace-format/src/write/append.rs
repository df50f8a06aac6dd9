//! Appending to one process's journals.

use std::collections::{BTreeMap, HashMap};
use std::fs::{self, File};
use std::path::PathBuf;

use arrow_array::RecordBatch;
use arrow_ipc::writer::StreamWriter;

use crate::base::error::Error;
use crate::files::checksums::journal::write_stamped;
use crate::files::layout::{Layout, STARTS};
use crate::tables::declare::TableSpec;
use crate::tables::schema::{SOURCE_IDS, TABLES};

/// A journal that takes no more rows, and waits to be sealed.
#[derive(Clone, Debug)]
pub struct FullJournal {
    pub table: &'static TableSpec,
    pub process: String,
    pub part: u32,
    /// Rows that came too late for the journal. They follow its rows in the part.
    pub last_rows: Vec<RecordBatch>,
}

impl FullJournal {
    pub fn new(table: &'static TableSpec, process: &str, part: u32) -> Self {
        Self { table, process: process.to_owned(), part, last_rows: Vec::new() }
    }
}

pub struct Journals {
    layout: Layout,
    process: String,
    part_bytes: u64,
    open: HashMap<&'static str, Journal>,
    next_part: HashMap<&'static str, u32>,
}

struct Journal {
    part: u32,
    path: PathBuf,
    file: File,
    /// Encodes to memory, so that a batch reaches the file in one write.
    encoder: StreamWriter<Vec<u8>>,
    bytes: u64,
}

impl Journals {
    /// The journal of starts keeps to an eighth of `part_bytes`.
    pub fn new(layout: Layout, process: &str, part_bytes: u64) -> Self {
        Self { layout, process: process.to_owned(), part_bytes, open: HashMap::new(), next_part: HashMap::new() }
    }

    pub fn append(&mut self, table: &'static TableSpec, batch: &RecordBatch) -> Result<(), Error> {
        self.write(table.name, batch)
    }

    /// For the tables that have had several journals, how many.
    pub fn part_counts(&self) -> BTreeMap<String, u32> {
        let several = self.next_part.iter().filter(|&(&table, &count)| table != STARTS && count > 1);
        several.map(|(&table, &count)| (table.to_owned(), count)).collect()
    }

    /// The size of the open journals.
    pub fn bytes(&self) -> u64 {
        self.open.values().map(|journal| journal.bytes).sum()
    }

    /// Ends each table's journal, and returns them with their sizes. The journal of `steps` is last.
    pub fn rotate(&mut self) -> Vec<(FullJournal, u64)> {
        let mut ended = Vec::new();
        for &table in TABLES.iter().rev() {
            if let Some(Journal { part, bytes, .. }) = self.open.remove(table.name) {
                ended.push((FullJournal::new(table, &self.process, part), bytes));
            }
        }
        ended
    }

    /// Records all collectives that are unfinished now. Those that finished must have been appended already, since
    /// this may drop their starts.
    pub fn note_unfinished(&mut self, collectives: &RecordBatch) -> Result<(), Error> {
        let is_large = self.open.get(STARTS).is_some_and(|journal| journal.bytes >= self.part_bytes / 8);
        let superseded = if is_large { self.open.remove(STARTS) } else { None };
        self.write(STARTS, collectives)?;
        if let Some(journal) = superseded {
            fs::remove_file(&journal.path).map_err(Error::io(&journal.path))?;
        }
        Ok(())
    }

    /// Ends each table's journal, and returns one to seal for each table that has rows left or no part yet. That of
    /// `steps` is last. `last_rows` go into their parts without a detour through the journals.
    pub fn finish(&mut self, last_rows: &[(&TableSpec, RecordBatch)]) -> Vec<FullJournal> {
        let mut to_seal = Vec::new();
        for &table in TABLES.iter().rev() {
            let own_rows = last_rows.iter().filter(|(owner, _)| owner.name == table.name);
            let last_rows: Vec<_> = own_rows.map(|(_, batch)| batch.clone()).collect();
            let part = match self.open.remove(table.name) {
                Some(journal) => journal.part,
                None if last_rows.is_empty() && self.next_part.contains_key(table.name) => continue,
                None => self.begin_part(table.name),
            };
            to_seal.push(FullJournal { last_rows, ..FullJournal::new(table, &self.process, part) });
        }
        to_seal
    }

    /// For when the collectives that never finished are rows of a part.
    pub fn remove_starts(&mut self) -> Result<(), Error> {
        let Some(starts) = self.open.remove(STARTS) else { return Ok(()) };
        fs::remove_file(&starts.path).map_err(Error::io(&starts.path))
    }

    fn write(&mut self, table: &'static str, batch: &RecordBatch) -> Result<(), Error> {
        let fields = batch.schema_ref().fields();
        let recorded: Vec<_> = (0..fields.len()).filter(|&at| !SOURCE_IDS.contains(&&**fields[at].name())).collect();
        let batch = &batch.project(&recorded).map_err(|error| Error::damaged(&self.layout.root, error))?;
        let mut journal = match self.open.remove(table) {
            Some(journal) => journal,
            None => self.create(table, batch)?,
        };
        // After a failure the journal stays out of `open`: nothing may follow a torn batch.
        journal.encoder.write(batch).map_err(|error| Error::damaged(&journal.path, error))?;
        let encoded = journal.encoder.get_mut();
        journal.bytes += write_stamped(encoded, &mut journal.file).map_err(Error::io(&journal.path))?;
        encoded.clear();
        self.open.insert(table, journal);
        Ok(())
    }

    fn begin_part(&mut self, table: &'static str) -> u32 {
        let next = self.next_part.entry(table).or_default();
        std::mem::replace(next, *next + 1)
    }

    fn create(&mut self, table: &'static str, batch: &RecordBatch) -> Result<Journal, Error> {
        let part = self.begin_part(table);
        let path = self.layout.journal(table, &self.process, part);
        let file = File::create_new(&path).map_err(Error::io(&path))?;
        let encoder = StreamWriter::try_new(Vec::new(), &batch.schema()).map_err(|e| Error::damaged(&path, e))?;
        Ok(Journal { part, path, file, encoder, bytes: 0 })
    }
}
