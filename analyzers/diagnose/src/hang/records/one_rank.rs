//! The record of one rank.

use std::collections::{BTreeMap, HashMap};

use marey_format::internal::{
    Kernel, Nanos, Process, RankTime, Recording, Severity, Span, Table, Tables, is_communication_kernel, words,
};
use marey_graph::median;

use super::call::{Call, CallIndex, Channel};
use super::launches::{Failures, Launches, read_launches};

/// How PyTorch describes the group that holds every rank.
pub(super) const DEFAULT_GROUP: &str = "default_pg";
const DUMP_FORMAT: &str = "flight_recorder";
const LONGEST_KERNEL_NAME: usize = 120;

pub(crate) struct Record<'a> {
    pub process: &'a Process,
    pub life: Life,
    calls: Vec<Call>,
    by_sequence: HashMap<(Channel, i64), CallIndex>,
    /// The highest sequence number that was launched on each channel.
    pub last_launched: HashMap<Channel, i64>,
    /// Others finished what this rank had not launched, so the rank went on after the record was made.
    pub is_outdated: bool,
    pub may_lack_rows: bool,
    pub has_kernels: bool,
    /// The first unfinished kernel of the rank's device, unless that kernel waits for other ranks.
    pub stuck_kernel: Option<String>,
    /// When the last step ended, or else when the recording began.
    pub last_mark: Option<RankTime>,
    pub usual_step: Option<Nanos>,
    /// What the rank was last seen to do, in words.
    pub last_activity: Option<String>,
}

/// What is known of whether the rank's process still runs.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Life {
    Alive,
    Closed,
    /// The process ended without closing its recording.
    Killed,
    /// The record is a Flight Recorder dump.
    Dumped,
    /// The record is another profiler's trace, which has no heartbeat.
    Imported,
}

impl<'a> Record<'a> {
    pub(super) fn new(process: &'a Process, recording: &Recording) -> Self {
        let tables = &recording.tables;
        let life = life(process);
        let failures = match life {
            Life::Dumped => Failures::RetiredLast,
            Life::Imported => Failures::None,
            Life::Closed => Failures::EndOnHost { is_unmarked: tables.steps.len() == 1 },
            Life::Alive | Life::Killed => Failures::EndOnHost { is_unmarked: false },
        };
        let Launches { calls, last_launched } = read_launches(process, tables, failures);
        let mut by_sequence = HashMap::new();
        for (index, call) in calls.iter().enumerate() {
            if let Some(sequence) = call.row.sequence {
                by_sequence.insert((call.channel.clone(), sequence), CallIndex(index));
            }
        }
        let lost_rows = process.warning_kinds().any(|kind| kind.severity() == Severity::DataLoss);
        Self {
            process,
            life,
            by_sequence,
            last_launched,
            is_outdated: false,
            may_lack_rows: lost_rows || (life != Life::Killed && !recording.damage.is_empty()),
            has_kernels: !tables.kernels.is_empty(),
            stuck_kernel: stuck_kernel(tables),
            last_mark: last_mark(tables, life).or(process.started_ns),
            usual_step: median(tables.steps.duration_ns.iter().flatten()),
            last_activity: last_activity(tables, calls.last()),
            calls,
        }
    }

    pub(crate) fn rank(&self) -> i32 {
        self.process.rank
    }

    /// Whether the record is a dump or another profiler's trace.
    pub(crate) fn is_foreign(&self) -> bool {
        self.process.source.is_some()
    }

    /// In the order of their launches: all that are unfinished, and the last of the others.
    pub(crate) fn calls(&self) -> &[Call] {
        &self.calls
    }

    pub(crate) fn indexed_calls(&self) -> impl Iterator<Item = (CallIndex, &Call)> {
        self.calls.iter().enumerate().map(|(index, call)| (CallIndex(index), call))
    }

    pub(crate) fn call(&self, index: CallIndex) -> &Call {
        &self.calls[index.0]
    }

    pub(crate) fn find_call(&self, channel: &Channel, sequence: i64) -> Option<CallIndex> {
        self.by_sequence.get(&(channel.clone(), sequence)).copied()
    }

