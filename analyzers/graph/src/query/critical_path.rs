//! The critical path: the chain that decided when a step ended, walked back from its end and clipped at its start.

use marey_format::internal::{Nanos, RankTime};

use crate::base::{Error, JobStepIndex, JobTime, KernelIndex, ProcessIndex, RankNumber, StepIndex, TimeKind, length};
use crate::job::Job;
use crate::rank::graph::{Edge, Lane, NodeIndex};
use crate::rank::host::{Activity, Piece};
use crate::rank::reading::Reading;
use crate::replay::JobEdge;

const UNRECORDED: &str = "unrecorded";
/// No device takes longer than this to get from one queued kernel to the next.
const LONGEST_GAP: Nanos = Nanos(100_000);

#[derive(Clone, Debug)]
pub struct Segment<'a> {
    pub label: SegmentLabel<'a>,
    pub start: JobTime,
    pub end: JobTime,
}

/// Where a segment's time went.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct SegmentLabel<'a> {
    pub rank: RankNumber,
    pub kind: TimeKind,
    /// `None` on the host.
    pub device: Option<i32>,
    pub name: &'a str,
    /// The outermost operator that the segment is, or that launched it.
    pub operator: Option<&'a str>,
    pub module: Option<&'a str>,
}

impl<'a> SegmentLabel<'a> {
    fn new(rank: RankNumber, kind: TimeKind, name: &'a str) -> Self {
        Self { rank, kind, device: None, name, operator: None, module: None }
    }
}

/// The segments of a step's path in order, with no gaps or overlaps. This loads the detail of the processes on the
/// path.
pub fn critical_path<'a>(job: &'a Job, step: JobStepIndex) -> Result<Vec<Segment<'a>>, Error> {
    let baseline = job.baseline();
    let step = &baseline.steps[step];
    let mut path = Path { job, segments: Vec::new(), reached: step.time.end };
    let mut node = step.last_node;
    let mut process = step.last_process;
    while let Some(edge) = job.decisions().deciding_edge(node) {
        path.follow_job_edge(edge, baseline.times[edge.from].max(step.time.start))?;
        node = edge.from;
        process = edge.process;
        if path.reached <= step.time.start {
            break;
        }
    }
    // If any of the step is left, the rank that holds the path began recording after another.
    let label = SegmentLabel::new(job.process(process).rank, TimeKind::Untraced, "before recording");
    path.reach_back(step.time.start, label);
    // A step of no length still gets a segment.
    if path.segments.is_empty() {
        path.segments.push(Segment { label, start: path.reached, end: path.reached });
    }
    path.segments.reverse();
    Ok(path.segments)
}

/// A path that grows backwards in time.
struct Path<'a> {
    job: &'a Job<'a>,
    /// Last first.
    segments: Vec<Segment<'a>>,
    /// The start of the earliest segment.
    reached: JobTime,
}

impl<'a> Path<'a> {
    /// Extends the path back to `start`, along an edge of the job's graph.
    fn follow_job_edge(&mut self, edge: &JobEdge, start: JobTime) -> Result<(), Error> {
        if start >= self.reached {
            return Ok(());
        }
        let job = self.job;
        let process = job.process(edge.process);
        if let Some(transfer) = edge.transfer {
            let call = &process.calls[transfer.call];
            let is_matched = job.joined().collectives[transfer.collective].is_matched;
            let kind = if is_matched { TimeKind::Transfer } else { TimeKind::Unmatched };
            let mut label = SegmentLabel { device: call.device, ..SegmentLabel::new(process.rank, kind, call.label()) };
            if !call.is_on_host() {
                label.module = process.load_detail()?.module_of(call);
            }
            self.reach_back(start, label);
            return Ok(());
        }
        let skeleton_node = job.baseline().numbering.skeleton_node(edge.process, edge.to);
        if let Some(&node) = process.skeleton.origins.get(skeleton_node) {
            self.follow_process(edge.process, node, job.baseline().times[edge.to], start)?;
        }
        self.reach_back(start, SegmentLabel::new(process.rank, TimeKind::Untraced, UNRECORDED));
        Ok(())
    }

