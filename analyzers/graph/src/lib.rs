//! The execution graph of a traced job, and the one replay that every reported step time comes from.
//!
//! Each module imports only from those above it:
//!
//! | Module | Holds |
//! |---|---|
//! | `base` | Typed indices, times, intervals, statistics and errors |
//! | `edit` | Costs, and the [`Edits`] of them that a replay can price |
//! | `rank` | One process from its own rows: its steps, kernels, host, profile, graph and [`Skeleton`] |
//! | `load` | Which processes to read, where to read them, and how much of them to keep |
//! | `join` | The processes together: matched collectives, aligned clocks and the job's steps |
//! | `replay` | When each moment happens under some edits |
//! | `doubts` | Why the graph may not be the whole story |
//! | `job` | The [`Job`], which holds the joined ranks, their baseline replay and the doubts |
//! | [`query`] | The critical path, slack, waiting and other questions about a job |
//!
//! Waiting is never a cost in these graphs: it is what a replay finds.
//!
//! This crate serves marey's analyzers, and changes without notice.
#![forbid(unsafe_code)]

mod base;
mod doubts;
mod edit;
mod job;
mod join;
mod load;
pub mod query;
mod rank;
mod replay;

pub use typed_index_collections::{TiSlice, TiVec, ti_vec};

pub use base::{
    CallIndex, CollectiveIndex, Cores, Error, HookIndex, HostWaitIndex, Intervals, JobStepIndex, JobTime, KernelIndex,
    ProcessIndex, RankNumber, StepIndex, StepNumber, TimeKind, intersection, length, mean, mean_f64, median,
    median_f64, quantile, ratio, share,
};
pub use edit::{AddedMember, AddedTransfer, Break, Cost, Costs, Edits, Hook, Price, ProcessEdit};
pub use job::Job;
pub use join::{ClockFit, JobStep, StepMember, slow_start};
pub use load::{FEWEST_FULL_STEPS, JobProcess, Selection, run_task};
pub use query::bars::{Bar, ProcessTimeline, Scope};
pub use query::collectives::{TimedCall, TimedCollective};
pub use query::critical_path::{Segment, SegmentLabel};
pub use query::parallelism::{Parallelism, Split};
pub use query::peers::{Peer, PeerIndex, PeerStep, Peers, PerStep, SteadyIndex};
pub use query::waiting::Waiting;
pub use rank::calls::{CollectiveCall, Pattern};
pub use rank::detail::{KernelInfo, ProcessDetail, Synchronisation};
pub use rank::device::{FinishedIndex, FinishedKernel, KernelKind, finished_kernels};
pub use rank::extent::{extent, whole_extent};
pub use rank::flops::{CountedOperator, counted_operators};
pub use rank::graph::Skeleton;
pub use rank::host::{Frame, StackIndex, StackSample, Stacks, is_autograd_node};
pub use rank::host_view::{HostPiece, HostScope, HostState};
pub use rank::marks::{DeviceDetail, MarkedStep, Marks};
pub use rank::profile::{DeviceProfile, OperatorTotal, SpanCounts, Stall, StepProfile};
pub use rank::spans::{AUTOGRAD_NODE, Origin, SpanIndex, SpanNode, SpanTree, span_tree};
pub use rank::throttling::Throttling;
pub use rank::unseen::{UnseenKernels, unseen_kernels};
pub use replay::{Moment, Replay, Rerun, Timetable};
