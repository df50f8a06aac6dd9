//! Sorts more rows than memory should hold: sorted runs go to disk, and are merged on the way back.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::collections::binary_heap::PeekMut;
use std::fs::File;
use std::io;
use std::marker::PhantomData;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

use serde::Serialize;
use serde::de::DeserializeOwned;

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

#[derive(Serialize, serde::Deserialize)]
pub(crate) struct Sorter<T> {
    pub(super) spill: Spill,
    runs: Vec<Range<u64>>,
    encoded: Vec<u8>,
    /// With where each is in `encoded`.
    keys: Vec<(Key, u32, u32)>,
    items: PhantomData<T>,
}

impl<T: Serialize + DeserializeOwned> Sorter<T> {
    pub(super) fn new(path: PathBuf) -> Self {
        Self { spill: Spill::new(path), runs: Vec::new(), encoded: Vec::new(), keys: Vec::new(), items: PhantomData }
    }

    #[inline]
    pub(crate) fn push(&mut self, key: Key, item: &T) {
        let start = self.encoded.len();
        postcard::to_io(item, &mut self.encoded).expect("rows are plain data, and a vector takes any write");
        self.keys.push((key, start as u32, self.encoded.len() as u32));
        if self.encoded.len() >= RUN_BYTES {
            self.end_run();
        }
    }

    fn end_run(&mut self) {
        // Stable, because that sort makes use of the long stretches that are in order already.
        self.keys.sort_by_key(|&(key, ..)| key);
        let mut run = Vec::with_capacity(self.encoded.len() + self.keys.len() * HEAD_BYTES);
        for ((capture, first, second), start, end) in self.keys.drain(..) {
            run.extend_from_slice(&capture.to_ne_bytes());
            run.extend_from_slice(&(end - start).to_ne_bytes());
            run.extend_from_slice(&first.to_ne_bytes());
            run.extend_from_slice(&second.to_ne_bytes());
            run.extend_from_slice(&self.encoded[start as usize..end as usize]);
        }
        self.runs.push(self.spill.length..self.spill.length + run.len() as u64);
        self.spill.append(&run);
        self.encoded.clear();
    }

    pub(super) fn park(&mut self) {
        self.end_run();
        (self.encoded, self.keys) = Default::default();
    }

    /// Hands over every item, in order.
    pub(crate) fn drain(mut self, mut take: impl FnMut(Key, T) -> Result<(), Error>) -> Result<(), Error> {
        self.park();
        self.spill.check()?;
        let path = &self.spill.path;
        let file = File::open(path).map_err(Error::io(path))?;
        let buffer_bytes = (MERGE_BYTES / self.runs.len()).clamp(1 << 12, 1 << 16);
        let run = |unread| Run { file: &file, unread, buffer: Vec::new(), at: 0, buffer_bytes, item_bytes: 0 };
        let mut runs: Vec<_> = self.runs.into_iter().map(run).collect();
        let mut heads = BinaryHeap::new();
        for (index, run) in runs.iter_mut().enumerate() {
            heads.extend(run.next_key().map_err(Error::io(path))?.map(|key| Reverse((key, index))));
        }
        while let Some(mut head) = heads.peek_mut() {
            let Reverse((key, index)) = *head;
            let run = &mut runs[index];
            take(key, run.item().map_err(Error::io(path))?)?;
            match run.next_key().map_err(Error::io(path))? {
                Some(key) => *head = Reverse((key, index)),
                None => _ = PeekMut::pop(head),
            }
        }
        Ok(())
    }
}

struct Run<'a> {
    file: &'a File,
    unread: Range<u64>,
    buffer: Vec<u8>,
    at: usize,
    buffer_bytes: usize,
    item_bytes: usize,
}

impl Run<'_> {
    #[inline]
    fn next_key(&mut self) -> io::Result<Option<Key>> {
        if self.at == self.buffer.len() && self.unread.is_empty() {
            return Ok(None);
        }
        let head = self.take(HEAD_BYTES)?;
        let (narrow, wide) = (head.as_chunks::<4>().0, head.as_chunks::<8>().0);
        let key = (u32::from_ne_bytes(narrow[0]), i64::from_ne_bytes(wide[1]), i64::from_ne_bytes(wide[2]));
        self.item_bytes = u32::from_ne_bytes(narrow[1]) as usize;
        Ok(Some(key))
    }

    #[inline]
    fn item<T: DeserializeOwned>(&mut self) -> io::Result<T> {
        postcard::from_bytes(self.take(self.item_bytes)?).map_err(io::Error::other)
    }

    #[inline]
    fn take(&mut self, count: usize) -> io::Result<&[u8]> {
        if self.at + count > self.buffer.len() {
            self.buffer.drain(..std::mem::take(&mut self.at));
            let kept = self.buffer.len();
            let wanted = (self.unread.end - self.unread.start).min(self.buffer_bytes.max(count) as u64);
            self.buffer.resize(kept + wanted as usize, 0);
            self.file.read_exact_at(&mut self.buffer[kept..], self.unread.start)?;
            self.unread.start += wanted;
        }
        self.at += count;
        self.buffer.get(self.at - count..self.at).ok_or_else(|| io::ErrorKind::UnexpectedEof.into())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn many_runs_merge_into_one_stable_order() {
        let scratch = tempfile::tempdir().unwrap();
        let mut sorter = Sorter::new(scratch.path().join("runs"));
        let item =
            |index: i64| (((index % 3) as u32, index * 7919 % 101 - 50, 0), "x".repeat(index as usize % 9), index);
        let mut items: Vec<_> = (0..5000).map(item).collect();
        items.iter().for_each(|(key, text, index)| sorter.push(*key, &(text.clone(), *index)));
        assert!(sorter.runs.len() > 20);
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
