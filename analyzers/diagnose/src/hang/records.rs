//! What one rank's own record says: what it launched, what finished, and whether it lives.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;

use marey_format::internal::{
    Collective, NameId, Nanos, Process, RankTime, Recording, Severity, Table, Tables, Warnings,
    is_communication_kernel, words,
};
use marey_format::{Error, Trace};
use marey_graph::median;
use rayon::prelude::*;
use serde::Deserialize;

const DUMP: &str = "flight_recorder";
/// Finished calls further back only count.
const KEPT_CALLS: usize = 512;
/// A `world_size` may hold anything.
const MAX_RANKS: i32 = 1 << 20;

pub(super) struct Job<'a> {
    pub records: BTreeMap<i32, Record<'a>>,
    pub unrecorded: BTreeSet<i32>,
    /// For each group that lists none, the ranks that are known to be in it.
    users: BTreeMap<Arc<str>, Vec<i32>>,
}

pub(super) struct Record<'a> {
    pub process: &'a Process,
    pub life: Life,
    /// In the order of their launch: all that are unfinished, and the last others.
    pub calls: Vec<Call>,
    /// The highest sequence number launched.
    pub launched: HashMap<Channel, i64>,
    slots: HashMap<(Channel, i64), usize>,
    /// Others finished what it had not launched, so it went on after this record was made.
    pub is_outdated: bool,
    /// Rows may be missing.
    pub has_gaps: bool,
    pub has_kernels: bool,
    /// The first unfinished work of its device, unless that waits for other ranks.
    pub stuck_kernel: Option<String>,
    pub last_mark: Option<RankTime>,
    pub usual_step: Option<Nanos>,
    pub last_act: Option<String>,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Life {
    Alive,
    Closed,
    /// It ended without closing its recording.
    Gone,
    Dumped,
    /// Another profiler's trace, which has no heartbeat.
    Imported,
}

/// What sequence numbers count in: a group's collectives, or its messages of one direction, peer and tag.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) struct Channel {
    pub group: Arc<str>,
    pub messages: Option<(NameId, Option<i32>, Option<i64>)>,
}

pub(super) struct Call {
    /// Of its names, only the format's own words mean anything here.
    pub row: Collective,
    pub op: Arc<str>,
    pub dtype: Option<Arc<str>>,
    pub channel: Channel,
    pub is_finished: bool,
    /// On the host, a call that times out or loses its peer ends like one that succeeds.
    pub may_have_failed: bool,
    /// Its backend shows no ends, so it is unfinished only if somebody has not called it.
    pub is_blind: bool,
    /// In a dump, how many messages its rank had passed in the group by then.
    pub earlier_messages: i64,
    /// In a dump, what the rank's entry in `last_sequences` became with this call, unless that is `sequence`.
    pub op_id: Option<i64>,
    /// A receive that returned at once, so its rank may not be waiting for it.
    pub is_only_posted: bool,
    /// The line of the job's own code that made it.
    pub place: Option<String>,
}

/// What a Flight Recorder dump adds to a row.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Arguments {
    state: String,
    p2p_seq_id: i64,
    op_id: Option<i64>,
    collective_seq_id: Option<i64>,
    frames: Vec<Frame>,
}

#[derive(Deserialize)]
struct Frame {
    name: Option<String>,
    filename: Option<String>,
    line: Option<i64>,
}

impl<'a> Job<'a> {
    pub(super) fn read(trace: &'a Trace, warnings: &mut Warnings) -> Result<Self, Error> {
        // A rank's last recording is the one that can hold a hang.
        let last: BTreeMap<_, _> =
            trace.processes().iter().enumerate().map(|(at, process)| (process.rank, at)).collect();
        let read = |(rank, at): (i32, usize)| {
            let recording = trace.read(at)?;
            Ok((rank, Record::of(&trace.processes()[at], &recording), recording.damage))
        };
        let mut records = BTreeMap::new();
        for (rank, record, damage) in last.into_par_iter().map(read).collect::<Result<Vec<_>, Error>>()? {
            warnings.extend(damage);
            records.insert(rank, record);
        }
        let processes = || records.values().map(|record| record.process);
        let world = processes().filter_map(|process| process.world_size).max().unwrap_or(0).min(MAX_RANKS);
        let listed = processes().flat_map(|process| process.groups.values()).flat_map(|group| &*group.ranks);
        let unrecorded = (0..world).chain(listed.copied()).filter(|rank| !records.contains_key(rank)).collect();
        let mut users = BTreeMap::<_, Vec<_>>::new();
        for (&rank, record) in &records {
            let groups: BTreeSet<_> = record.launched.keys().map(|channel| channel.group.clone()).collect();
            groups.into_iter().for_each(|group| users.entry(group).or_default().push(rank));
        }
        let is_world = |name: &str| {
            let mut described = processes().filter_map(|process| process.groups.get(name));
            described.any(|group| group.description.as_deref() == Some("default_pg"))
        };
        for (_, ranks) in users.iter_mut().filter(|(name, _)| is_world(name)) {
            *ranks = (0..=records.keys().next_back().map_or(0, |&last| last.min(MAX_RANKS))).collect();
        }
        let mut job = Self { records, unrecorded, users };
        job.find_outdated();
        Ok(job)
    }

