//! The parts of rocprofv3's JSON that are read. Whatever a version lacks is empty.

use serde::Deserialize;

#[derive(Deserialize)]
pub(super) struct Document {
    #[serde(rename = "rocprofiler-sdk-tool")]
    pub processes: Vec<Process>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct Process {
    pub metadata: Metadata,
    pub agents: Vec<Agent>,
    pub strings: Strings,
    pub kernel_symbols: Vec<Symbol>,
    pub buffer_records: Records,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct Metadata {
    pub pid: Option<i64>,
    pub node: Node,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct Node {
    pub hostname: Option<String>,
}

#[derive(Clone, Copy, Default, Deserialize, PartialEq)]
#[serde(default)]
pub(super) struct Handle {
    pub handle: u64,
}

/// A CPU or a GPU.
#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct Agent {
    pub id: Handle,
    #[serde(rename = "type")]
    pub kind: u32,
    pub product_name: Option<String>,
    pub cu_count: Option<i32>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct Strings {
    /// By the `kind` of a record.
    pub buffer_records: Vec<Kind>,
    /// The texts of ROCTx ranges, by their correlation ids.
    pub marker_api: Vec<Marker>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct Kind {
    pub operations: Vec<String>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct Marker {
    pub key: u64,
    pub value: String,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct Symbol {
    pub kernel_id: u64,
    pub kernel_name: String,
    pub formatted_kernel_name: String,
    pub arch_vgpr_count: Option<i32>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct Records {
    pub kernel_dispatch: Vec<Record>,
    pub memory_copy: Vec<Record>,
    pub hip_api: Vec<Record>,
    pub marker_api: Vec<Record>,
}

/// A record of any kind, which has only some of these.
#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct Record {
    pub kind: usize,
    pub operation: i64,
    pub thread_id: Option<i64>,
    pub correlation_id: Correlation,
    pub start_timestamp: Option<u64>,
    pub end_timestamp: Option<u64>,
    pub dispatch_info: Option<Box<Dispatch>>,
    pub src_agent_id: Handle,
    pub dst_agent_id: Handle,
    pub bytes: Option<i64>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct Correlation {
    pub internal: u64,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct Dispatch {
    pub agent_id: Handle,
    pub queue_id: Handle,
    pub kernel_id: u64,
    pub group_segment_size: Option<i32>,
    pub workgroup_size: Size,
    /// In threads, and not in blocks as in CUDA.
    pub grid_size: Size,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct Size {
    pub x: u64,
    pub y: u64,
    pub z: u64,
}
