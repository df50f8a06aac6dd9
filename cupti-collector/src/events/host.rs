//! What a thread of the job puts in its ring. Tapes hold these types as JSON, so their names must not change.

use marey_format::internal::{Nanos, RankTime};
use serde::{Deserialize, Serialize};

/// A string that a thread of the job interned; see the `labels` module.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct Label(pub u32);

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Record {
    pub time: RankTime,
    pub event: Event,
}

const _: () = assert!(size_of::<Record>() == 64);

pub(crate) const INLINE_DIMS: usize = 7;
pub(crate) const MORE_DIMS: usize = 13;

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) enum Event {
    Begin {
        /// Pairs the beginning with its end. Spans of one thread need not nest, and may end on another.
        key: u64,
        label: Label,
        scope: Scope,
        /// Autograd's sequence number or -1; in a user scope, the RecordFunction handle or 0.
        number: i64,
        /// PyTorch's id of the thread that `number` belongs to.
        torch_thread: u8,
        /// How many `dims` there are, or [`NO_SHAPES`]. The surplus follows in [`Event::Dims`].
        dim_count: u8,
        /// For each tensor input, its rank and then its sizes. Arguments with an [`InputTag`] may follow.
        dims: [i32; INLINE_DIMS],
    },
    Dims([i32; MORE_DIMS]),
    End {
        key: u64,
    },
    Counters {
        cpu: Nanos,
        run_queue: Option<Nanos>,
    },
    Mark(Mark),
    Launch {
        call: Call,
        /// A RecordFunction handle drawn just before the call, or 0.
        handle: u64,
        torch_thread: u8,
    },
    /// The call of this thread's last `Launch` is over.
    Returned {
        handle: u64,
        failed: bool,
    },
    Graph {
        graph: u64,
        phase: GraphPhase,
    },
    /// A call into NCCL, as one of a group. This and the next two come from NCCL 2.28 on.
    NcclCall {
        call: u64,
        group: u64,
    },
    /// NCCL is about to launch one of a group's kernels.
    NcclLaunching {
        group: u64,
        communicator: u64,
    },
    NcclLaunched,
    /// NCCL lists the operations of one kernel next.
    NcclPlan,
    /// The sequence number of the operation that comes next, on which all ranks agree. A captured one has none.
    NcclSequence(Option<i64>),
    NcclOperation(NcclOperation),
    /// A span that ends now, and was not known to be one when it began.
    Past {
        start: RankTime,
        label: Label,
        scope: Scope,
    },
    /// How the device is seen from now on.
    Device(DeviceDetail),
    /// Some of the current step's work on the device is not seen.
    DeviceGap,
    /// The job uses kernels other than NCCL's that wait for other ranks.
    HiddenWaiting,
    Point(Point),
    Allocation(Allocation),
    Live(LiveBlock),
    /// Host memory in tensors at the mark that follows, counted from the start of the recording.
    HostTensors(i64),
    /// Device memory that the allocator holds at the mark that follows.
    Reserved(i64),
}

/// A block that an allocator gave out or, with negative bytes, took back.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Allocation {
    pub address: i64,
    pub bytes: i64,
    pub stack: Label,
    /// `None` for host memory.
    pub device: Option<i32>,
    /// These two are the device's totals afterwards.
    pub allocated: i64,
    pub reserved: i64,
}

/// The storage of a tensor that is known to be a parameter, a gradient or an optimizer's state.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct LiveBlock {
    pub device: Option<i32>,
    pub address: i64,
    pub bytes: i64,
    pub category: Label,
    pub module: Label,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum DeviceDetail {
    /// None is in use, as far as marey knows.
    #[default]
    NoDevice,
    Unseen,
    Events,
    Kernels,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct PointId(pub u64);

/// An event that marey has put on a stream. When the stream reached it is reported later.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Point {
    pub id: PointId,
    pub role: PointRole,
    pub device: i32,
    pub stream: i64,
    /// On the stream that runs the model.
    pub is_on_main: bool,
}

