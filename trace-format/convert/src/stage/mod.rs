//! Where a reader puts a file's rows, in any order, until all files have been read.

mod capture;
mod packed;
mod sorter;
mod texts;

use std::fs::OpenOptions;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use marey_format::internal::{
    Allocation, Collective, DeviceSample, Kernel, NameId, RankTime, Span, Synchronization, ThreadTime, words,
};
use serde::{Deserialize, Serialize};

pub(crate) use capture::{Capture, Plausible};
pub(crate) use sorter::Sorter;
pub(crate) use texts::{Memo, TextReader, Texts};

use crate::Error;

/// Index into [`Stage::captures`].
pub(crate) type CaptureId = u32;

/// All that was read from one file. Its rows' names are in `texts`. It can be serialised once it is parked.
#[derive(Serialize, Deserialize)]
pub(crate) struct Stage {
    pub captures: Vec<Capture>,
    pub texts: Texts,
    pub by_time: Sorter<Timed>,
    pub by_launch: Sorter<Launched>,
    pub scratch: PathBuf,
}

#[derive(Serialize, Deserialize)]
pub(crate) enum Timed {
    Span(#[serde(with = "packed")] Span, Role),
    Sync(Synchronization),
    Allocation(#[serde(with = "packed")] Allocation),
    Collective(Box<Collective>),
    ThreadTime(ThreadTime),
    DeviceSample(DeviceSample),
}

#[derive(Serialize, Deserialize)]
pub(crate) enum Launched {
    Launch(Launch),
    /// With what it says of itself, if it communicates.
    Kernel(#[serde(with = "packed")] Kernel, Option<Box<Call>>),
}

/// What a span means for the rows in and around it.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) enum Role {
    #[default]
    Plain,
    /// An API call that may put work on a device.
    Launch,
    /// A module's forward pass, with the module's own name.
    Module(NameId),
    /// An autograd node, which takes the module of the forward operator with its sequence number.
    Backward,
    /// A request for a communication. Such spans nest, and each knows some of the facts.
    Call(Box<Call>),
    /// A communication that runs on the host. It becomes a collective, and no span.
    Communicates(Box<Call>),
    /// A whole row, which neither gives nor takes anything.
    Verbatim,
}

/// What one witness knows of a communication.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Call {
    pub row: Collective,
    /// The peer's place in the group, where its global rank is not given.
    pub peer_in_group: Option<i32>,
    pub elements: Option<i64>,
    /// It is known to be NCCL's.
    pub is_on_device: bool,
}

impl Call {
    pub(crate) fn of(op: NameId) -> Self {
        let row = Collective { op, source: Some(words::TORCH), ..Collective::default() };
        Self { row, peer_in_group: None, elements: None, is_on_device: false }
    }

    /// Fills the gaps from another witness.
    pub(crate) fn or(self, other: &Self) -> Self {
        let (ours, theirs) = (self.row, other.row);
        let row = Collective {
            op: if ours.op == words::UNKNOWN { theirs.op } else { ours.op },
            group_name: ours.group_name.or(theirs.group_name),
            sequence: ours.sequence.or(theirs.sequence),
            bytes: ours.bytes.or(theirs.bytes),
            peer: ours.peer.or(theirs.peer),
            dtype: ours.dtype.or(theirs.dtype),
            tag: ours.tag.or(theirs.tag),
            algorithm: ours.algorithm.or(theirs.algorithm),
            protocol: ours.protocol.or(theirs.protocol),
            communicator: ours.communicator.or(theirs.communicator),
            group_rank: ours.group_rank.or(theirs.group_rank),
            ..ours
        };
        Self {
            row,
            peer_in_group: self.peer_in_group.or(other.peer_in_group),
            elements: self.elements.or(other.elements),
            is_on_device: self.is_on_device || other.is_on_device,
        }
    }
}

/// An API call, with what its thread was doing.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Launch {
    pub start: RankTime,
    pub end: RankTime,
    pub step: Option<i64>,
    pub thread: Option<i64>,
    pub operator: Option<NameId>,
    pub module: Option<NameId>,
    /// What it carries, if its kernel communicates.
    pub calls: Vec<Call>,
}