    /// Groups of different ranks may share a name, so each rank has its own say.
    pub(super) fn members(&self, record: &Record<'a>, group: &str) -> &[i32] {
        let listed = record.process.groups.get(group).map(|group| &*group.ranks).filter(|ranks| !ranks.is_empty());
        listed.or(self.users.get(group).map(Vec::as_slice)).unwrap_or_default()
    }

    fn find_outdated(&mut self) {
        let mut finished = HashMap::new();
        let key = |record, channel: &Channel| (channel.clone(), self.members(record, &channel.group).first().copied());
        for record in self.records.values() {
            for call in record.calls.iter().filter(|call| call.is_finished && !call.may_have_failed && call.needs_all())
            {
                let highest = finished.entry(key(record, &call.channel)).or_insert(None);
                *highest = call.row.sequence.max(*highest);
            }
        }
        // The journal of a rank that was killed always lacks its last moments.
        let is_outdated = |record| {
            let Record { life, launched, .. } = record as &Record;
            matches!(life, Life::Dumped | Life::Closed)
                && launched.iter().any(|(channel, &last)| finished.get(&key(record, channel)) > Some(&Some(last)))
        };
        let verdicts: Vec<_> = self.records.values().map(is_outdated).collect();
        self.records.values_mut().zip(verdicts).for_each(|(record, verdict)| record.is_outdated = verdict);
    }
}

impl<'a> Record<'a> {
    fn of(process: &'a Process, Recording { tables, damage, .. }: &Recording) -> Self {
        let life = match &process.source {
            // An export of a dump keeps only the version.
            Some(source) if source.format == DUMP || process.versions.contains_key(DUMP) => Life::Dumped,
            Some(_) => Life::Imported,
            None if process.was_killed() => Life::Gone,
            None if process.closed => Life::Closed,
            None => Life::Alive,
        };
        let (calls, launched) = calls(process, tables, life);
        let slot = |(at, call): (usize, &Call)| Some(((call.channel.clone(), call.row.sequence?), at));
        // Closing may end a step, however long the job had stood still.
        let marks = tables
            .steps
            .rows()
            .map(|it| it.start_ns + it.duration_ns.filter(|_| life != Life::Closed).unwrap_or_default());
        Self {
            process,
            life,
            slots: calls.iter().enumerate().filter_map(slot).collect(),
            launched,
            is_outdated: false,
            has_gaps: process.warning_kinds().any(|kind| kind.severity() == Severity::DataLoss)
                || (life != Life::Gone && !damage.is_empty()),
            has_kernels: !tables.kernels.is_empty(),
            stuck_kernel: stuck_kernel(tables),
            last_mark: marks.max().or(process.started_ns),
            usual_step: median(tables.steps.duration_ns.iter().flatten()),
            last_act: last_act(tables, calls.last()),
            calls,
        }
    }

    /// PyTorch dumps each backend apart, and Gloo's unless asked for another. A dump of Gloo's groups that lacks the
    /// default group is of a job that mostly runs on something else.
    pub(super) fn lacks_main_backend(&self) -> bool {
        let groups = &self.process.groups;
        let has_gloo = groups.values().any(|group| group.backend.as_deref() == Some("gloo"));
        let is_described = groups.values().any(|group| group.description.as_deref().is_some_and(|it| !it.is_empty()));
        let has_default = groups.values().any(|group| group.description.as_deref() == Some("default_pg"));
        self.life == Life::Dumped && has_gloo && is_described && !has_default
    }

    /// Its place in `calls`.
    pub(super) fn find(&self, channel: &Channel, sequence: i64) -> Option<usize> {
        self.slots.get(&(channel.clone(), sequence)).copied()
    }
}