    /// Follows a process's own graph back as far as `until`, from a node that the baseline has at `time`.
    fn follow_process(
        &mut self,
        process: ProcessIndex,
        mut node: NodeIndex,
        time: JobTime,
        until: JobTime,
    ) -> Result<(), Error> {
        let job = self.job;
        let rank = job.process(process).rank;
        let detail = job.process(process).load_detail()?;
        let graph = &detail.graph;
        let labeller = Labeller { rank, reading: &detail.reading };
        // The shift is zero, unless the trace contradicts itself.
        let shift = time - job.align(process, graph.times[node]);
        let place = |time: RankTime| (job.align(process, time) + shift).max(until);

        let mut earlier_edges = &graph.edges[..];
        let mut walk = detail.reading.timeline.walk_back();
        while self.reached > until
            && let Some(edge) = graph.deciding_edge(node, &mut earlier_edges)
        {
            let time = graph.time_of(edge);
            if let Lane::Host { step, .. } = edge.lane {
                for piece in walk.within(time) {
                    self.reach_back(place(piece.start), labeller.host_label(&piece, step));
                }
            } else if !time.is_empty() {
                self.reach_back(place(time.start), labeller.edge_label(edge, length(&time)));
            }
            node = edge.from;
        }
        Ok(())
    }

    /// Gives this label to the time from `start` to where the path has reached.
    #[inline]
    fn reach_back(&mut self, start: JobTime, label: SegmentLabel<'a>) {
        if start >= self.reached {
            return;
        }
        match self.segments.last_mut() {
            Some(next) if next.label == label => next.start = start,
            _ => self.segments.push(Segment { label, start, end: self.reached }),
        }
        self.reached = start;
    }
}

/// Says where the time on the edges of one process's graph went.
struct Labeller<'a> {
    rank: RankNumber,
    reading: &'a Reading,
}

impl<'a> Labeller<'a> {
    fn host_label(&self, piece: &Piece, step: StepIndex) -> SegmentLabel<'a> {
        let reading = self.reading;
        let name = match piece.activity {
            Activity::Stall | Activity::Wait => "off CPU",
            _ => &reading.names[piece.name],
        };
        let kind = match piece.activity {
            // Where a device computes, an operator only prepares its launches.
            Activity::Compute if reading.device.has_kernels() => TimeKind::Host,
            Activity::Compute => TimeKind::Compute,
            Activity::Launch => TimeKind::Launch,
            Activity::DataLoading => TimeKind::DataLoading,
            Activity::Gc => TimeKind::Gc,
            Activity::Stall | Activity::Wait => TimeKind::Host,
            Activity::Pause if !name.is_empty() => TimeKind::Host,
            Activity::Host if reading.marks.steps[step].has_operators => TimeKind::Host,
            Activity::Host | Activity::Pause | Activity::Untraced => TimeKind::Untraced,
        };
        SegmentLabel {
            operator: reading.text(piece.operator),
            module: reading.module_around(piece),
            ..SegmentLabel::new(self.rank, kind, name)
        }
    }

    /// The label of an edge that is not the host's.
    fn edge_label(&self, edge: &Edge, recorded_length: Nanos) -> SegmentLabel<'a> {
        let plain = |kind, name| SegmentLabel::new(self.rank, kind, name);
        match edge.lane {
            Lane::Resumption => plain(TimeKind::Launch, "in a call to the device"),
            Lane::Worker => plain(TimeKind::Launch, "hand-over to a communication thread"),
            Lane::Host { .. } | Lane::Synchronisation(_) | Lane::Order => plain(TimeKind::Untraced, UNRECORDED),
            Lane::Backlog(kernel) => {
                self.kernel_label(kernel, TimeKind::Untraced, "work launched before the recording")
            }
            Lane::Launch(kernel) => self.kernel_label(kernel, TimeKind::Launch, "from launch to kernel"),
            Lane::Gap(kernel) if recorded_length > LONGEST_GAP => {
                self.kernel_label(kernel, TimeKind::Untraced, "idle device")
            }
            Lane::Gap(kernel) => self.kernel_label(kernel, TimeKind::Launch, "between kernels"),
            Lane::Run(index) => {
                let kernel = &self.reading.device.kernels[index];
                self.kernel_label(index, kernel.kind.time_kind(), &self.reading.names[kernel.name])
            }
        }
    }

    fn kernel_label(&self, kernel: KernelIndex, kind: TimeKind, name: &'a str) -> SegmentLabel<'a> {
        let reading = self.reading;
        let kernel = &reading.device.kernels[kernel];
        SegmentLabel {
            rank: self.rank,
            kind,
            device: Some(reading.device.device_of(kernel)),
            name,
            operator: reading.text(kernel.shown_operator()),
            module: reading.text(kernel.module),
        }
    }
}
