//! Sorted runs of encoded items, in memory or on disk, and their merge.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::collections::binary_heap::PeekMut;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use serde::{Deserialize, Serialize};

use super::capture::CaptureId;
use super::spill::Spill;

/// Items with equal keys keep their order.
pub(crate) type Key = (CaptureId, i64, i64);

/// The key and the item's length.
const HEAD_BYTES: usize = 24;
/// A run on disk has such a buffer only between its first key and its last.
const BUFFER_BYTES: usize = 32 << 10;
const BATCH_BYTES: usize = 96 << 10;

/// Items in order, each after its head. There is at least one.
#[derive(Serialize, Deserialize)]
pub(super) struct Run {
    first: Key,
    /// Those that are in memory, which are unread from `at` on.
    bytes: Vec<u8>,
    at: usize,
    /// Where the others are in the spill.
    on_disk: Range<u64>,
}

/// Gives `send` batches of all items in order, for as long as it returns true. [`items_in`] reads them.
pub(super) fn merge(mut runs: Vec<Run>, spill: Option<&File>, send: impl Fn(Vec<u8>) -> bool) -> io::Result<()> {
    // Few of thousands of runs overlap, so each joins the heap only when its first key is due.
    let mut waiting: Vec<_> = runs.iter().zip(0..).map(|(run, index)| Reverse(Head::new(run.first, index))).collect();
    waiting.sort_unstable();
    let mut heads = BinaryHeap::new();
    let mut batch = Vec::new();
    loop {
        while let Some(due) = waiting.pop_if(|next| heads.peek() < Some(&*next)) {
            heads.push(due);
        }
        let Some(mut head) = heads.peek_mut() else { break };
        let index = head.0.run();
        let item = runs[index].take(spill)?;
        if batch.len() + item.len() > BATCH_BYTES
            && !send(std::mem::replace(&mut batch, Vec::with_capacity(BATCH_BYTES)))
        {
            return Ok(());
        }
        batch.extend_from_slice(item);
        match runs[index].next_key(spill)? {
            Some(key) => *head = Reverse(Head::new(key, index)),
            None => _ = PeekMut::pop(head),
        }
    }
    send(batch);
    Ok(())
}

/// A run's next key and then its index, as two numbers that compare without a branch for each field.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Head(u128, u128);

impl Head {
    #[inline]
    fn new((capture, first, second): Key, run: usize) -> Self {
        let in_order = |number: i64| u128::from(number.cast_unsigned() ^ 1 << 63);
        Self(u128::from(capture) << 64 | in_order(first), in_order(second) << 64 | run as u128)
    }

    #[inline]
    fn run(self) -> usize {
        self.1 as u64 as usize
    }
}

#[inline]
pub(super) fn items_in(mut batch: &[u8]) -> impl Iterator<Item = (Key, &[u8])> {
    std::iter::from_fn(move || {
        let (key, length) = read_head(batch.split_off(..HEAD_BYTES)?);
        Some((key, batch.split_off(..length)?))
    })
}

impl Run {
    /// The items must be in order, and take `item_bytes` in all. `None` if there are none.
    pub(super) fn new<'a>(items: impl ExactSizeIterator<Item = (Key, &'a [u8])>, item_bytes: usize) -> Option<Self> {
        let mut bytes = Vec::with_capacity(item_bytes + items.len() * HEAD_BYTES);
        for ((capture, first, second), item) in items {
            bytes.extend_from_slice(&capture.to_ne_bytes());
            bytes.extend_from_slice(&(item.len() as u32).to_ne_bytes());
            bytes.extend_from_slice(&first.to_ne_bytes());
            bytes.extend_from_slice(&second.to_ne_bytes());
            bytes.extend_from_slice(item);
        }
        let (first, _) = read_head(bytes.get(..HEAD_BYTES)?);
        Some(Self { first, bytes, at: 0, on_disk: 0..0 })
    }

    pub(super) fn bytes_in_memory(&self) -> usize {
        self.bytes.len()
    }

    pub(super) fn move_to(&mut self, spill: &mut Spill) {
        let start = spill.length;
        spill.append(&std::mem::take(&mut self.bytes));
        self.on_disk = start..spill.length;
    }

    /// The next item, with its head.
    #[inline]
    fn take(&mut self, spill: Option<&File>) -> io::Result<&[u8]> {
        let count = HEAD_BYTES + read_head(self.peek(HEAD_BYTES, spill)?).1;
        self.peek(count, spill)?;
        self.at += count;
        Ok(&self.bytes[self.at - count..self.at])
    }

    /// After the last item, this frees the run's memory.
    #[inline]
    fn next_key(&mut self, spill: Option<&File>) -> io::Result<Option<Key>> {
        if self.at == self.bytes.len() && self.on_disk.is_empty() {
            self.bytes = Vec::new();
            return Ok(None);
        }
        Ok(Some(read_head(self.peek(HEAD_BYTES, spill)?).0))
    }

    /// The next `count` bytes.
    #[inline(always)]
    fn peek(&mut self, count: usize, spill: Option<&File>) -> io::Result<&[u8]> {
        if self.at + count > self.bytes.len()
            && let Some(spill) = spill
        {
            self.refill(spill, BUFFER_BYTES.max(count))?;
        }
        self.bytes.get(self.at..self.at + count).ok_or_else(|| io::ErrorKind::UnexpectedEof.into())
    }

    #[cold]
    fn refill(&mut self, spill: &File, count: usize) -> io::Result<()> {
        self.bytes.drain(..std::mem::take(&mut self.at));
        let kept = self.bytes.len();
        let wanted = (self.on_disk.end - self.on_disk.start).min(count as u64);
        self.bytes.resize(kept + wanted as usize, 0);
        spill.read_exact_at(&mut self.bytes[kept..], self.on_disk.start)?;
        self.on_disk.start += wanted;
        Ok(())
    }
}

/// An item's key and length.
#[inline]
fn read_head(head: &[u8]) -> (Key, usize) {
    let (narrow, wide) = (head.as_chunks::<4>().0, head.as_chunks::<8>().0);
    let key = (u32::from_ne_bytes(narrow[0]), i64::from_ne_bytes(wide[1]), i64::from_ne_bytes(wide[2]));
    (key, u32::from_ne_bytes(narrow[1]) as usize)
}
