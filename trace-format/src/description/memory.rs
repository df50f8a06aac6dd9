//! What a process's file says of memory: the host's last reading, and the allocations that failed.

use serde::{Deserialize, Serialize};

use crate::base::time::RankTime;

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct HostMemory {
    pub time_ns: RankTime,
    /// The process's own, without that of files.
    pub resident_bytes: i64,
    /// What its loaders' workers do not share with it. `None` while it has none.
    pub worker_bytes: Option<i64>,
    /// What counts against the limit and cannot be reclaimed, of all processes under that limit.
    pub used_bytes: i64,
    pub limit_bytes: i64,
    /// The limit is a control group's. Otherwise it is the machine's memory.
    pub is_cgroup: bool,
    /// How many processes of its control group the kernel has killed for lack of memory since recording began.
    pub oom_kills: i64,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct FailedAllocation {
    pub time_ns: RankTime,
    /// `None` for host memory.
    pub device: Option<i32>,
    pub requested_bytes: i64,
    /// These four are of a device: in tensors, held by the allocator, free by the driver's count, and allowed in all.
    pub allocated_bytes: Option<i64>,
    pub reserved_bytes: Option<i64>,
    pub free_bytes: Option<i64>,
    pub capacity_bytes: Option<i64>,
    /// A line for each of Python's frames, outermost first.
    pub stack: Option<String>,
}
