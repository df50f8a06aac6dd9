//! Parses blocks of a file on all cores, ahead of the reader that follows its outline.
//!
//! A block starts anywhere, so a worker guesses where its first event begins, and parses from there up to the first
//! that is in any doubt. The reader takes that stretch only if it arrives at the very same byte by itself. It reads
//! all else as if there were no workers, so a wrong guess costs time and changes nothing.

use std::collections::VecDeque;
use std::io::{self, Read};
use std::ops::Range;
use std::sync::{Mutex, PoisonError};

use rayon::prelude::*;

use super::landmarks::{self, Landmark};
use super::layouts::Layouts;
use super::rows::{Memos, Rows, Tally};
use super::well_formed::read_well_formed;
use crate::stage::{Piece, Stage};

/// A block is still in its core's cache when it is parsed.
pub(super) const BLOCK_BYTES: usize = 512 << 10;
/// Workers wait for each other at the end of a round, so each takes this many blocks in it.
const BLOCKS_PER_WORKER: usize = 16;
/// More would wait for the file, which one of them reads at a time.
const MOST_WORKERS: usize = 12;

/// Well-formed events in a row.
pub(super) struct Stretch {
    /// From its first event's opening brace to whatever follows the comma after its last.
    pub place: Range<u64>,
    pub piece: Piece,
    pub tally: Tally,
}

/// Reads like its source.
pub(super) struct Ahead<R> {
    source: Mutex<Source<R>>,
    workers: Vec<Worker>,
    pub is_parsing: bool,
    /// The first has been read up to `at`.
    blocks: VecDeque<Vec<u8>>,
    at: usize,
    stretches: VecDeque<Stretch>,
}

struct Source<R> {
    bytes: R,
    offset: u64,
    blocks_left_in_round: usize,
    has_ended: bool,
    /// It is reported after the bytes before it.
    failure: Option<io::Error>,
    spare_blocks: Vec<Vec<u8>>,
}

struct Worker {
    stage: Stage,
    layouts: Layouts,
    memos: Memos,
}

struct Block {
    offset: u64,
    bytes: Vec<u8>,
    stretch: Option<Stretch>,
}

impl<R: Read + Send> Ahead<R> {
    pub(super) fn new(bytes: R, stage: &Stage, threads: usize) -> Self {
        let worker = |_| Worker { stage: stage.branch(), layouts: Layouts::default(), memos: Memos::default() };
        let source =
            Source { bytes, offset: 0, blocks_left_in_round: 0, has_ended: false, failure: None, spare_blocks: vec![] };
        Self {
            source: Mutex::new(source),
            workers: (0..threads.clamp(1, MOST_WORKERS)).map(worker).collect(),
            is_parsing: true,
            blocks: VecDeque::new(),
            at: 0,
            stretches: VecDeque::new(),
        }
    }

    /// Where the next stretch starts. Those that start before `offset` are dropped.
    pub(super) fn next_start(&mut self, offset: u64) -> Option<u64> {
        while self.stretches.front()?.place.start < offset {
            self.stretches.pop_front();
        }
        Some(self.stretches[0].place.start)
    }

    pub(super) fn take_stretch_at(&mut self, offset: u64) -> Option<Stretch> {
        if self.next_start(offset)? == offset { self.stretches.pop_front() } else { None }
    }

    /// The bytes must be those of a stretch, and so have been read from the source.
    pub(super) fn pass_over(&mut self, count: usize) {
        self.at += count;
    }

    /// While one worker reads and decompresses its next block, the others parse theirs.
    fn read_round(&mut self) {
        self.source().blocks_left_in_round = BLOCKS_PER_WORKER * self.workers.len();
        let Self { ref source, ref mut workers, is_parsing, .. } = *self;
        let next_block = || source.lock().unwrap_or_else(PoisonError::into_inner).next_block();
        let work = |worker: &mut Worker| {
            let mut blocks = Vec::new();
            while let Some(mut block) = next_block() {
                // The first block starts with the header.
                if is_parsing && block.offset > 0 {
                    block.stretch = worker.parse(&block);
                }
                blocks.push(block);
            }
            blocks
        };
        let mut blocks: Vec<_> = workers.par_iter_mut().flat_map_iter(work).collect();
        blocks.sort_by_key(|block| block.offset);
        for Block { bytes, stretch, .. } in blocks {
            self.blocks.push_back(bytes);
            self.stretches.extend(stretch);
        }
    }

    fn source(&mut self) -> &mut Source<R> {
        self.source.get_mut().unwrap_or_else(PoisonError::into_inner)
    }
}

impl<R: Read + Send> Read for Ahead<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        loop {
            if let Some(unread @ [_, ..]) = self.blocks.front().and_then(|block| block.get(self.at..)) {
                let count = (&mut { unread }).read(buffer)?;
                self.at += count;
                return Ok(count);
            }
            if let Some(spent) = self.blocks.pop_front() {
                self.at -= spent.len();
                self.source().spare_blocks.push(spent);
            } else if self.source().has_ended {
                return self.source().failure.take().map_or(Ok(0), Err);
            } else {
                self.read_round();
            }
        }
    }
}

impl<R: Read> Source<R> {
    fn next_block(&mut self) -> Option<Block> {
        if self.has_ended {
            return None;
        }
        self.blocks_left_in_round = self.blocks_left_in_round.checked_sub(1)?;
        // Only the last block is short, so a spare one needs no clearing.
        let mut bytes = self.spare_blocks.pop().unwrap_or_else(|| vec![0; BLOCK_BYTES]);
        let mut filled = 0;
        while filled < bytes.len() && !self.has_ended {
            match self.bytes.read(&mut bytes[filled..]) {
                Ok(count) => (filled, self.has_ended) = (filled + count, count == 0),
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                Err(error) => (self.failure, self.has_ended) = (Some(error), true),
            }
        }
        bytes.truncate(filled);
        let offset = self.offset;
        self.offset += filled as u64;
        Some(Block { offset, bytes, stretch: None })
    }
}

impl Worker {
    fn parse(&mut self, Block { offset, bytes, .. }: &Block) -> Option<Stretch> {
        let (start, Landmark::Event) = landmarks::next(bytes, true)? else { return None };
        let mut rows = Rows::new(&mut self.stage, &mut self.memos);
        let (length, _) =
            read_well_formed(&bytes[start..], &mut self.layouts, &mut rows, |_, event| !Rows::depends_on_order(event));
        let tally = rows.tally;
        let start = offset + start as u64;
        (length > 0).then(|| Stretch { place: start..start + length as u64, piece: self.stage.take_piece(), tally })
    }
}