    /// PyTorch dumps each backend apart, and Gloo's unless asked for another. A dump of Gloo's groups that lacks the
    /// default group is of a job that mostly runs on something else.
    pub(crate) fn lacks_main_backend(&self) -> bool {
        let groups = &self.process.groups;
        let descriptions = || groups.values().filter_map(|group| group.description.as_deref());
        let has_gloo = groups.values().any(|group| group.backend.as_deref() == Some("gloo"));
        let is_described = descriptions().any(|description| !description.is_empty());
        let has_default = descriptions().any(|description| description == DEFAULT_GROUP);
        self.life == Life::Dumped && has_gloo && is_described && !has_default
    }
}

fn life(process: &Process) -> Life {
    match &process.source {
        // An export of a dump keeps only the version.
        Some(source) if source.format == DUMP_FORMAT || process.versions.contains_key(DUMP_FORMAT) => Life::Dumped,
        Some(_) => Life::Imported,
        None if process.was_killed() => Life::Killed,
        None if process.closed => Life::Closed,
        None => Life::Alive,
    }
}

fn last_mark(tables: &Tables, life: Life) -> Option<RankTime> {
    let steps = tables.steps.rows();
    if life == Life::Closed {
        // Closing may end a step, however long the job had stood still.
        return steps.map(|step| step.start_ns).max();
    }
    steps.map(|step| step.start_ns + step.duration_ns.unwrap_or_default()).max()
}

/// Kernels that are queued behind a collective are unfinished too, so only the first that was launched counts.
fn stuck_kernel(tables: &Tables) -> Option<String> {
    let names = &tables.names;
    let unfinished = unfinished_kernels(tables);
    let first = unfinished.iter().min_by_key(|kernel| (kernel.correlation, kernel.start_ns.is_none()))?;
    // The kernels of one graph launch have no known order, so any of them may be the first.
    let mut launched_with_it = unfinished.iter().filter(|kernel| kernel.correlation == first.correlation);
    if launched_with_it.any(|kernel| is_communication_kernel(&names[kernel.name])) {
        return None;
    }
    let name: String = names[first.name].chars().take(LONGEST_KERNEL_NAME).collect();
    match first.operator {
        Some(operator) => Some(format!("{name} of {}", &names[operator])),
        None => Some(name),
    }
}

/// A kernel with no end on a stream that went on has only lost its record, and is left out.
fn unfinished_kernels(tables: &Tables) -> Vec<Kernel> {
    let mut last_finished = BTreeMap::new();
    let mut unfinished = Vec::new();
    for kernel in tables.kernels.rows() {
        if kernel.duration_ns.is_some() {
            let last = last_finished.entry(kernel.stream).or_insert(kernel.correlation);
            *last = kernel.correlation.max(*last);
        } else {
            unfinished.push(kernel);
        }
    }
    unfinished.retain(|kernel| last_finished.get(&kernel.stream).is_none_or(|&last| last <= kernel.correlation));
    unfinished
}

/// Such as `had ended step 4; last called barrier 9 of group 0; was in aten::mm`.
fn last_activity(tables: &Tables, last_call: Option<&Call>) -> Option<String> {
    let mut facts = Vec::new();
    if let Some(step) = tables.steps.step.iter().flatten().max() {
        facts.push(format!("had ended step {step}"));
    }
    if let Some(call) = last_call {
        let place = call.place.as_ref().map_or(String::new(), |place| format!(", from {place}"));
        facts.push(format!("last called {}{place}", call.describe()));
    }
    facts.extend(last_span(tables));
    if facts.is_empty() { None } else { Some(facts.join("; ")) }
}

/// The innermost span that was still open, or else the last that ended. Journals hold a span only once it has ended.
fn last_span(tables: &Tables) -> Option<String> {
    let names = &tables.names;
    let is_the_jobs = |span: &Span| !matches!(span.kind, words::API | words::OVERHEAD | words::GC);
    let spans = || tables.spans.rows().filter(is_the_jobs);
    if let Some(open) = spans().filter(|span| span.duration_ns.is_none()).max_by_key(|span| span.start_ns) {
        return Some(format!("was in {}", &names[open.name]));
    }
    let last = spans().max_by_key(|span| span.start_ns + span.duration_ns.unwrap_or_default())?;
    match last.module {
        Some(module) if module != last.name => {
            Some(format!("last finished {} in {}", &names[last.name], &names[module]))
        }
        _ => Some(format!("last finished {}", &names[last.name])),
    }
}