impl Call {
    /// Whether no member can finish it before all have begun it.
    pub(super) fn needs_all(&self) -> bool {
        matches!(self.row.op, words::ALL_REDUCE | words::ALL_GATHER | words::REDUCE_SCATTER | words::BARRIER)
    }

    pub(super) fn is_message(&self) -> bool {
        self.channel.messages.is_some()
    }

    pub(super) fn launch(&self) -> Option<RankTime> {
        self.row.launch_ns.or(self.row.start_ns)
    }

    pub(super) fn end(&self) -> Option<RankTime> {
        Some(self.row.start_ns? + self.row.duration_ns?)
    }

    /// Such as `all_reduce 12 of group 0` or `recv from rank 3`.
    pub(super) fn describe(&self) -> String {
        let Self { op, channel: Channel { group, .. }, .. } = self;
        let number = self.row.sequence.map_or(String::new(), |sequence| format!(" {sequence}"));
        match (self.row.op, self.row.peer) {
            (words::SEND, Some(peer)) => format!("send to rank {peer}"),
            (words::RECV, Some(peer)) => format!("recv from rank {peer}"),
            _ if group.is_empty() => format!("{op}{number}"),
            _ => format!("{op}{number} of group {group}"),
        }
    }
}

fn calls(process: &Process, tables: &Tables, life: Life) -> (Vec<Call>, HashMap<Channel, i64>) {
    let names = &tables.names;
    let mut rows: Vec<_> = tables.collectives.rows().collect();
    rows.sort_by_key(|row| (row.launch_id, row.launch_ns.or(row.start_ns)));
    let last_launch = rows.iter().filter_map(|row| row.launch_ns).max();
    // Otherwise, a step that ended shows that its calls succeeded.
    let is_unmarked = life == Life::Closed && tables.steps.len() == 1;
    let timed_groups: BTreeSet<_> = rows.iter().filter(|it| it.duration_ns.is_some()).map(|it| it.group_name).collect();
    let stepped_past = |row: &Collective| row.step.is_some() && !timed_groups.contains(&row.group_name);
    let blind_groups: BTreeSet<_> = rows.iter().filter(|row| stepped_past(row)).map(|row| row.group_name).collect();

    let (mut calls, mut launched, mut overtaken) = (Vec::new(), HashMap::new(), HashMap::new());
    for (age, row) in rows.into_iter().rev().enumerate() {
        let arguments: Arguments =
            row.args.and_then(|args| serde_json::from_str(&names[args]).ok()).unwrap_or_default();
        let group = names.share(row.group_name.unwrap_or(words::EMPTY));
        let messages = matches!(row.op, words::SEND | words::RECV).then_some((row.op, row.peer, row.tag));
        let channel = Channel { group: group.clone(), messages };
        let counts =
            [(channel.clone(), row.sequence), (Channel { group, messages: None }, arguments.collective_seq_id)];
        for (channel, count) in counts.into_iter().filter_map(|(channel, count)| Some((channel, count?))) {
            launched.entry(channel).and_modify(|last| *last = count.max(*last)).or_insert(count);
        }
        let was_seen_to_end = row.duration_ns.is_some() || matches!(&*arguments.state, "completed" | "retired");
        // A channel works in order, so an end before a later one was only lost. Gloo's workers may pass each other.
        let backend = process.groups.get(&*channel.group).and_then(|group| group.backend.as_deref());
        let may_be_passed = messages.is_none() && row.step.is_none() && backend.is_some_and(|it| it.contains("gloo"));
        let later_ends = overtaken.entry(channel.clone()).or_insert(0);
        let is_finished = was_seen_to_end || *later_ends > if may_be_passed { KEPT_CALLS / 8 } else { 0 };
        *later_ends += usize::from(was_seen_to_end);
        let is_blind = blind_groups.contains(&row.group_name);
        if (is_finished || is_blind) && age >= KEPT_CALLS {
            continue;
        }
        let end = row.start_ns.zip(row.duration_ns).map(|(start, duration)| start + duration);
        let may_have_failed = match life {
            Life::Dumped => arguments.state == "retired" && age == 0,
            Life::Imported => false,
            _ => row.device.is_none() && end.is_some() && (row.step.is_none() || (is_unmarked && end >= last_launch)),
        };
        calls.push(Call {
            row,
            op: names.share(row.op),
            dtype: row.dtype.map(|dtype| names.share(dtype)),
            channel,
            is_finished,
            may_have_failed,
            is_blind,
            earlier_messages: arguments.p2p_seq_id.max(0),
            op_id: arguments.op_id,
            is_only_posted: row.op == words::RECV && is_only_posted(process, backend, &arguments.frames),
            place: place(&arguments.frames),
        });
    }
    calls.reverse();
    (calls, launched)
}

