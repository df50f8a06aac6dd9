//! Sorts more rows than memory should hold: sorted runs past a budget go to disk, and are merged on the way back.

use std::fs::File;
use std::io;
use std::marker::PhantomData;
use std::path::PathBuf;
use std::sync::mpsc::sync_channel;

use serde::{Deserialize, Serialize};

use super::budget::Budget;
use super::runs::{Key, Run, items_in, merge};
use super::spill::Spill;
use crate::base::error::Error;

const RUN_BYTES: usize = if cfg!(test) { 1 << 10 } else { 4 << 20 };
/// The merge goes on for so many batches while the taker is busy with a part.
const BATCHES_AHEAD: usize = 16;

pub(crate) trait Item: Sized {
    fn write(&self, bytes: &mut Vec<u8>);
    fn read(bytes: &[u8]) -> Option<Self>;
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Sorter<T> {
    pub(super) spill: Spill,
    #[serde(skip)]
    budget: Budget,
    runs: Vec<Run>,
    encoded: Vec<u8>,
    /// With where each is in `encoded`.
    keys: Vec<(Key, u32, u32)>,
    items: PhantomData<T>,
}

impl<T: Item> Sorter<T> {
    pub(super) fn new(path: PathBuf, budget: Budget) -> Self {
        let spill = Spill::new(path);
        Self { spill, budget, runs: Vec::new(), encoded: Vec::new(), keys: Vec::new(), items: PhantomData }
    }

    #[inline(always)]
    pub(crate) fn push(&mut self, key: Key, item: &T) {
        let start = self.encoded.len();
        item.write(&mut self.encoded);
        self.keys.push((key, start as u32, self.encoded.len() as u32));
        if self.encoded.len() >= RUN_BYTES {
            self.end_run();
        }
    }

    fn end_run(&mut self) {
        // Stable, because that sort makes use of the long stretches that are in order already.
        self.keys.sort_by_key(|&(key, ..)| key);
        let items = self.keys.iter().map(|&(key, start, end)| (key, &self.encoded[start as usize..end as usize]));
        let run = Run::new(items, self.encoded.len());
        self.keys.clear();
        self.encoded.clear();
        run.into_iter().for_each(|run| self.keep(run));
    }

    fn keep(&mut self, mut run: Run) {
        if !self.budget.take(run.bytes_in_memory() as u64) {
            run.move_to(&mut self.spill);
        }
        self.runs.push(run);
    }

    /// Empties a sorter whose budget has no limit.
    pub(super) fn take_runs(&mut self) -> Vec<Run> {
        self.end_run();
        std::mem::take(&mut self.runs)
    }

    /// Adds what was taken from another sorter, as if it had been pushed now.
    pub(super) fn add_runs(&mut self, runs: Vec<Run>) {
        if !runs.is_empty() {
            self.end_run();
            runs.into_iter().for_each(|run| self.keep(run));
        }
    }

    pub(super) fn park(&mut self) {
        self.end_run();
        (self.encoded, self.keys) = Default::default();
    }

    /// Hands over every item, in order. Another thread merges the runs meanwhile.
    pub(crate) fn drain(mut self, mut take: impl FnMut(Key, T) -> Result<(), Error>) -> Result<(), Error> {
        self.park();
        self.spill.check()?;
        let path = &self.spill.path;
        let file = (self.spill.length > 0).then(|| File::open(path)).transpose().map_err(Error::io(path))?;
        let (sender, batches) = sync_channel(BATCHES_AHEAD);
        std::thread::scope(|scope| {
            let merger = scope.spawn(move || merge(self.runs, file.as_ref(), |batch| sender.send(batch).is_ok()));
            for batch in batches {
                for (key, bytes) in items_in(&batch) {
                    match T::read(bytes) {
                        Some(item) => take(key, item)?,
                        None => return Err(Error::io(path)(io::ErrorKind::InvalidData.into())),
                    }
                }
            }
            merger.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)).map_err(Error::io(path))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    impl Item for (String, i64) {
        fn write(&self, bytes: &mut Vec<u8>) {
            postcard::to_io(self, bytes).unwrap();
        }

        fn read(bytes: &[u8]) -> Option<Self> {
            postcard::from_bytes(bytes).ok()
        }
    }

    #[test]
    fn runs_in_memory_and_on_disk_merge_into_one_stable_order() {
        let scratch = tempfile::tempdir().unwrap();
        let mut sorter = Sorter::new(scratch.path().join("runs"), Budget::of(75_000));
        let item =
            |index: i64| (((index % 3) as u32, index * 7919 % 101 - 50, 0), "x".repeat(index as usize % 9), index);
        let mut items: Vec<_> = (0..5000).map(item).collect();
        items.iter().for_each(|(key, text, index)| sorter.push(*key, &(text.clone(), *index)));
        let on_disk = sorter.runs.iter().filter(|run| run.bytes_in_memory() == 0).count();
        assert!(on_disk > 10 && sorter.runs.len() - on_disk > 10);
        let mut merged = Vec::new();
        let take = |key, (text, index)| {
            merged.push((key, text, index));
            Ok(())
        };
        sorter.drain(take).unwrap();
        items.sort_by_key(|&(key, ..)| key);
        assert_eq!(merged, items);
    }
}
