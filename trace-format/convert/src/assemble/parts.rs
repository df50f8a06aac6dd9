//! Rows into Parquet parts, beside the sweep that makes them.

use std::collections::BTreeMap;
use std::sync::mpsc::{SyncSender, TrySendError, sync_channel};

use marey_format::internal::{Layout, NameId, Names, Table, write_whole_part};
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
    /// Rows of one thread or stream resemble each other, so together they take far less room than in order of time.
    track: TrackOf<T>,
}

impl<T: Table + Send + 'static> Parts<T> {
    pub(super) fn by_track(track: TrackOf<T>) -> Self {
        Self { rows: T::default(), written: 0, track }
    }

    pub(super) fn in_order() -> Self {
        Self::by_track(|_, _| Default::default())
    }

    #[inline]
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

    fn write(&mut self, Owner { rank, process, encoder }: &Owner) -> Result<(), Error> {
        let mut rows = std::mem::take(&mut self.rows);
        let Self { track, written: part, .. } = *self;
        let Encoder { layout, texts, .. } = **encoder;
        let rank = *rank;
        let process = process.clone();
        self.written += 1;
        let task = Box::new(move || {
            group_by_track(&mut rows, track);
            let names = gather_names(&mut rows, texts)?;
            let batch = rows.to_batch(rank, &process, &names);
            drop(rows);
            Ok(write_whole_part(layout, T::SPEC, (&process, part), batch)?)
        });
        // Rather than wait for the other thread, take a share of its work.
        match encoder.tasks.try_send(task) {
            Ok(()) => Ok(()),
            Err(TrySendError::Full(task) | TrySendError::Disconnected(task)) => task(),
        }
    }
}

pub(super) struct Owner<'a, 'b> {
    pub rank: i32,
    pub process: String,
    pub encoder: &'b Encoder<'a>,
}

fn group_by_track<T: Table>(rows: &mut T, track: TrackOf<T>) {
    let mut tracks = FxHashMap::<_, Vec<usize>>::default();
    for row in 0..rows.len() {
        tracks.entry(track(rows, row)).or_default().push(row);
    }
    if tracks.len() > 1 {
        rows.reorder(&BTreeMap::from_iter(tracks).into_values().collect::<Vec<_>>().concat());
    }
}

/// Moves the rows from the stage's texts to a pool of their own.
fn gather_names(rows: &mut impl Table, texts: &TextReader) -> Result<Names, Error> {
    let mut names = Names::default();
    let mut renamed = FxHashMap::default();
    let mut failure = None;
    rows.rename(&mut |staged| {
        *renamed.entry(staged).or_insert_with(|| {
            names.intern(&texts.get(staged).map_err(|error| failure = Some(error)).unwrap_or_default())
        })
    });
    failure.map_or(Ok(names), Err)
}
