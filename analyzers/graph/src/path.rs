//! The critical path: the chain that decided when a step ended, walked back from its end and clipped at its start.

use std::ops::Range;

use marey_format::internal::{NameId, Nanos, RankTime, words};
use rayon::prelude::*;
use serde::Serialize;

use crate::calls::Call;
use crate::clocks::JobTime;
use crate::device::WorkKind;
use crate::job::Job;
use crate::part::Part;
use crate::rank_graph::{Edge, Lane};
use crate::replay::CallInMeeting;
use crate::timeline::{Activity, Piece};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum SegmentKind {
    Compute,
    Transfer,
    /// A communication whose other members were not found: waiting or transfer.
    Unmatched,
    Memory,
    Launch,
    Host,
    DataLoading,
    Gc,
    Untraced,
}

#[derive(Clone, Debug, Serialize)]
pub struct Segment<'a> {
    pub rank: i32,
    /// `None` on the host.
    pub device: Option<i32>,
    pub kind: SegmentKind,
    pub name: &'a str,
    /// The outermost operator that it is, or that launched it.
    pub operator: Option<&'a str>,
    pub module: Option<&'a str>,
    pub start_ns: JobTime,
    pub end_ns: JobTime,
}

impl Job<'_> {
    /// The segments that tile each of these steps, given as indices into [`Job::steps`].
    pub fn critical_paths(&self, steps: &[usize]) -> Vec<Vec<Segment<'_>>> {
        steps.par_iter().map(|&step| self.critical_path(step)).collect()
    }

    pub fn critical_path(&self, step: usize) -> Vec<Segment<'_>> {
        let (replay, step) = (&self.recorded, &self.recorded.steps[step]);
        let mut path = Path { segments: Vec::new(), cursor: step.time.end };
        let (mut node, mut part) = step.last;
        while let Some(edge) = replay.causes[node].map(|edge| replay.edges[edge]) {
            let (start, own) = (replay.times[edge.from].max(step.time.start), &self.parts[edge.part]);
            if let Some(CallInMeeting { call, meeting }) = edge.call {
                let call = &own.calls[call as usize];
                let kind =
                    if self.is_matched(meeting as usize) { SegmentKind::Transfer } else { SegmentKind::Unmatched };
                let module = own.module_of(call);
                let segment = Segment { device: call.device, module, ..own.segment(kind, call.label()) };
                path.reach_back(start, segment);
            } else if start < path.cursor {
                if let Some(&origin) = own.skeleton.origins.get(node - replay.firsts[edge.part]) {
                    self.expand(edge.part, origin as usize, replay.times[node], start, &mut path);
                }
                path.reach_back(start, own.segment(SegmentKind::Untraced, UNRECORDED));
            }
            (node, part) = (edge.from, edge.part);
            if path.cursor <= step.time.start {
                break;
            }
        }
        // The rank that holds the path began recording after another. A step of no length still gets a segment.
        let before = self.parts[part].segment(SegmentKind::Untraced, "before recording");
        path.reach_back(step.time.start, before.clone());
        if path.segments.is_empty() {
            path.segments.push(Segment { start_ns: path.cursor, end_ns: path.cursor, ..before });
        }
        path.segments.reverse();
        path.segments
    }

    /// Follows one part's own graph back from a node that the replay has at `time`, as far as `until`.
    fn expand<'a>(&'a self, part: usize, mut node: usize, time: JobTime, until: JobTime, path: &mut Path<'a>) {
        let own = &self.parts[part];
        let graph = &own.detail().graph;
        // Nothing, unless the trace contradicts itself.
        let shift = time - self.clocks.align(part, graph.times[node]);
        let place = |time: RankTime| (self.clocks.align(part, time) + shift).max(until);
        let (mut edges, mut pieces) = (&graph.edges[..], own.observed().timeline.backwards());
        while let Some(edge) = graph.cause(node, &mut edges).filter(|_| path.cursor > until) {
            let time = graph.times[edge.from as usize]..graph.times[node];
            if let Lane::Host { step, .. } = edge.lane {
                for (start, piece) in pieces.within(time) {
                    path.reach_back(place(start), own.on_host(piece, step as usize));
                }
            } else if !time.is_empty() {
                path.reach_back(place(time.start), own.off_host(edge, time));
            }
            node = edge.from as usize;
        }
    }
}

