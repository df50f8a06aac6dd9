//! Rows into Parquet parts or into a recording in memory, beside the sweep that makes them.

use std::collections::BTreeMap;
use std::sync::mpsc::{SendError, SyncSender, TrySendError, sync_channel};
use std::sync::{Arc, Mutex, PoisonError};

use marey_format::internal::{AmongTables, Layout, NameId, Names, Table, Tables, words, write_whole_part};
use rustc_hash::FxHashMap;

use crate::base::error::Error;
use crate::stage::TextReader;

const PART_ROWS: usize = 1 << 17;

type Task<'a> = Box<dyn FnOnce() -> Result<(), Error> + Send + 'a>;

/// The thread, stream or device of the row at an index, and its kind.
type TrackOf<T> = fn(&T, usize) -> (Option<i64>, NameId);

pub(super) struct Encoder<'a> {
    layout: &'a Layout,
    pub texts: &'a TextReader,
    tasks: SyncSender<Task<'a>>,
}

/// Returns once every part is written.
pub(super) fn with_encoder<'a, T>(
    layout: &'a Layout,
    texts: &'a TextReader,
    work: impl FnOnce(&Encoder<'a>) -> Result<T, Error>,
) -> Result<T, Error> {
    let (tasks, queue) = sync_channel::<Task>(1);
    std::thread::scope(|scope| {
        let helper = scope.spawn(move || queue.into_iter().try_for_each(|task| task()));
        let outcome = work(&Encoder { layout, texts, tasks });
        helper.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)).and(outcome)
    })
}

/// One table of one process.
pub(super) struct Parts<T> {
    rows: T,
    written: u32,
    /// About how many rows are to come in all.
    expected: usize,
    /// Rows of one thread or stream resemble each other, so together they take far less room than in order of time.
    track: TrackOf<T>,
}

impl<T: AmongTables + Send + 'static> Parts<T> {
    pub(super) fn by_track(expected: usize, track: TrackOf<T>) -> Self {
        Self { rows: T::default(), written: 0, expected, track }
    }

    pub(super) fn in_order() -> Self {
        Self::by_track(0, |_, _| Default::default())
    }

    #[inline(always)]
    pub(super) fn push(&mut self, row: T::Row, owner: &Owner) -> Result<(), Error> {
        self.rows.push(row);
        if self.rows.len() < PART_ROWS { Ok(()) } else { self.write(owner) }
    }

    /// The table's name with the number of its parts, if there are several.
    pub(super) fn count(&self) -> Option<(String, u32)> {
        (self.written > 1).then(|| (T::SPEC.name.to_owned(), self.written))
    }

    /// At the end, a table with no part gets an empty one.
    pub(super) fn flush(&mut self, is_end: bool, owner: &Owner) -> Result<(), Error> {
        if !self.rows.is_empty() || (is_end && self.written == 0) { self.write(owner) } else { Ok(()) }
    }

    #[inline(never)]
    fn write(&mut self, Owner { rank, process, held, encoder }: &Owner) -> Result<(), Error> {
        let rows = std::mem::take(&mut self.rows);
        if rows.len() == PART_ROWS {
            self.rows.make_room_for(&rows, PART_ROWS);
        }
        let Self { track, written: part, expected, .. } = *self;
        let Encoder { layout, texts, .. } = **encoder;
        self.written += 1;
        if let Some(held) = held.clone() {
            let task = Box::new(move || {
                let mut tables = held.lock().unwrap_or_else(PoisonError::into_inner);
                let (table, names) = T::among(&mut tables);
                table.make_room_for(&rows, expected);
                append_by_track(table, names, &rows, track, texts)
            });
            // These must be done in order, so this thread takes none of them unless the other has failed.
            return encoder.tasks.send(task).or_else(|SendError(task)| task());
        }
        let rank = *rank;
        let process = process.clone();
        let task = Box::new(move || {
            let (mut table, mut names) = (T::default(), Names::default());
            append_by_track(&mut table, &mut names, &rows, track, texts)?;
            drop(rows);
            let batch = table.to_batch(rank, &process, &names);
            drop(table);
            Ok(write_whole_part(layout, T::SPEC, (&process, part), batch)?)
        });
        // Rather than wait for the other thread, take a share of its work.
        match encoder.tasks.try_send(task) {
            Ok(()) => Ok(()),
            Err(TrySendError::Full(task) | TrySendError::Disconnected(task)) => task(),
        }
    }
}

/// A process's tables, which the encoder's thread fills.
pub(super) type Held = Arc<Mutex<Tables>>;

pub(super) struct Owner<'a, 'b> {
    pub rank: i32,
    pub process: String,
    /// `None` if its rows are written.
    pub held: Option<Held>,
    pub encoder: &'b Encoder<'a>,
}

/// Also moves the rows from the stage's texts to the table's pool.
fn append_by_track<T: Table>(
    table: &mut T,
    names: &mut Names,
    rows: &T,
    track: TrackOf<T>,
    texts: &TextReader,
) -> Result<(), Error> {
    let mut tracks = FxHashMap::<_, Vec<usize>>::default();
    for row in 0..rows.len() {
        tracks.entry(track(rows, row)).or_default().push(row);
    }
    let order = BTreeMap::from_iter(tracks).into_values().collect::<Vec<_>>().concat();
    let mut renamed = FxHashMap::default();
    let mut failure = None;
    table.append_rows(rows, &order, &mut |staged| {
        if staged.index() < words::ALL.len() {
            return staged;
        }
        *renamed.entry(staged).or_insert_with(|| {
            names.intern(&texts.get(staged).map_err(|error| failure = Some(error)).unwrap_or_default())
        })
    });
    failure.map_or(Ok(()), Err)
}
