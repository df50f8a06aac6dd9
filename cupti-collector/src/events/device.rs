//! What a source reports of a device: on the recording's clock, with names interned.

use marey_format::internal::{DeviceSample, Kernel, NameId, RankTime};

use super::host::PointId;

#[derive(Clone, Copy, Debug)]
pub(crate) enum Activity {
    Api(ApiCall),
    Device(DeviceRecord),
    Sync(SyncRecord),
    Range(HostRange),
    Sample(DeviceSample),
    /// When a stream reached a point.
    Reached(PointId, RankTime),
}

/// A call from the host into the device's runtime or driver.
#[derive(Clone, Copy, Debug)]
pub(crate) struct ApiCall {
    /// Rises with each call, and ties the call to the work that it launched.
    pub correlation: i64,
    pub role: CallRole,
    pub name: NameId,
    pub thread: i64,
    pub start: RankTime,
    pub end: RankTime,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum CallRole {
    /// Launches a kernel.
    Launch,
    /// A copy or a memset.
    Memory,
    GraphLaunch,
    /// Blocks the host.
    Wait,
    /// Has a stream wait for flags in memory. NCCL's collectives on the copy engines wait for their peers this way.
    PeerBarrier,
    /// Orders streams, or allocates.
    Other,
    /// Made by marey after each mark. Its correlation id divides one step's work from the next's.
    Fence,
}

/// A kernel, a copy or a memset.
#[derive(Clone, Copy, Debug)]
pub(crate) struct DeviceRecord {
    /// Complete but for step, operator and module.
    pub row: Kernel,
    pub context: u32,
    pub class: KernelClass,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum KernelClass {
    /// Computes or copies, and waits for no other rank.
    Local,
    /// One of NCCL's kernels, which carries collectives.
    Nccl,
    /// Another library's kernel that waits inside for other ranks, such as DeepEP's.
    Communication,
}

/// A wait for an event, a stream or a device, or the recording of an event.
#[derive(Clone, Copy, Debug)]
pub(crate) struct SyncRecord {
    pub kind: NameId,
    pub correlation: i64,
    pub context: u32,
    pub stream: Option<i64>,
    /// The id of the event, which is used again and again.
    pub event: Option<u32>,
    /// The id of this one use of the event, where the source has one. CUPTI does from 12.8.
    pub event_use: Option<u64>,
    /// The start and the end. The recording of an event has none, and takes its call's time.
    pub time: Option<(RankTime, RankTime)>,
}

/// An NVTX range, or time that the source or the driver took from the job.
#[derive(Clone, Copy, Debug)]
pub(crate) struct HostRange {
    pub kind: NameId,
    pub name: NameId,
    pub thread: Option<i64>,
    pub start: RankTime,
    pub end: RankTime,
}