impl Stage {
    /// Its files go in `scratch`, an empty folder.
    pub(crate) fn new(scratch: PathBuf) -> Self {
        Self {
            captures: Vec::new(),
            texts: Texts::new(scratch.join("texts")),
            by_time: Sorter::new(scratch.join("by-time")),
            by_launch: Sorter::new(scratch.join("by-launch")),
            scratch,
        }
    }

    pub(crate) fn add_capture(&mut self) -> CaptureId {
        self.captures.push(Capture::default());
        self.captures.len() as CaptureId - 1
    }

    pub(crate) fn capture(&mut self, id: CaptureId) -> &mut Capture {
        &mut self.captures[id as usize]
    }

    /// Here and below, a row with no `step` gets the one that holds its time, or its launch.
    #[inline]
    pub(crate) fn span(&mut self, capture: CaptureId, row: Span, role: Role) {
        // The longest first, so that a span comes before those inside it.
        let outermost = row.duration_ns.map_or(i64::MIN, |duration| duration.0.saturating_neg());
        self.timed(capture, row.start_ns, outermost, &Timed::Span(row, role));
    }

    pub(crate) fn sync(&mut self, capture: CaptureId, row: Synchronization) {
        self.timed(capture, row.start_ns, 0, &Timed::Sync(row));
    }

    #[inline]
    pub(crate) fn allocation(&mut self, capture: CaptureId, row: Allocation) {
        self.timed(capture, row.start_ns, 0, &Timed::Allocation(row));
    }

    pub(crate) fn thread_time(&mut self, capture: CaptureId, row: ThreadTime) {
        self.timed(capture, row.start_ns, 0, &Timed::ThreadTime(row));
    }

    pub(crate) fn device_sample(&mut self, capture: CaptureId, row: DeviceSample) {
        self.timed(capture, row.start_ns, 0, &Timed::DeviceSample(row));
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
        let key = (capture, row.correlation.unwrap_or(i64::MIN), start.0);
        self.by_launch.push(key, &Launched::Kernel(row, call.map(Box::new)));
    }

    #[inline]
    fn timed(&mut self, capture: CaptureId, time: RankTime, order: i64, item: &Timed) {
        self.capture(capture).note(time);
        self.by_time.push((capture, time.0, order), item);
    }

    /// Adding a row never fails, so a reader asks this now and then.
    pub(crate) fn check(&mut self) -> Result<(), Error> {
        let failures = [&mut self.texts.spill, &mut self.by_time.spill, &mut self.by_launch.spill];
        failures.into_iter().try_for_each(Spill::check)
    }

    /// Undoes what an assembly that was cut short has added.
    pub(crate) fn rewind(&self) -> Result<(), Error> {
        let Spill { path, length, .. } = &self.by_launch.spill;
        OpenOptions::new().write(true).open(path).and_then(|file| file.set_len(*length)).map_err(Error::io(path))
    }

    /// Leaves nothing in memory but the captures.
    pub(crate) fn park(&mut self) -> Result<(), Error> {
        self.texts.park();
        self.by_time.park();
        self.by_launch.park();
        self.check()
    }
}

/// A scratch file that only grows. It is open only while it is written, since thousands of ranks may be waiting.
#[derive(Serialize, Deserialize)]
pub(crate) struct Spill {
    path: PathBuf,
    length: u64,
    #[serde(skip)]
    failure: Option<io::Error>,
}

impl Spill {
    fn new(path: PathBuf) -> Self {
        Self { path, length: 0, failure: None }
    }

    fn append(&mut self, bytes: &[u8]) {
        let write = |path: &Path| OpenOptions::new().create(true).append(true).open(path)?.write_all(bytes);
        self.length += bytes.len() as u64;
        if self.failure.is_none() {
            self.failure = write(&self.path).err();
        }
    }

    fn check(&mut self) -> Result<(), Error> {
        self.failure.take().map_or(Ok(()), |failure| Err(Error::io(&self.path)(failure)))
    }
}
