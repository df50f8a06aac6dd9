//! The dialect of JAX's profiler. Its events have no categories, and are told apart by their process and arguments.
//!
//! On a CPU, XLA's threads run the compiled operations as a GPU would, apart from the thread that asked for them. So
//! they become kernels, with a stream for each thread.

use marey_format::internal::{Kernel, Nanos, RankTime, Span, Step, words};
use rustc_hash::{FxHashMap, FxHashSet};

use super::event::Event;
use crate::json::decimal::{integer, nanos_of_micros};
use crate::json::scan::unquoted;
use crate::json::text::decode;
use crate::readers::communication::carried_by;
use crate::stage::{Call, CaptureId, Role, Stage, UNTIMED};

/// The span in which a compiled program is handed to a device.
const LAUNCH: &str = "ExecuteHelperOnSingleDevice";
const WAIT: &str = "block_until_ready";
/// Rows for the waits get this name, by which analyses know a wait for the device.
const WAIT_AS_CALL: &str = "DeviceSynchronize (block_until_ready)";
/// The correlation ids of launches on a CPU count from here, apart from CUPTI's.
const FIRST_CORRELATION: i64 = 1 << 40;

#[derive(Default)]
pub(super) struct Jax {
    is_seen: bool,
    /// The index of each GPU, by the id of the process that stands for it.
    gpus: FxHashMap<i64, i32>,
    /// The process and thread ids of the GPUs' streams. Their other lines only sum those up.
    streams: FxHashSet<(i64, i64)>,
    /// The launches of programs, and the operations that ran on a CPU with the id of their program's run.
    launches: Vec<Span>,
    operations: Vec<(Option<i64>, Kernel)>,
}

impl Jax {
    /// Processes are named before any event, so this is known in time.
    #[inline]
    pub(super) fn is_seen(&self) -> bool {
        self.is_seen
    }

    /// Whether [`Self::note_metadata`] may take anything from this event.
    pub(super) fn may_learn_from(event: &Event) -> bool {
        event.arg("name").map(unquoted).is_some_and(|name| name.starts_with(b"/") || name.starts_with(b"Stream"))
    }

    pub(super) fn note_metadata(&mut self, event: &Event) {
        let (Some(process), Some(name)) = (integer(event.process), event.arg("name").map(unquoted)) else { return };
        match unquoted(event.name) {
            b"process_name" if name.starts_with(b"/host:") => self.is_seen = true,
            b"process_name" if name.starts_with(b"/device:") => {
                self.is_seen = true;
                let index = name.split(|&byte| byte == b':' || byte == b' ').nth(2).and_then(integer);
                self.gpus.insert(process, index.and_then(|index| index.try_into().ok()).unwrap_or(0));
            }
            b"thread_name" if name.starts_with(b"Stream") => {
                self.streams.extend(integer(event.thread).map(|thread| (process, thread)));
            }
            _ => {}
        }
    }

    pub(super) fn add(&mut self, event: &Event, stage: &mut Stage, capture: CaptureId) {
        let duration = nanos_of_micros(event.duration).filter(|&duration| duration >= 0).map(Nanos);
        let (Some(start_ns), Some(_)) = (nanos_of_micros(event.time).map(RankTime), duration) else {
            return stage.capture(capture).count(UNTIMED, 1);
        };
        let (process, thread) = (integer(event.process).unwrap_or(0), integer(event.thread));
        let number = |key| event.arg(key).and_then(integer);
        let text = decode(unquoted(event.name)).text;
        let as_kernel = |stage: &mut Stage, device| Kernel {
            start_ns: Some(start_ns),
            duration_ns: duration,
            device,
            stream: thread,
            name: stage.texts.intern(&text),
            kind: if text.starts_with("Memcpy") { words::MEMCPY } else { words::KERNEL },
            correlation: number("correlation_id"),
            ..Kernel::default()
        };
        if let Some(&gpu) = self.gpus.get(&process) {
            if thread.is_some_and(|thread| self.streams.contains(&(process, thread))) {
                let kernel = as_kernel(stage, Some(gpu));
                stage.kernel(capture, kernel, carried_by(&text).map(Call::new));
            }
        } else if event.arg("hlo_op").is_some() && number("correlation_id").is_none() && self.gpus.is_empty() {
            let device = number("device_ordinal").and_then(|index| index.try_into().ok()).or(Some(0));
            self.operations.push((number("run_id"), as_kernel(stage, device)));
        } else if let Some(step) = number("step_num") {
            let detail = Some(words::FULL);
            let row = Step { step: Some(step), start_ns, duration_ns: duration, thread, detail, ..Step::default() };
            stage.capture(capture).add_step(row);
        } else {
            let correlation = number("correlation_id");
            let row = Span { start_ns, duration_ns: duration, thread, correlation, ..Span::default() };
            self.add_span(row, &text, stage, capture);
        }
    }

