//! The nested calls of a rank's host: Python's functions, and the annotations, modules and operators.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::ops::Range;

use marey_format::internal::{Nanos, RankTime};
use marey_graph::{Error, Frame, JobTime, ProcessDetail, ProcessIndex, StackIndex, length};
use rustc_hash::FxHashMap;

use super::host::on_own_clock;
use super::lookup::Scene;

/// Stacks come with their lengths and not their times, so they are asked for in this many slices of a step.
const SLICES: i64 = 2000;
/// PyTorch's functions around each `forward`, which would triple the depth of a model's stack.
const WRAPPERS: [&str; 3] = ["_call_impl", "_wrapped_call_impl", "decorate_context"];
const DEEPEST: usize = 100;

/// In a list of these, each comes after its caller, and in order of time.
pub(crate) struct HostCall<'a> {
    pub frame: Frame<'a>,
    pub depth: usize,
    pub time: Range<JobTime>,
}

/// Such as `load (data.py:12)`.
pub(crate) fn frame_in_words(frame: Frame<'_>) -> Cow<'_, str> {
    match frame {
        Frame { name, file: Some(file), line: Some(line) } => format!("{name} ({file}:{line})").into(),
        Frame { name, file: Some(file), line: None } => format!("{name} ({file})").into(),
        Frame { name, .. } => name.into(),
    }
}

/// Python's functions. There are none if the trace has no stacks.
pub(crate) fn python_calls<'a>(
    scene: &Scene<'a>,
    process: ProcessIndex,
    time: Range<JobTime>,
) -> Result<Vec<HostCall<'a>>, Error> {
    let detail = scene.job.process(process).load_detail()?;
    let own_time = on_own_clock(scene, process, time.start)..on_own_clock(scene, process, time.end);
    if detail.stacks_within(own_time.clone()).next().is_none() {
        return Ok(Vec::new());
    }
    let slice = Nanos((length(&own_time).0 / SLICES).max(1));
    let mut nester = Nester { longest_gap: slice + slice, ..Nester::default() };
    let mut stacks = BTreeMap::new();
    let mut slice_start = own_time.start;
    while slice_start < own_time.end {
        let slice_end = (slice_start + slice).min(own_time.end);
        let mut start = slice_start;
        for (stack, stands_for) in detail.stacks_within(slice_start..slice_end) {
            let end = (start + stands_for).min(own_time.end);
            let frames = stacks.entry(stack).or_insert_with(|| frames_worth_drawing(detail, stack));
            nester.add(frames, aligned(scene, process, start..end));
            start = end;
        }
        slice_start = slice_end;
    }
    Ok(nester.calls)
}

/// Outermost first.
pub(crate) fn frames_worth_drawing(detail: &ProcessDetail, stack: StackIndex) -> Vec<Frame<'_>> {
    let mut frames = detail.frames(stack);
    let is_wrapper = |frame: &Frame| frame.name.split('.').any(|part| WRAPPERS.contains(&part));
    frames.retain(|frame| !is_wrapper(frame) && !frame.file.is_some_and(|file| file.starts_with("marey/_record/")));
    // Modules are among the spans. Here they would keep the layers of a model from adding up.
    frames.retain(|frame| !frame.name.starts_with("nn.Module: "));
    frames.truncate(DEEPEST);
    // A sample has the line that was running, and that would cut one call into many.
    if detail.has_sampled_stacks() {
        for frame in &mut frames {
            frame.line = None;
        }
    }
    frames
}

/// Annotations, modules, the outermost operators, and their calls into CUDA or HIP.
pub(crate) fn span_calls<'a>(
    scene: &Scene<'a>,
    process: ProcessIndex,
    time: Range<JobTime>,
) -> Result<Vec<HostCall<'a>>, Error> {
    let detail = scene.job.process(process).load_detail()?;
    let mut nester = Nester::default();
    let mut frames = Vec::new();
    // Names are interned, so each is read once.
    let mut known = FxHashMap::default();
    for piece in detail.host_pieces(on_own_clock(scene, process, time.start)..on_own_clock(scene, process, time.end)) {
        let names = detail.spans_around(piece.time.start);
        let names = names.filter(|name| *known.entry(name.as_ptr()).or_insert_with(|| is_span_worth_drawing(name)));
        frames.clear();
        frames.extend(names.map(|name| Frame { name, file: None, line: None }));
        frames.reverse();
        frames.truncate(DEEPEST);
        nester.add(&frames, aligned(scene, process, piece.time));
    }
    Ok(nester.calls)
}

/// An import has Python's calls among its spans, and those have a stack of their own.
fn is_span_worth_drawing(name: &str) -> bool {
    !name.starts_with("ProfilerStep#") && !name.starts_with("<built-in ") && Frame::parse(name).file.is_none()
}

fn aligned(scene: &Scene, process: ProcessIndex, time: Range<RankTime>) -> Range<JobTime> {
    scene.job.align(process, time.start)..scene.job.align(process, time.end)
}

/// Makes calls of the stacks at successive times.
#[derive(Default)]
struct Nester<'a> {
    calls: Vec<HostCall<'a>>,
    /// The positions of the calls in the last stack, outermost first.
    open: Vec<usize>,
    /// A call goes on over a gap of up to this length.
    longest_gap: Nanos,
}

impl<'a> Nester<'a> {
    /// The frames are outermost first.
    fn add(&mut self, frames: &[Frame<'a>], mut time: Range<JobTime>) {
        if let Some(&outermost) = self.open.first() {
            let reached = self.calls[outermost].time.end;
            if time.start - reached > self.longest_gap {
                self.open.clear();
            }
            time.start = time.start.max(reached);
        }
        if time.is_empty() {
            return;
        }
        let shared =
            self.open.iter().zip(frames).take_while(|&(&call, frame)| self.calls[call].frame == *frame).count();
        self.open.truncate(shared);
        for &call in &self.open {
            self.calls[call].time.end = time.end;
        }
        for (depth, &frame) in frames.iter().enumerate().skip(shared) {
            self.open.push(self.calls.len());
            self.calls.push(HostCall { frame, depth, time: time.clone() });
        }
    }
}
