//! Turns events into rows. It reads no clock and touches no file, so a tape of its input replays exactly, and it does
//! not know which source an event came from.
//!
//! `host` pairs spans and keeps the steps, `collectives` follows each call into a process group, and `device` ties
//! kernels to both. `timed_work` does the device's part in the steps that have events in place of kernels.

mod collectives;
mod device;
mod host;
mod output;
mod timed_work;
mod urgency;

use marey_format::internal::{Collectives, HostMemory, Progress, RankTime, Table, ThreadTime};

use crate::events::device::{Activity, KernelClass};
use crate::events::host::{Event, GraphPhase, Record, StackSample};
pub(crate) use collectives::Sequences;
use collectives::{CallSite, InFlight};
use device::DeviceWork;
use host::blocks;
use host::spans::{Ended, OpenSpans};
use host::stack_samples::StackSamples;
use host::steps::{Counters, StepLog};
pub(crate) use output::Output;
use timed_work::TimedWork;
pub(crate) use urgency::Urgency;

#[derive(Default)]
pub(crate) struct Assembler {
    pub output: Output,
    /// The time of the latest mark, or launch of a collective.
    pub last_moved: RankTime,
    steps: StepLog,
    spans: OpenSpans,
    stack_samples: StackSamples,
    collectives: InFlight,
    device: DeviceWork,
    timed: TimedWork,
}

impl Assembler {
    pub(crate) fn new(sequences: Sequences) -> Self {
        Self { collectives: InFlight::new(sequences), ..Self::default() }
    }

    pub(crate) fn label_count(&self) -> usize {
        self.output.label_count()
    }

    pub(crate) fn learn_labels(&mut self, texts: &[String]) {
        for text in texts {
            self.output.learn_label(text);
        }
    }

    /// From now on, keeps what it takes to name the operator around a launch that is reported later.
    pub(crate) fn expect_device_work(&mut self) {
        self.spans.keep_history();
    }

    /// From now on, the correlation ids of a graph's work are checked before they are used.
    pub(crate) fn distrust_graph_correlations(&mut self) {
        self.device.correlation_check.get_or_insert_default();
    }

    /// Records must come in the order of their times.
    #[inline]
    pub(crate) fn host(&mut self, thread: i64, &Record { time, ref event }: &Record) {
        let Self { output, last_moved, steps, spans, collectives, device, timed, .. } = self;
        let step = steps.current();
        match *event {
            Event::Begin { key, label, number, torch_thread, .. } if output.label(label).is_gloo => {
                collectives.gloo_began(key, time, u64::try_from(number).unwrap_or(0), torch_thread);
            }
            Event::Begin { .. } => spans.begin(thread, time, event, step, output),
            Event::Dims(dims) => spans.more_dims(thread, &dims),
            Event::End { key } => {
                if spans.end(thread, key, time, output) == Ended::Unknown && !collectives.gloo_ended(key, time) {
                    spans.end_elsewhere(key, time, output);
                }
            }
            Event::Counters { cpu, run_queue } => {
                steps.note_counters(thread, Counters { cpu, run_queue });
                if step.is_some() {
                    let row = ThreadTime {
                        step,
                        start_ns: time,
                        duration_ns: None,
                        thread,
                        cpu_ns: cpu,
                        run_queue_ns: run_queue,
                    };
                    output.tables.thread_times.push(row);
                }
            }
            Event::Past { .. } => spans.add_past(thread, time, event, step, output),
            Event::Mark(mark) => {
                *last_moved = time;
                steps.mark(thread, time, mark, spans.end_step(thread, time), output);
            }
            Event::Launch { call, handle, torch_thread } => {
                *last_moved = time;
                collectives.launch(
                    &call,
                    CallSite { thread, time, stretch: steps.latest(), handle, torch_thread },
                    output,
                );
            }
            Event::Returned { handle, failed } => collectives.returned(thread, time, handle, failed),
            Event::Graph { graph, phase } => {
                device.graphs.note(graph, phase, thread, time);
                match phase {
                    GraphPhase::CaptureBegan => collectives.capture_began(true),
                    GraphPhase::UntracedCaptureBegan => collectives.capture_began(false),
                    GraphPhase::CaptureEnding => collectives.capture_ended(graph),
                    GraphPhase::Replaying => collectives.replay(graph, thread, time, steps.latest(), output),
                    GraphPhase::Destroyed => collectives.forget_graph(graph),
                }
            }
            Event::NcclCall { call, group } => device.plans.called(thread, time, call, group),
            Event::NcclLaunching { group, communicator } => device.plans.launching(thread, time, group, communicator),
            Event::NcclLaunched => device.plans.launched(thread, time),
            Event::NcclPlan => device.plans.begin(thread, time),
            Event::NcclSequence(sequence) => device.plans.number_next(thread, sequence),
            Event::NcclOperation(operation) => device.plans.add(thread, &operation, output),
            Event::Device(detail) => steps.set_device_detail(detail),
            Event::DeviceGap => steps.note_device_gap(),
            Event::HiddenWaiting => steps.note_hidden_waiting(true),
            Event::Allocation(allocation) => blocks::add_allocation(&allocation, thread, time, step, output),
            Event::Live(block) => blocks::add_live(&block, time, step, output),
            Event::HostTensors(bytes) => steps.readings.host_tensor_bytes = Some(bytes),
            Event::Reserved(bytes) => steps.readings.reserved_bytes = Some(bytes),
            Event::Point(point) => timed.record(point, thread, time, steps, collectives),
        }
    }

    #[inline]
    pub(crate) fn device(&mut self, activity: Activity) {
        match activity {
            Activity::Reached(point, time) => {
                return self.timed.reach(point, time, &mut self.collectives, &mut self.output);
            }
            Activity::Device(record) if record.class == KernelClass::Communication => {
                self.steps.note_hidden_waiting(true)
            }
            _ => {}
        }
        self.device.receive(activity, &self.steps, &self.spans, &mut self.collectives, &mut self.output);
    }

    pub(crate) fn stack_sample(&mut self, sample: &StackSample) {
        self.stack_samples.add(sample, &self.steps, &mut self.output);
    }

    pub(crate) fn host_memory(&mut self, reading: HostMemory) {
        self.steps.readings.host = Some(reading);
    }

    /// Writes the rows that are complete, or have waited long enough.
    pub(crate) fn settle(&mut self, now: RankTime, urgency: Urgency) {
        self.device.settle(now, urgency, &self.steps, &mut self.collectives, &mut self.output);
        self.collectives.settle(now, urgency, &mut self.output);
        if urgency == Urgency::Closing {
            self.spans.abandon(&mut self.output);
        }
    }

    pub(crate) fn thread_ended(&mut self, thread: i64) {
        self.spans.forget_thread(thread, &mut self.output);
        self.steps.forget_thread(thread);
        self.device.copy_engine.forget_thread(thread);
    }

    /// All unfinished collectives, if that list has changed.
    pub(crate) fn changed_unfinished(&mut self) -> Option<Collectives> {
        self.collectives.changed_unfinished()
    }

    pub(crate) fn current_step(&self) -> i64 {
        self.steps.number()
    }

    pub(crate) fn progress(&self) -> Progress {
        self.steps.progress()
    }

    pub(crate) fn into_sequences(self) -> Sequences {
        self.collectives.into_sequences()
    }
}
