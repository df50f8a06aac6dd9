//! The part of a process that is as large as its events: the reading of its rows, and its graph.

use std::ops::Range;

use marey_format::internal::{Nanos, RankTime, Tables, matches};
use rustc_hash::FxHashSet;

use super::calls::CollectiveCall;
use super::device::KernelKind;
use super::graph::{Keep, RankGraph, Skeleton, build_graph, reduce};
use super::profile::Profile;
use super::reading::{Calls, Interpreted, Reading, interpret};
use crate::base::{Cores, HostWaitIndex, KernelIndex, ProcessIndex, StepIndex, TimeKind};
use crate::edit::{Cost, Edits};

/// A process's kernels, host and graph. A large job keeps this for only some of its processes.
#[derive(Debug)]
pub struct ProcessDetail {
    pub(crate) reading: Reading,
    pub(crate) graph: RankGraph,
}

/// All that a process's rows give. The same rows always give the same indices.
pub(crate) struct Built {
    pub detail: ProcessDetail,
    pub calls: Calls,
    pub profile: Profile,
}

/// A kernel, a copy or a memset.
pub struct KernelInfo<'a> {
    pub index: KernelIndex,
    pub name: &'a str,
    /// The outermost computing operator around its launch, or else the innermost span.
    pub operator: Option<&'a str>,
    pub innermost_operator: Option<&'a str>,
    pub module: Option<&'a str>,
    /// Compute, memory or transfer.
    pub kind: TimeKind,
    /// It stands for a run of a `light` step's kernels.
    pub is_merged: bool,
    /// `None` if no step waits for it.
    pub step: Option<StepIndex>,
    /// Its launch, or its start where the launch is not known.
    pub asked_at: RankTime,
    pub time: Range<RankTime>,
    /// Its length, without the gaps between merged kernels.
    pub busy: Nanos,
}

/// A call in which the host asked to wait for a device, such as the one inside `.item()`.
pub struct Synchronisation<'a> {
    pub index: HostWaitIndex,
    pub time: Range<RankTime>,
    /// The kernel that it waited for.
    pub kernel: KernelIndex,
    /// The name of the API call.
    pub call: &'a str,
    /// The outermost computing operator around it.
    pub operator: Option<&'a str>,
}

impl ProcessDetail {
    pub(crate) fn build(tables: &Tables, cores: Cores) -> Built {
        let Interpreted { reading, calls, mut profile } = interpret(tables, cores);
        // A process with no step has no graph, and is left out of the job.
        let graph =
            if profile.is_empty() { RankGraph::default() } else { build_graph(&reading, &calls, &mut profile, cores) };
        Built { detail: Self { reading, graph }, calls, profile }
    }

    /// The skeleton under those of the edits that bear on `process`, which is what the job calls this one.
    pub(crate) fn reduce(&self, edits: &Edits, process: ProcessIndex, keep: Keep) -> Skeleton {
        reduce(&self.graph, &self.reading, edits, process, keep)
    }

    /// All its kernels, in the order of their starts.
    pub fn kernels(&self) -> impl Iterator<Item = KernelInfo<'_>> {
        self.reading.device.kernels.keys().map(|index| self.kernel(index))
    }

    #[inline]
    pub fn kernel(&self, index: KernelIndex) -> KernelInfo<'_> {
        let reading = &self.reading;
        let kernel = &reading.device.kernels[index];
        KernelInfo {
            index,
            name: &reading.names[kernel.name],
            operator: reading.text(kernel.shown_operator()),
            kind: kernel.kind.time_kind(),
            is_merged: kernel.kind == KernelKind::Merged,
            step: if kernel.is_background { None } else { kernel.step },
            asked_at: kernel.asked_at(),
            busy: kernel.busy,
            innermost_operator: reading.text(kernel.operator),
            module: reading.text(kernel.module),
            time: kernel.time.clone(),
        }
    }

    /// All the calls in which its host asked to wait for a device, in order.
    pub fn synchronisations(&self) -> impl Iterator<Item = Synchronisation<'_>> {
        let reading = &self.reading;
        let asked_for = reading.device.host_waits.iter_enumerated().filter(|(_, wait)| wait.is_asked_for);
        asked_for.map(|(index, wait)| {
            let piece = reading.timeline.piece_at(wait.time.end - Nanos(1));
            Synchronisation {
                index,
                time: wait.time.clone(),
                kernel: wait.kernel,
                call: &reading.names[piece.name],
                operator: reading.text(piece.operator),
            }
        })
    }

    /// How long the host worked during `time`, with what it spent in the run queue meanwhile.
    pub fn host_work(&self, time: Range<RankTime>) -> Nanos {
        let costs = self.reading.host_costs(time);
        costs[Cost::Cpu] + costs[Cost::RunQueue]
    }

    /// The module of the kernel that carried one of this process's calls.
    pub fn module_of(&self, call: &CollectiveCall) -> Option<&str> {
        self.reading.text(self.reading.device.kernels[call.kernel?].module)
    }

    /// Whether the name of a kernel or a span fits this pattern.
    pub(crate) fn has_name_like(&self, pattern: &str) -> bool {
        let Reading { device, timeline, names, .. } = &self.reading;
        let mut used: FxHashSet<_> = timeline.contexts.names().collect();
        for kernel in &device.kernels {
            used.insert(kernel.name);
            used.extend(kernel.operator);
            used.extend(kernel.outermost_operator);
        }
        used.into_iter().any(|name| matches(pattern, &names[name]))
    }
}
