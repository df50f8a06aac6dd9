//! Sorts more rows than memory should hold: sorted runs past a budget go to disk, and are merged on the way back.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::collections::binary_heap::PeekMut;
use std::fs::File;
use std::io;
use std::marker::PhantomData;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::budget::Budget;
use super::capture::CaptureId;
use super::spill::Spill;
use crate::base::error::Error;

/// Items with equal keys keep their order.
pub(crate) type Key = (CaptureId, i64, i64);

const RUN_BYTES: usize = if cfg!(test) { 1 << 10 } else { 4 << 20 };
/// Shared by the buffers of all runs.
const MERGE_BYTES: usize = 8 << 20;
/// The key and the item's length.
const HEAD_BYTES: usize = 24;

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

/// Items in order, each after its key and length. There is at least one.
#[derive(Serialize, Deserialize)]
pub(super) struct Run {
    first: Key,
    /// Those that are in memory, which are unread from `at` on.
    bytes: Vec<u8>,
    at: usize,
    /// Where the others are in the spill.
    on_disk: Range<u64>,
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
        let Some(&(first, ..)) = self.keys.first() else { return };
        let mut bytes = Vec::with_capacity(self.encoded.len() + self.keys.len() * HEAD_BYTES);
        for ((capture, first, second), start, end) in self.keys.drain(..) {
            bytes.extend_from_slice(&capture.to_ne_bytes());
            bytes.extend_from_slice(&(end - start).to_ne_bytes());
            bytes.extend_from_slice(&first.to_ne_bytes());
            bytes.extend_from_slice(&second.to_ne_bytes());
            bytes.extend_from_slice(&self.encoded[start as usize..end as usize]);
        }
        self.encoded.clear();
        self.keep(Run { first, bytes, at: 0, on_disk: 0..0 });
    }

    fn keep(&mut self, mut run: Run) {
        if !self.budget.take(run.bytes.len() as u64) {
            let start = self.spill.length;
            self.spill.append(&std::mem::take(&mut run.bytes));
            run.on_disk = start..self.spill.length;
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

    /// Hands over every item, in order. A run takes memory for a buffer only between its first key and its last.
    pub(crate) fn drain(mut self, mut take: impl FnMut(Key, T) -> Result<(), Error>) -> Result<(), Error> {
        self.park();
        self.spill.check()?;
        let path = &self.spill.path;
        let file = (self.spill.length > 0).then(|| File::open(path)).transpose().map_err(Error::io(path))?;
        let buffer_bytes = (MERGE_BYTES / self.runs.len().max(1)).clamp(1 << 14, 1 << 16);
        // Few of thousands of runs overlap, so each joins the heap only when its first key is due.
        let mut waiting: Vec<_> = self.runs.iter().zip(0..).map(|(run, index)| Reverse((run.first, index))).collect();
        waiting.sort_unstable();
        let mut heads = BinaryHeap::new();
        loop {
            while let Some(due) = waiting.pop_if(|next| heads.peek() < Some(&*next)) {
                heads.push(due);
            }
            let Some(mut head) = heads.peek_mut() else { return Ok(()) };
            let Reverse((key, index)) = *head;
            let run: &mut Run = &mut self.runs[index];
            let item = run.take(file.as_ref(), buffer_bytes).map_err(Error::io(path))?;
            match T::read(item) {
                Some(item) => take(key, item)?,
                None => return Err(Error::io(path)(io::ErrorKind::InvalidData.into())),
            }
            match run.next_key(file.as_ref(), buffer_bytes).map_err(Error::io(path))? {
                Some(key) => *head = Reverse((key, index)),
                None => _ = PeekMut::pop(head),
            }
        }
    }
}

/// An item's key and length.
#[inline]
fn read_head(head: &[u8]) -> (Key, usize) {
    let (narrow, wide) = (head.as_chunks::<4>().0, head.as_chunks::<8>().0);
    let key = (u32::from_ne_bytes(narrow[0]), i64::from_ne_bytes(wide[1]), i64::from_ne_bytes(wide[2]));
    (key, u32::from_ne_bytes(narrow[1]) as usize)
}

impl Run {
    /// The bytes of the next item.
    #[inline(always)]
    fn take(&mut self, file: Option<&File>, buffer_bytes: usize) -> io::Result<&[u8]> {
        let (_, length) = read_head(self.peek(HEAD_BYTES, file, buffer_bytes)?);
        self.peek(HEAD_BYTES + length, file, buffer_bytes)?;
        self.at += HEAD_BYTES + length;
        Ok(&self.bytes[self.at - length..self.at])
    }

    /// After the last item, this frees the run's memory.
    #[inline(always)]
    fn next_key(&mut self, file: Option<&File>, buffer_bytes: usize) -> io::Result<Option<Key>> {
        if self.at == self.bytes.len() && self.on_disk.is_empty() {
            self.bytes = Vec::new();
            return Ok(None);
        }
        Ok(Some(read_head(self.peek(HEAD_BYTES, file, buffer_bytes)?).0))
    }

    /// The next `count` bytes.
    #[inline(always)]
    fn peek(&mut self, count: usize, file: Option<&File>, buffer_bytes: usize) -> io::Result<&[u8]> {
        if self.at + count > self.bytes.len()
            && let Some(file) = file
        {
            self.refill(file, buffer_bytes.max(count))?;
        }
        self.bytes.get(self.at..self.at + count).ok_or_else(|| io::ErrorKind::UnexpectedEof.into())
    }

    #[cold]
    fn refill(&mut self, file: &File, count: usize) -> io::Result<()> {
        self.bytes.drain(..std::mem::take(&mut self.at));
        let kept = self.bytes.len();
        let wanted = (self.on_disk.end - self.on_disk.start).min(count as u64);
        self.bytes.resize(kept + wanted as usize, 0);
        file.read_exact_at(&mut self.bytes[kept..], self.on_disk.start)?;
        self.on_disk.start += wanted;
        Ok(())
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
        let mut sorter = Sorter::new(scratch.path().join("runs"), Budget::of(50_000));
        let item =
            |index: i64| (((index % 3) as u32, index * 7919 % 101 - 50, 0), "x".repeat(index as usize % 9), index);
        let mut items: Vec<_> = (0..5000).map(item).collect();
        items.iter().for_each(|(key, text, index)| sorter.push(*key, &(text.clone(), *index)));
        let on_disk = sorter.runs.iter().filter(|run| run.bytes.is_empty()).count();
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
