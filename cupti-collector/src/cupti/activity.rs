//! CUPTI's records once decoded: on our clock, with names interned.

use marey_format::internal::{DeviceSample, Kernel, NameId, RankTime};

use super::Role;

#[derive(Clone, Copy, Debug)]
pub(crate) enum Activity {
    Api(ApiCall),
    Device(DeviceRecord),
    Sync(SyncRecord),
    /// An NVTX range, or time that CUPTI or the driver took from the job.
    Range {
        kind: NameId,
        name: NameId,
        thread: Option<i64>,
        start: RankTime,
        end: RankTime,
    },
    Sample(DeviceSample),
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct ApiCall {
    pub correlation: i64,
    pub role: Role,
    pub name: NameId,
    pub thread: i64,
    pub start: RankTime,
    pub end: RankTime,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct DeviceRecord {
    /// Complete but for step, operator and module.
    pub row: Kernel,
    pub context: u32,
    pub class: WorkClass,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum WorkClass {
    /// It computes or copies, and waits for no other rank.
    Local,
    /// One of NCCL's kernels, which carries collectives.
    Nccl,
    /// Another library's kernel that waits inside for other ranks, such as DeepEP's.
    Communication,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct SyncRecord {
    pub kind: NameId,
    pub correlation: i64,
    pub context: u32,
    pub stream: Option<i64>,
    /// CUPTI's id of the event, which is used again and again.
    pub event: Option<u32>,
    /// CUPTI's id of this one use of the event, from 12.8.
    pub event_use: Option<u64>,
    /// An event's record has none, and takes its call's.
    pub time: Option<(RankTime, RankTime)>,
}
