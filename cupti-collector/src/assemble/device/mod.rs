//! Gives device work its step, operator and module. Records come in any order, so work waits for its call.

mod copy_engine;
mod graphs;
mod launches;
mod missing_kernels;
mod nccl;
mod plans;
mod syncs;

use marey_format::internal::{DeviceSample, Nanos, RankTime, Span, Table, words};
use marey_format::stored::UNFINISHED_KERNELS;
use rustc_hash::FxHashMap;

use crate::assemble::collectives::InFlight;
use crate::assemble::host::spans::OpenSpans;
use crate::assemble::host::steps::{StepLog, Stretch};
use crate::assemble::output::Output;
use crate::assemble::urgency::Urgency;
use crate::events::device::{Activity, ApiCall, CallRole, DeviceRecord, HostRange, KernelClass};
use copy_engine::CopyEngine;
use graphs::{CorrelationCheck, Graphs};
use launches::{Launch, Launches};
use missing_kernels::MissingKernels;
use nccl::Origin;
use plans::Plans;
use syncs::Syncs;

/// How long work waits for a call that may never have been recorded.
const CALL_TIMEOUT: Nanos = Nanos::from_millis(1000);
/// How long work waits for what is sure to come: a fence, or the rest of a graph's first replay.
const LONG_TIMEOUT: Nanos = Nanos::from_millis(30_000);
const RETRY_INTERVAL: Nanos = Nanos::from_millis(200);
/// Past this many records, none waits any longer.
const MAX_WAITING: usize = 1 << 18;
const UNSURE_STEP: &str =
    "CUPTI did not report the calls around some device work, which may be in the wrong step or none";
const UNNAMED_GRAPH: &str = "some CUDA graphs were captured before recording began, or hold work that marey did not see \
    captured; their kernels have no operator, and their collectives may lack times or groups";
const MISLABELLED_GRAPH: &str = "some CUDA graphs' kernels came with the wrong launch, as with CUPTI before 13.1 Update 1 \
    once tracing has been restarted. Those kernels may be in a neighbouring step and lack their operators, \
    and their collectives may lack times; use a newer CUPTI, or record once in a process";

#[derive(Default)]
pub(crate) struct DeviceWork {
    pub graphs: Graphs,
    pub plans: Plans,
    pub copy_engine: CopyEngine,
    /// Only where CUPTI's ids cannot be trusted.
    pub correlation_check: Option<CorrelationCheck>,
    missing_kernels: MissingKernels,
    launches: Launches,
    syncs: Syncs,
    /// The work that has come since the last pass.
    arrived: Vec<DeviceRecord>,
    waiting: Vec<Waiting>,
    has_news: bool,
    next_retry: RankTime,
}

/// The work of one launch, which could not be placed yet.
struct Waiting {
    records: Vec<DeviceRecord>,
    first_tried: RankTime,
}

/// What the rest of the assembler lends for one pass.
struct Pass<'a> {
    steps: &'a StepLog,
    in_flight: &'a mut InFlight,
    output: &'a mut Output,
}

#[derive(PartialEq)]
enum Placement {
    Written,
    Waits,
}

impl DeviceWork {
    #[inline]
    pub(crate) fn receive(
        &mut self,
        activity: Activity,
        steps: &StepLog,
        spans: &OpenSpans,
        in_flight: &mut InFlight,
        output: &mut Output,
    ) {
        self.has_news = true;
        match activity {
            Activity::Api(call) => self.receive_call(&call, spans, &mut Pass { steps, in_flight, output }),
            Activity::Device(record) => self.arrived.push(record),
            Activity::Sync(record) => self.syncs.add(record),
            Activity::Range(range) => write_range(range, steps, spans, output),
            Activity::Reached(..) => {}
            Activity::Sample(sample) => {
                if let step @ Some(_) = steps.at(sample.start_ns).step() {
                    output.tables.device_samples.push(DeviceSample { step, ..sample });
                }
            }
        }
    }

