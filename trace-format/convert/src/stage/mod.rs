//! Where a reader puts a file's rows, in any order, until all files have been read. A stage knows no tool's format.

mod budget;
mod capture;
mod encoding;
mod items;
mod runs;
mod sorter;
mod spill;
mod text_pool;

use std::path::PathBuf;

use marey_format::internal::{
    Allocation, Collective, DeviceSample, Kernel, LiveBlock, RankTime, Span, StackSample, Synchronization, ThreadTime,
};
use serde::{Deserialize, Serialize};

use crate::base::error::Error;
pub(crate) use budget::Budget;
pub(crate) use capture::{
    Capture, CaptureId, MAX_MEMBERS, Plausible, Repeat, Repeated, UNREADABLE, UNTIMED, has_too_many_members,
};
pub(crate) use items::{Call, Launch, Launched, Role, Timed};
use runs::Run;
use sorter::Sorter;
pub(crate) use text_pool::{Memo, TextReader, Texts};

/// All that was read from one file. Its rows' names are in `texts`. It can be serialised once it is parked.
#[derive(Serialize, Deserialize)]
pub(crate) struct Stage {
    pub captures: Vec<Capture>,
    pub texts: Texts,
    pub by_time: Sorter<Timed>,
    pub by_launch: Sorter<Launched>,
    pub scratch: PathBuf,
}

/// Rows of a file's first capture that were read on another thread, and are not yet known to be wanted.
pub(crate) struct Piece {
    capture: Capture,
    by_time: Vec<Run>,
    by_launch: Vec<Run>,
}

impl Stage {
    /// Its files go in `scratch`, an empty folder.
    pub(crate) fn new(scratch: PathBuf, budget: &Budget) -> Self {
        Self {
            captures: Vec::new(),
            texts: Texts::new(scratch.join("texts")),
            by_time: Sorter::new(scratch.join("by-time"), budget.clone()),
            by_launch: Sorter::new(scratch.join("by-launch"), budget.clone()),
            scratch,
        }
    }

    /// A stage on which another thread makes [`Piece`]s for this one. It has one capture, and writes no file.
    pub(crate) fn branch(&self) -> Self {
        let unlimited = Budget::of(u64::MAX);
        Self { captures: vec![Capture::piece()], texts: self.texts.clone(), ..Self::new(PathBuf::new(), &unlimited) }
    }

    /// Empties a branch.
    pub(crate) fn take_piece(&mut self) -> Piece {
        Piece {
            capture: std::mem::replace(&mut self.captures[0], Capture::piece()),
            by_time: self.by_time.take_runs(),
            by_launch: self.by_launch.take_runs(),
        }
    }

    pub(crate) fn absorb(&mut self, piece: Piece) {
        self.captures[0].absorb(piece.capture);
        self.by_time.add_runs(piece.by_time);
        self.by_launch.add_runs(piece.by_launch);
    }

    pub(crate) fn text_bytes(&self) -> u64 {
        self.texts.bytes()
    }

    pub(crate) fn add_capture(&mut self) -> CaptureId {
        self.captures.push(Capture::default());
        self.captures.len() as CaptureId - 1
    }

    pub(crate) fn capture(&mut self, id: CaptureId) -> &mut Capture {
        &mut self.captures[id as usize]
    }

    /// Here and below, a row with no `step` gets the one that holds its time, or its launch.
    #[inline(always)]
    pub(crate) fn span(&mut self, capture: CaptureId, row: Span, role: Role) {
        self.capture(capture).counts.spans += 1;
        // The longest first, so that a span comes before those inside it.
        let outermost = row.duration_ns.map_or(i64::MIN, |duration| duration.0.saturating_neg());
        self.timed(capture, row.start_ns, outermost, &Timed::Span(row, role));
    }

    pub(crate) fn sync(&mut self, capture: CaptureId, row: Synchronization) {
        self.timed(capture, row.start_ns, 0, &Timed::Sync(row));
    }

    #[inline]
    pub(crate) fn allocation(&mut self, capture: CaptureId, row: Allocation) {
        self.capture(capture).counts.allocations += 1;
        self.timed(capture, row.start_ns, 0, &Timed::Allocation(row));
    }

    pub(crate) fn live_block(&mut self, capture: CaptureId, row: LiveBlock) {
        self.timed(capture, row.start_ns, 0, &Timed::LiveBlock(row));
    }

    pub(crate) fn thread_time(&mut self, capture: CaptureId, row: ThreadTime) {
        self.timed(capture, row.start_ns, 0, &Timed::ThreadTime(row));
    }

    pub(crate) fn device_sample(&mut self, capture: CaptureId, row: DeviceSample) {
        self.timed(capture, row.start_ns, 0, &Timed::DeviceSample(row));
    }

    pub(crate) fn stack_sample(&mut self, capture: CaptureId, row: StackSample) {
        self.timed(capture, row.start_ns, 0, &Timed::StackSample(row));
    }

    /// For a source that gives whole rows. A kernel that comes with a [`Call`] makes its own.
    pub(crate) fn collective(&mut self, capture: CaptureId, row: Collective) {
        let time = row.launch_ns.or(row.start_ns).unwrap_or_default();
        self.timed(capture, time, 0, &Timed::Collective(Box::new(row)));
    }

    #[inline]
    pub(crate) fn kernel(&mut self, capture: CaptureId, row: Kernel, call: Option<Call>) {
        let start = row.start_ns.unwrap_or_default();
        self.capture(capture).note(start);
        self.capture(capture).counts.kernels += 1;
        let key = (capture, row.correlation.unwrap_or(i64::MIN), start.0);
        self.by_launch.push(key, &Launched::Kernel(row, call.map(Box::new)));
    }

    #[inline(always)]
    fn timed(&mut self, capture: CaptureId, time: RankTime, order: i64, item: &Timed) {
        self.capture(capture).note(time);
        self.by_time.push((capture, time.0, order), item);
    }

    /// Adding a row never fails, so a reader asks this now and then.
    pub(crate) fn check(&mut self) -> Result<(), Error> {
        self.texts.check()?;
        self.by_time.spill.check()?;
        self.by_launch.spill.check()
    }

    /// Undoes what an assembly that was cut short has added.
    pub(crate) fn rewind(&self) -> Result<(), Error> {
        self.by_launch.spill.rewind()
    }

    /// Leaves nothing in memory but the captures, and the rows that fit the budget.
    pub(crate) fn park(&mut self) -> Result<(), Error> {
        self.texts.park();
        self.by_time.park();
        self.by_launch.park();
        self.check()
    }
}
