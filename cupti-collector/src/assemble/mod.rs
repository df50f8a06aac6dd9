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
use crate::events::host::{Event, GraphPhase, Record, Scope, StackSample};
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
    pub(crate) fn host(&mut self, thread: i64, mut records: &[Record]) {
        while let [record, rest @ ..] = records {
            if let [end, after_end @ ..] = rest
                && is_leaf_operator(&record.event, &end.event)
            {
                self.spans.add_leaf(thread, record, end.time, self.steps.current(), &mut self.output);
                records = after_end;
            } else {
                self.host_record(thread, record);
                records = rest;
            }
        }
    }

    #[inline]
    fn host_record(&mut self, thread: i64, record: &Record) {
        let &Record { time, ref event } = record;
        let Self { output, last_moved, steps, spans, collectives, device, timed, .. } = self;
        let step = steps.current();
        match *event {
            Event::Begin { key, label, number, torch_thread, .. } if output.label(label).is_gloo => {
                collectives.gloo_began(key, time, u64::try_from(number).unwrap_or(0), torch_thread);
            }
            Event::Begin { .. } => spans.begin(thread, record, step, output),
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

/// Whether two records in a row are the beginning and the end of one operator.
#[inline]
fn is_leaf_operator(first: &Event, second: &Event) -> bool {
    match (first, second) {
        (Event::Begin { key, scope: Scope::Operator, .. }, Event::End { key: ended }) => key == ended,
        _ => false,
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::events::host::{Detail, Label, Mark, NO_SHAPES};

    fn begin(key: u64, label: u32, scope: Scope, number: i64, dim_count: u8) -> Event {
        let dims = [2, 3, 4, 4, 5, 6, 7];
        Event::Begin { key, label: Label(label), scope, number, torch_thread: 1, dim_count, dims }
    }

    #[test]
    fn records_give_the_same_rows_and_contexts_together_as_one_by_one() {
        let end = |key| Event::End { key };
        let events = [
            begin(9, 2, Scope::Operator, -1, 3),
            end(9),
            Event::Mark(Mark { ends_step: false, next_step: 0, next_detail: Detail::Full, memory: None }),
            begin(1, 1, Scope::Module, -1, NO_SHAPES),
            begin(2, 2, Scope::Operator, 5, 3),
            begin(3, 3, Scope::Operator, -1, NO_SHAPES),
            end(3),
            begin(3, 3, Scope::Operator, -1, 8),
            Event::Dims([8; 13]),
            end(3),
            end(2),
            begin(2, 2, Scope::Operator, 6, 3),
            end(2),
            // The module ends while this operator is open.
            begin(2, 2, Scope::Operator, -1, 0),
            end(1),
            end(2),
            begin(4, 3, Scope::Backward, 6, NO_SHAPES),
            end(4),
        ];
        let records: Vec<_> = (0..).zip(events).map(|(time, event)| Record { time: RankTime(time), event }).collect();
        let assemble = |at_a_time: usize| {
            let mut assembler = Assembler::default();
            assembler.expect_device_work();
            assembler.learn_labels(&["", "layer", "linear", "mm"].map(String::from));
            for chunk in records.chunks(at_a_time) {
                assembler.host(7, chunk);
            }
            let contexts: Vec<_> = records.iter().map(|record| assembler.spans.context_at(7, record.time)).collect();
            (assembler.output.tables.spans.rows().collect::<Vec<_>>(), contexts)
        };
        let (rows, contexts) = assemble(records.len());
        assert_eq!(rows.len(), 7);
        assert!(rows[6].module.is_some(), "the backward operator has the module of its forward one");
        assert_eq!((rows, contexts), assemble(1));
    }
}