    fn add_span(&mut self, mut row: Span, text: &str, stage: &mut Stage, capture: CaptureId) {
        let mut add = |kind, name: &str, role| {
            let name = stage.texts.intern(name);
            stage.span(capture, Span { kind, name, ..row }, role);
        };
        if let Some(frame) = text.strip_prefix('$') {
            add(words::PYTHON, &frame_as_in_torch(frame), Role::Plain);
            if frame.ends_with(WAIT) {
                add(words::API, WAIT_AS_CALL, Role::Plain);
            }
        } else if row.correlation.is_some() {
            add(words::API, text, Role::Launch);
        } else if text.ends_with(LAUNCH) && self.gpus.is_empty() {
            row.name = stage.texts.intern("LaunchKernel (a compiled program)");
            self.launches.push(Span { kind: words::API, ..row });
        } else if text.starts_with("PjitFunction(") {
            add(words::OPERATOR, text, Role::Plain);
        } else if text.contains("::") || text.starts_with("end: ") {
            add(words::OTHER, text, Role::Plain);
        } else {
            add(words::ANNOTATION, text, Role::Plain);
        }
    }

    /// Nothing says which launch a run on a CPU came from. A device runs its programs in the order of their launches.
    pub(super) fn finish(mut self, stage: &mut Stage, capture: CaptureId) {
        self.launches.sort_by_key(|launch| launch.start_ns);
        self.operations.sort_by_key(|(_, operation)| operation.start_ns);
        let run_count =
            self.operations.iter().map(|(run, operation)| (run, operation.device)).collect::<FxHashSet<_>>().len();
        let has_run_for_each = run_count == self.launches.len();
        let mut launch_of_run = FxHashMap::default();
        for (run, operation) in self.operations {
            let earlier = self.launches.partition_point(|launch| Some(launch.start_ns) <= operation.start_ns);
            // Some programs have no operations, and the latest launch is then the best guess.
            let launch = if has_run_for_each { Some(launch_of_run.len()) } else { earlier.checked_sub(1) };
            let launch = *launch_of_run.entry((run, operation.device)).or_insert(launch);
            let correlation = launch.map(|launch| FIRST_CORRELATION + launch as i64);
            stage.kernel(capture, Kernel { correlation, ..operation }, None);
        }
        for (correlation, launch) in (FIRST_CORRELATION..).zip(self.launches) {
            stage.span(capture, Span { correlation: Some(correlation), ..launch }, Role::Launch);
        }
    }
}

/// `train.py:5 load` becomes `train.py(5): load`. A function that is written in C has no line, and stays as it is.
fn frame_as_in_torch(frame: &str) -> String {
    let with_line = || {
        let (place, function) = frame.rsplit_once(' ')?;
        let (file, line) = place.rsplit_once(':')?;
        Some(format!("{file}({line}): {function}"))
    };
    with_line().unwrap_or_else(|| frame.to_owned())
}
