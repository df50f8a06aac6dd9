//! Kernels and streams, put in order.

use std::ops::Range;

use marey_format::internal::{NameId, Nanos, RankTime};
use typed_index_collections::{TiVec, ti_vec};

use crate::base::{Hint, KernelIndex, StepIndex, TimeKind, index_types};
use crate::rank::marks::Marks;

index_types! {
    pub(crate) struct StreamIndex;
}

/// A kernel, a copy or a memset. Once they are sorted, those of one stream do not overlap and none is empty.
#[derive(Clone, Debug)]
pub(crate) struct Kernel {
    pub time: Range<RankTime>,
    /// The start in its row, which tells it from the other kernels of its launch.
    pub recorded_start: RankTime,
    /// Its length, without the gaps between merged kernels.
    pub busy: Nanos,
    pub kind: KernelKind,
    pub stream: StreamIndex,
    pub name: NameId,
    /// The innermost operator around its launch.
    pub operator: Option<NameId>,
    /// The outermost operator around its launch that computes.
    pub outermost_operator: Option<NameId>,
    pub module: Option<NameId>,
    /// The elements in its operator's inputs, else the blocks in its grid or the bytes copied, else 0.
    pub size: i64,
    /// How many kernels it stands for, which is 1 unless it is merged.
    pub count: i32,
    /// The step that launched it.
    pub step: Option<StepIndex>,
    /// The id of its launch. These ids rise with the order of the host's calls.
    pub correlation: Option<i64>,
    /// When the host had handed it over, if that was in a step.
    pub launch: Option<RankTime>,
    /// A thread that trains nothing launched it, so no step waits for it.
    pub is_background: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum KernelKind {
    Compute,
    /// A copy or a memset.
    Memory,
    /// A run of kernels that a `light` step recorded as one row.
    Merged,
    Communication,
}

impl KernelKind {
    pub(crate) fn time_kind(self) -> TimeKind {
        match self {
            Self::Compute | Self::Merged => TimeKind::Compute,
            Self::Memory => TimeKind::Memory,
            Self::Communication => TimeKind::Transfer,
        }
    }
}

impl Kernel {
    /// Its launch, or its start where the launch is not known.
    pub(crate) fn asked_at(&self) -> RankTime {
        self.launch.unwrap_or(self.time.start)
    }

    /// The operator that results name for it.
    pub(crate) fn shown_operator(&self) -> Option<NameId> {
        self.outermost_operator.or(self.operator)
    }
}

#[derive(Debug)]
pub(crate) struct Stream {
    pub device: i32,
    pub id: Option<i64>,
    /// In the order in which they ran.
    pub kernels: Vec<KernelIndex>,
}

/// Kernels in order, with the searches by which waits are found.
pub(super) struct SortedKernels {
    /// In the order of their starts.
    pub kernels: TiVec<KernelIndex, Kernel>,
    pub streams: TiVec<StreamIndex, Stream>,
    /// Each kernel after its end, in order.
    pub by_end: Vec<(RankTime, KernelIndex)>,
    end_hint: Hint,
}

impl SortedKernels {
    /// Also mends the times: a kernel may start a little before the one ahead of it has ended, or before its launch.
    pub(super) fn new(mut kernels: Vec<Kernel>, mut streams: TiVec<StreamIndex, Stream>, marks: &Marks) -> Self {
        kernels.sort_by_key(|kernel| (kernel.time.start, kernel.correlation));
        let mut free_at: TiVec<StreamIndex, _> = ti_vec![RankTime(i64::MIN); streams.len()];
        for kernel in &mut kernels {
            let start = kernel.time.start.max(free_at[kernel.stream]);
            kernel.time = start..kernel.time.end.max(start + Nanos(1));
            free_at[kernel.stream] = kernel.time.end;
            let launch = kernel.launch.map(|launch| launch.min(start));
            kernel.launch = launch.filter(|&launch| marks.step_at(launch).is_some());
        }
        kernels.sort_by_key(|kernel| kernel.time.start);
        let kernels = TiVec::from(kernels);

        let mut by_end = Vec::with_capacity(kernels.len());
        for (index, kernel) in kernels.iter_enumerated() {
            streams[kernel.stream].kernels.push(index);
            by_end.push((kernel.time.end, index));
        }
        by_end.sort();
        Self { kernels, streams, by_end, end_hint: Hint::new() }
    }

    /// The kernels that had ended by this time, latest first.
    pub(super) fn ended_by(&self, time: RankTime) -> impl ExactSizeIterator<Item = KernelIndex> + '_ {
        let count = self.end_hint.partition_point(&self.by_end, |&(end, _)| end <= time);
        self.by_end[..count].iter().rev().map(|&(_, index)| index)
    }

    /// The last kernel on a stream that was launched before the call `correlation`, and had ended by `time`.
    pub(super) fn last_on(&self, stream: StreamIndex, correlation: i64, time: RankTime) -> Option<KernelIndex> {
        let on_stream = &self.streams[stream].kernels;
        let fits = |&index: &KernelIndex| {
            let kernel = &self.kernels[index];
            kernel.correlation < Some(correlation) && kernel.time.end <= time
        };
        on_stream[..on_stream.partition_point(fits)].last().copied().filter(fits)
    }

    /// The stream with this id. Where several devices have one, it is that of `device`.
    pub(super) fn stream_with_id(&self, id: Option<i64>, device: Option<i32>) -> Option<StreamIndex> {
        let has_id = |stream: &Stream| id.is_some() && stream.id == id;
        let on_device = self.streams.position(|stream| has_id(stream) && Some(stream.device) == device);
        on_device.or_else(|| self.streams.position(has_id))
    }
}
