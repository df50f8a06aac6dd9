//! All that is known of a process's devices.

use marey_format::internal::{Nanos, Table, Tables};
use rustc_hash::{FxHashMap, FxHashSet};
use typed_index_collections::TiVec;

use super::api_calls::ApiCalls;
use super::between_events::{HostLandmarks, mend_overlaps};
use super::host_waits::{HostWait, find_host_waits};
use super::kernels::{Kernel, KernelKind, SortedKernels, Stream, StreamIndex};
use super::merged::unfold_merged;
use super::rows::{KernelRows, read_kernels};
use super::stream_waits::{StreamWait, find_stream_waits};
use crate::base::{HostWaitIndex, KernelIndex, median};
use crate::rank::marks::Marks;

#[derive(Debug, Default)]
pub(crate) struct DeviceActivity {
    /// In the order of their starts.
    pub kernels: TiVec<KernelIndex, Kernel>,
    pub streams: TiVec<StreamIndex, Stream>,
    /// In the order of the kernels that wait.
    pub stream_waits: Vec<StreamWait>,
    /// Disjoint and in order.
    pub host_waits: TiVec<HostWaitIndex, HostWait>,
    /// The threads that feed the devices: the main thread, and others such as autograd's.
    pub training_threads: FxHashSet<i64>,
    pub usual_delays: UsualDelays,
}

/// How long a kernel usually takes to start when only one thing holds it.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct UsualDelays {
    pub after_launch: Nanos,
    pub after_kernel: Nanos,
}

/// The kernels with their launches, which is all that it takes to tell the threads that train.
pub(crate) struct LaunchedKernels {
    calls: ApiCalls,
    rows: KernelRows,
}

impl LaunchedKernels {
    /// `None` if the process used no device.
    pub(crate) fn read(tables: &Tables, marks: &Marks) -> Option<Self> {
        if tables.kernels.is_empty() && tables.collectives.device.iter().all(|device| device.is_none()) {
            return None;
        }
        let calls = ApiCalls::read(tables);
        Some(Self { rows: read_kernels(tables, marks, &calls), calls })
    }

    pub(crate) fn training_threads(&self) -> FxHashSet<i64> {
        self.rows.training_threads.clone()
    }
}

impl DeviceActivity {
    pub(crate) fn new(LaunchedKernels { calls, rows }: LaunchedKernels, tables: &Tables, marks: &Marks) -> Self {
        let KernelRows { mut kernels, streams, training_threads } = rows;
        mend_overlaps(&mut kernels, marks);
        let landmarks = HostLandmarks::find(&kernels, tables, marks);
        let mut sorted = SortedKernels::new(unfold_merged(kernels, &calls, landmarks.as_ref(), marks), streams, marks);
        sorted.kernels.shrink_to_fit();
        let mut waits = Vec::new();
        if let Some(landmarks) = &landmarks {
            landmarks.add_waits(&sorted, marks, &mut waits);
        }
        Self {
            usual_delays: measure_delays(&sorted),
            stream_waits: find_stream_waits(&sorted, &calls, tables, marks),
            host_waits: find_host_waits(&sorted, &calls, &training_threads, tables, marks, waits).into(),
            kernels: sorted.kernels,
            streams: sorted.streams,
            training_threads,
        }
    }

    pub(crate) fn has_kernels(&self) -> bool {
        !self.kernels.is_empty()
    }

    /// Whether a wait between streams that held nothing up may have left no sign. Only kernels that the host launched
    /// one by one show the calls that order them, so this is true of `light` steps, CUDA graphs and traces with no
    /// host.
    pub(crate) fn may_lack_stream_waits(&self) -> bool {
        if self.streams.len() < 2 {
            return false;
        }
        let mut stream_of_launch = FxHashMap::default();
        self.kernels.iter().any(|kernel| match kernel.correlation {
            _ if kernel.kind == KernelKind::Merged => true,
            Some(launch) => *stream_of_launch.entry(launch).or_insert(kernel.stream) != kernel.stream,
            None => kernel.kind == KernelKind::Compute,
        })
    }

    pub(crate) fn device_of(&self, kernel: &Kernel) -> i32 {
        self.streams[kernel.stream].device
    }
}

fn measure_delays(sorted: &SortedKernels) -> UsualDelays {
    const LONGEST: Nanos = Nanos(20_000);
    let mut after_launch = Vec::new();
    let mut after_kernel = Vec::new();
    for pair in sorted.streams.iter().flat_map(|stream| stream.kernels.windows(2)) {
        let free_at = sorted.kernels[pair[0]].time.end;
        let kernel = &sorted.kernels[pair[1]];
        match kernel.launch {
            Some(launch) if launch >= free_at => after_launch.push(kernel.time.start - launch),
            _ => after_kernel.push(kernel.time.start - free_at),
        }
    }
    UsualDelays {
        after_launch: median(after_launch).unwrap_or_default().min(LONGEST),
        after_kernel: median(after_kernel).unwrap_or_default().min(LONGEST),
    }
}