/// What the stream has before a point, since the last one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum PointRole {
    AfterWork,
    /// A wait for another stream, or anything else that is not to count as work.
    AfterWait,
    /// Work too, and a collective or a graph follows.
    BeforeTransfer,
    /// These two name the point before.
    AfterTransfer(PointId),
    AfterReplay(PointId),
}

/// Python's stack at one moment.
pub(crate) struct StackSample {
    pub time: RankTime,
    pub stands_for: std::time::Duration,
    /// `None` for the thread that marks steps.
    pub worker_pid: Option<i32>,
    /// A line for each frame, outermost first.
    pub stack: String,
    /// The stack of another thread, if that one held the GIL.
    pub gil_holder: Option<String>,
}

/// What an argument is that follows the tensors' sizes in `dims`. No rank is negative, so these mark where those end.
#[derive(Clone, Copy)]
pub(crate) enum InputTag {
    Dtype = -1,
    Integer = -2,
    Boolean = -3,
    Integers = -4,
    Booleans = -5,
}

impl InputTag {
    pub(crate) fn from_number(number: i32) -> Option<Self> {
        [Self::Dtype, Self::Integer, Self::Boolean, Self::Integers, Self::Booleans]
            .into_iter()
            .find(|&tag| tag as i32 == number)
    }
}

pub(crate) const NO_SHAPES: u8 = u8::MAX;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Scope {
    Operator,
    Backward,
    /// PyTorch's user scope, where the name tells the kind.
    User,
    Annotation,
    Module,
    DataLoading,
    Gc,
    Compilation,
    Checkpoint,
    Recompilation,
    Evaluation,
}

impl Scope {
    /// By the word that users give as a span's kind.
    pub fn of_kind(kind: &str) -> Option<Self> {
        Some(match kind {
            "annotation" => Self::Annotation,
            "data_loading" => Self::DataLoading,
            "compilation" => Self::Compilation,
            "recompilation" => Self::Recompilation,
            "checkpoint" => Self::Checkpoint,
            "evaluation" => Self::Evaluation,
            _ => return None,
        })
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Detail {
    /// Outside the steps that were asked for.
    #[default]
    Off,
    Light,
    Full,
}

/// The boundary between two steps.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Mark {
    /// False if what went before was no step, as at the start of recording.
    pub ends_step: bool,
    pub next_step: i64,
    pub next_detail: Detail,
    /// Allocated and peak bytes on the device.
    pub memory: Option<(i64, i64)>,
}

/// A call into a process group.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Call {
    pub op: Label,
    pub group: Label,
    pub dtype: Label,
    pub bytes: i64,
    pub peer: Option<i32>,
    pub tag: i32,
    pub carrier: Carrier,
    /// The kernel may be launched later, with those of the calls around it.
    pub is_batched: bool,
}

/// Where the work of a collective shows.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Carrier {
    /// In `gloo:` spans.
    Gloo,
    /// In kernels.
    Device,
    /// In kernels, at each replay of the graph that is being captured.
    Captured,
    /// In the call itself, which blocks or has nobody to wait for.
    Call,
    /// Nowhere that marey can see.
    Unseen,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum GraphPhase {
    CaptureBegan,
    /// CUPTI is off, so the graph's kernels cannot be named.
    UntracedCaptureBegan,
    CaptureEnding,
    Replaying,
    Destroyed,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct NcclOperation {
    pub communicator: u64,
    pub function: Label,
    pub dtype: Label,
    pub algorithm: Label,
    pub protocol: Label,
    pub count: u64,
    /// The peer's rank within the communicator.
    pub peer: i32,
    /// The communicator's size, or 0 where NCCL does not say.
    pub ranks: i32,
    /// The handle of the [`Event::NcclCall`] that asked for the operation, or 0.
    #[serde(default)]
    pub call: u64,
}