/// A dump has the frames of the call. A recording has the stacks of the stall, where a blocking receive is innermost.
fn is_only_posted(process: &Process, backend: Option<&str>, frames: &[Frame]) -> bool {
    let has_frame = |name| frames.iter().any(|frame| frame.name.as_deref() == Some(name));
    if has_frame("irecv") {
        return !has_frame("recv");
    }
    let stacks = process.stall.as_ref().map_or(&[][..], |stall| &stall.stacks);
    let is_in_receive = stacks.iter().flat_map(|stack| &stack.frames).any(|frame| frame.starts_with("recv ("));
    // On a GPU the stream waits, wherever the host goes.
    backend == Some("gloo") && !stacks.is_empty() && !is_in_receive
}

/// The innermost frame of Python that is not PyTorch's own.
fn place(frames: &[Frame]) -> Option<String> {
    let is_python = |frame: &&Frame| frame.filename.as_deref().is_some_and(|file| file.ends_with(".py"));
    let is_the_jobs = |frame: &&Frame| frame.filename.as_deref().is_some_and(|file| !file.contains("torch/"));
    let frame = frames.iter().filter(is_python).find(is_the_jobs).or(frames.iter().find(is_python))?;
    let file = frame.filename.as_deref()?.rsplit('/').next()?;
    Some(format!("{} at {file}:{}", frame.name.as_deref().unwrap_or("?"), frame.line?))
}

/// Work queued behind a collective is unfinished too, so only the first that was launched counts.
fn stuck_kernel(tables: &Tables) -> Option<String> {
    let (kernels, names) = (&tables.kernels, &tables.names);
    let last_finished = kernels.rows().filter(|it| it.duration_ns.is_some()).map(|it| (it.stream, it.correlation));
    let mut finished = BTreeMap::new();
    for (stream, correlation) in last_finished {
        finished.entry(stream).and_modify(|last| *last = correlation.max(*last)).or_insert(correlation);
    }
    // A stream that went on only lost that record.
    let unfinished = || {
        kernels.rows().filter(|it| {
            it.duration_ns.is_none() && finished.get(&it.stream).is_none_or(|&last| last <= it.correlation)
        })
    };
    let first = unfinished().min_by_key(|kernel| (kernel.correlation, kernel.start_ns.is_none()))?;
    // The kernels of one graph launch have no known order.
    let launched_with_it: BTreeSet<_> =
        unfinished().filter(|it| it.correlation == first.correlation).map(|it| it.name).collect();
    (!launched_with_it.iter().any(|&name| is_communication_kernel(&names[name]))).then(|| {
        let operator = first.operator.map_or(String::new(), |operator| format!(" of {}", &names[operator]));
        format!("{}{operator}", names[first.name].chars().take(120).collect::<String>())
    })
}

/// Journals hold a span only once it has ended.
fn last_act(tables: &Tables, last_call: Option<&Call>) -> Option<String> {
    let is_work = |kind| !matches!(kind, words::API | words::OVERHEAD | words::GC);
    let spans = tables.spans.rows().filter(|span| is_work(span.kind));
    let (open, ended): (Vec<_>, Vec<_>) = spans.partition(|span| span.duration_ns.is_none());
    let within =
        open.iter().max_by_key(|span| span.start_ns).map(|span| format!("was in {}", &tables.names[span.name]));
    let span = ended.iter().max_by_key(|span| span.start_ns + span.duration_ns.unwrap_or_default()).map(|span| {
        let module = span.module.filter(|&module| module != span.name);
        let module = module.map_or(String::new(), |module| format!(" in {}", &tables.names[module]));
        format!("last finished {}{module}", &tables.names[span.name])
    });
    let call = last_call.map(|call| {
        let place = call.place.as_ref().map_or(String::new(), |place| format!(", from {place}"));
        format!("last called {}{place}", call.describe())
    });
    let step = tables.steps.step.iter().flatten().max().map(|step| format!("had ended step {step}"));
    let facts: Vec<_> = [step, call, within.or(span)].into_iter().flatten().collect();
    (!facts.is_empty()).then(|| facts.join("; "))
}