const UNRECORDED: &str = "unrecorded";

/// Its segments are last first.
struct Path<'a> {
    segments: Vec<Segment<'a>>,
    cursor: JobTime,
}

impl<'a> Path<'a> {
    #[inline]
    fn reach_back(&mut self, start_ns: JobTime, segment: Segment<'a>) {
        if start_ns >= self.cursor {
            return;
        }
        let end_ns = std::mem::replace(&mut self.cursor, start_ns);
        let identity = |it: &Segment<'a>| (it.rank, it.kind, it.device, it.name, it.operator, it.module);
        match self.segments.last_mut() {
            Some(next) if identity(next) == identity(&segment) => next.start_ns = start_ns,
            _ => self.segments.push(Segment { start_ns, end_ns, ..segment }),
        }
    }
}

impl Part {
    fn segment<'a>(&self, kind: SegmentKind, name: &'a str) -> Segment<'a> {
        let (start_ns, end_ns) = Default::default();
        Segment { rank: self.rank, device: None, kind, name, operator: None, module: None, start_ns, end_ns }
    }

    pub(crate) fn text(&self, name: Option<NameId>) -> Option<&str> {
        name.filter(|&name| name != words::EMPTY).map(|name| &self.observed().names[name])
    }

    pub fn module_of(&self, call: &Call) -> Option<&str> {
        self.text(self.observed().device.works[call.work?].module)
    }

    fn on_host(&self, piece: Piece, step: usize) -> Segment<'_> {
        let name = &self.observed().names[piece.name];
        let (kind, name) = match piece.activity {
            // Where a device computes, an operator only prepares its launches.
            Activity::Compute if self.has_device_work() => (SegmentKind::Host, name),
            Activity::Compute => (SegmentKind::Compute, name),
            Activity::Launch => (SegmentKind::Launch, name),
            Activity::Loading => (SegmentKind::DataLoading, name),
            Activity::Gc => (SegmentKind::Gc, name),
            Activity::Stall | Activity::Wait => (SegmentKind::Host, "off CPU"),
            Activity::Pause if !name.is_empty() => (SegmentKind::Host, name),
            Activity::Host if self.marks.steps[step].has_operators => (SegmentKind::Host, name),
            Activity::Host | Activity::Pause | Activity::Untraced => (SegmentKind::Untraced, name),
        };
        Segment {
            operator: self.text(Some(piece.operator)),
            module: self.text(Some(self.observed().timeline.nesting[piece.context].module)),
            ..self.segment(kind, name)
        }
    }

    fn off_host(&self, edge: &Edge, time: Range<RankTime>) -> Segment<'_> {
        /// No device takes longer to get from one queued kernel to the next.
        const LONGEST_GAP: Nanos = Nanos(100_000);
        let device = &self.observed().device;
        let (work, kind, name) = match edge.lane {
            Lane::Resumption => return self.segment(SegmentKind::Launch, "in a call to the device"),
            Lane::Worker => return self.segment(SegmentKind::Launch, "hand-over to a communication thread"),
            Lane::Host { .. } | Lane::Synchronisation | Lane::Order => {
                return self.segment(SegmentKind::Untraced, UNRECORDED);
            }
            Lane::Backlog { work } => (work, SegmentKind::Untraced, "work launched before the recording"),
            Lane::Launch { work } => (work, SegmentKind::Launch, "from launch to kernel"),
            Lane::Gap { work } if time.end - time.start > LONGEST_GAP => (work, SegmentKind::Untraced, "idle device"),
            Lane::Gap { work } => (work, SegmentKind::Launch, "between kernels"),
            Lane::Run { work: index } => {
                let work = &device.works[index as usize];
                let kind = match work.kind {
                    WorkKind::Compute | WorkKind::Merged => SegmentKind::Compute,
                    WorkKind::Memory => SegmentKind::Memory,
                    WorkKind::Communication => SegmentKind::Transfer,
                };
                (index, kind, &self.observed().names[work.name])
            }
        };
        let work = &device.works[work as usize];
        Segment {
            device: Some(device.streams[work.stream].device),
            operator: self.text(work.outermost_operator.or(work.operator)),
            module: self.text(work.module),
            ..self.segment(kind, name)
        }
    }
}