    #[inline]
    fn receive_call(&mut self, call: &ApiCall, spans: &OpenSpans, pass: &mut Pass) {
        let &ApiCall { correlation, role, name, thread, start, end } = call;
        let time = RankTime(start.0.midpoint(end.0));
        let launch = Launch {
            correlation,
            role,
            thread,
            time,
            stretch: pass.steps.at(time),
            context: spans.context_at(thread, time),
        };
        self.launches.add(launch);
        let is_captured = self.graphs.note_call(&launch);
        self.copy_engine.note_call(&launch, pass.in_flight);
        self.missing_kernels.count(launch.stretch, u64::from(role == CallRole::Launch && !is_captured), 0);
        if launch.stretch.is_traced() && role != CallRole::Fence {
            pass.output.tables.spans.push(Span {
                step: launch.stretch.step(),
                start_ns: start,
                duration_ns: Some(end - start),
                thread: Some(thread),
                kind: words::API,
                name,
                correlation: Some(correlation),
                module: launch.context.module,
                ..Span::default()
            });
        }
    }

    pub(crate) fn settle(
        &mut self,
        now: RankTime,
        urgency: Urgency,
        steps: &StepLog,
        in_flight: &mut InFlight,
        output: &mut Output,
    ) {
        if !std::mem::take(&mut self.has_news) && urgency == Urgency::Normal && now < self.next_retry {
            return;
        }
        self.next_retry = now + RETRY_INTERVAL;
        self.launches.put_in_order();
        let mut since = FxHashMap::default();
        let mut work = std::mem::take(&mut self.arrived);
        for Waiting { records, first_tried } in self.waiting.drain(..) {
            since.insert(launch_of(&records[0]), first_tried);
            work.extend(records);
        }
        work.sort_by_key(|record| (record.row.correlation, record.row.graph_node));
        let mut pass = Pass { steps, in_flight, output };
        let mut held = 0;
        for records in work.chunk_by(|a, b| launch_of(a) == launch_of(b)) {
            let first_tried = since.get(&launch_of(&records[0])).copied().unwrap_or(now);
            let waited = match urgency {
                _ if held > MAX_WAITING => LONG_TIMEOUT,
                Urgency::Normal => now - first_tried,
                Urgency::Hurried => (now - first_tried).max(CALL_TIMEOUT),
                Urgency::Closing => LONG_TIMEOUT,
            };
            if self.place(records, waited, &mut pass) == Placement::Waits {
                held += records.len();
                self.waiting.push(Waiting { records: records.to_vec(), first_tried });
            }
        }
        work.clear();
        self.arrived = work;
        self.syncs.settle(now, urgency == Urgency::Closing, &self.launches, steps, output);
        self.missing_kernels.judge(now, urgency, output);
        self.launches.forget_old();
        self.graphs.forget_destroyed(now - LONG_TIMEOUT);
    }

    /// Writes the work of one launch, unless it had better wait.
    #[inline]
    fn place(&mut self, records: &[DeviceRecord], waited: Nanos, pass: &mut Pass) -> Placement {
        let first = &records[0];
        let correlation = first.row.correlation.unwrap_or_default();
        let launch = self.launches.get(correlation).copied();
        let is_graph = first.row.graph_node.is_some();
        if is_graph && let Some(check) = &self.correlation_check {
            if launch.is_none() && waited < CALL_TIMEOUT {
                return Placement::Waits;
            }
            if !launch.is_some_and(|launch| check.is_plausible(records, &launch)) {
                pass.output.warnings.insert(MISLABELLED_GRAPH);
                self.place_by_time(records, pass);
                return Placement::Written;
            }
        }
        let stretch = match launch {
            Some(launch) => launch.stretch,
            None => match self.stretch_without_call(first, waited, pass) {
                Some(stretch) => stretch,
                None => return Placement::Waits,
            },
        };
        if !is_graph && let Some(launch) = &launch {
            self.graphs.note_ran(launch);
        }
        let mut replay = match &launch {
            Some(launch) if is_graph => self.graphs.replayed_by(launch),
            _ => None,
        };
        if let Some((_, graph)) = replay.as_mut().filter(|(_, graph)| !graph.is_learnt()) {
            graph.learn(records);
            if !graph.is_learnt() {
                if waited < LONG_TIMEOUT {
                    return Placement::Waits;
                }
                graph.give_up();
            }
        }
        if is_graph && let (Some(check), Some(launch)) = (&mut self.correlation_check, &launch) {
            check.note_written(records, launch);
        }
        if !stretch.is_traced() {
            return Placement::Written;
        }
        let replay_time = replay.as_ref().map(|(time, _)| *time);
        let mut has_collective_copies = false;
        self.syncs.device_of_context.insert(first.context, first.row.device);
        for &DeviceRecord { mut row, class, .. } in records {
            let call = if is_graph {
                replay.as_ref().and_then(|(_, graph)| graph.captured_from(row.graph_node))
            } else {
                launch
            };
            if is_graph && call.is_none() {
                pass.output.warnings.insert(UNNAMED_GRAPH);
            }
            let context = call.map(|call| call.context).unwrap_or_default();
            row.step = stretch.step();
            row.operator = context.operator;
            row.module = context.module;
            self.missing_kernels.count(stretch, 0, u64::from(row.kind == words::KERNEL));
            if call.is_some_and(|call| self.copy_engine.absorb(&row, &call, replay_time, pass.in_flight)) {
                has_collective_copies = true;
                continue;
            }
            if row.duration_ns.is_none() {
                pass.output.lose(UNFINISHED_KERNELS, 1);
            }
            if class == KernelClass::Nccl {
                let origin = Origin { call, replay: replay_time };
                nccl::join(&row, &origin, &mut self.plans, &self.launches, pass.in_flight, pass.output);
            }
            pass.output.tables.kernels.push(row);
        }
        if has_collective_copies {
            copy_engine::write_complete(pass.in_flight, pass.output);
        }
        Placement::Written
    }

    /// The step of work whose call has not come. `None` if it had better wait.
    #[inline]
    fn stretch_without_call(&self, record: &DeviceRecord, waited: Nanos, pass: &mut Pass) -> Option<Stretch> {
        let (stretch, is_sure) = self.stretch_between_fences(record, pass.steps);
        if (!is_sure && waited < LONG_TIMEOUT) || waited < CALL_TIMEOUT {
            return None;
        }
        if !is_sure && stretch.is_traced() {
            pass.output.warnings.insert(UNSURE_STEP);
        }
        Some(stretch)
    }

    /// Puts work whose correlation id is wrong in the step that the host was in when it began.
    fn place_by_time(&mut self, records: &[DeviceRecord], pass: &mut Pass) {
        for &DeviceRecord { mut row, .. } in records {
            let (Some(start), Some(_)) = (row.start_ns, row.duration_ns) else {
                pass.output.lose(UNFINISHED_KERNELS, 1);
                continue;
            };
            let stretch = pass.steps.at(start);
            row.step = stretch.step();
            row.correlation = None;
            self.missing_kernels.count(stretch, 0, u64::from(row.kind == words::KERNEL));
            if stretch.is_traced() {
                pass.output.tables.kernels.push(row);
            }
        }
    }

    /// The step of work whose call was not recorded, and whether it is sure: a fence that has yet to arrive could
    /// change it.
    #[inline]
    fn stretch_between_fences(&self, record: &DeviceRecord, steps: &StepLog) -> (Stretch, bool) {
        let (before, after) = self.launches.fences.around(record.row.correlation.unwrap_or_default());
        let Some(time) = before.or(record.row.start_ns) else { return (Stretch::default(), false) };
        let (stretch, end) = steps.with_end_at(time);
        let began_within = |end| record.row.start_ns.is_some_and(|start| start < end);
        let next_fence_is_known = |end| after.is_some_and(|after| steps.at(after).start <= end);
        (stretch, before.is_some() && end.is_none_or(|end| began_within(end) || next_fence_is_known(end)))
    }
}

fn write_range(
    HostRange { kind, name, thread, start, end }: HostRange,
    steps: &StepLog,
    spans: &OpenSpans,
    output: &mut Output,
) {
    let step = Some(steps.at(start)).filter(Stretch::is_traced).and_then(|stretch| stretch.step());
    // CUPTI also reports what its flushes cost our own thread, which is nothing to the job.
    let is_the_jobs = kind != words::OVERHEAD || thread.is_none_or(|thread| spans.knows_thread(thread));
    if step.is_some() && is_the_jobs {
        let duration_ns = Some(end.max(start) - start);
        output.tables.spans.push(Span { step, start_ns: start, duration_ns, thread, kind, name, ..Span::default() });
    }
}

/// What the records of one launch share. A graph's may wrongly have the id of another call.
fn launch_of(record: &DeviceRecord) -> (Option<i64>, bool) {
    (record.row.correlation, record.row.graph_node.is_some())
}
