//! Reads a rank's calls from its rows, and decides which of them finished.

use std::collections::{BTreeSet, HashMap};

use marey_format::internal::{Collective, NameId, Process, RankTime, Table, Tables, words};

use super::call::{Call, Channel, Route};
use super::dump::DumpEntry;

/// Finished calls further back than this are only counted.
const KEPT_CALLS: usize = 512;
/// Gloo's workers run several collectives at once, so this many may end before an earlier one.
const MOST_OVERTAKING: usize = KEPT_CALLS / 8;

pub(super) struct Launches {
    /// In the order of their launches: all that are unfinished, and the last of the others.
    pub calls: Vec<Call>,
    /// The highest sequence number that was launched on each channel.
    pub last_launched: HashMap<Channel, i64>,
}

/// How a call that failed looks in a record.
#[derive(Clone, Copy)]
pub(super) enum Failures {
    /// The last entry of a dump is retired all the same.
    RetiredLast,
    /// In a recording, a call on the host ends like any other. A step that ended shows that its calls succeeded, unless
    /// it is the one step that closing a recording with no marks has ended.
    EndOnHost { is_unmarked: bool },
    /// Another profiler's trace is of a job that ran.
    None,
}

pub(super) fn read_launches(process: &Process, tables: &Tables, failures: Failures) -> Launches {
    let names = &tables.names;
    let mut rows: Vec<Collective> = tables.collectives.rows().collect();
    rows.sort_by_key(|row| (row.launch_id, row.launch_ns.or(row.start_ns)));
    let last_launch = rows.iter().filter_map(|row| row.launch_ns).max();
    let groups_hiding_ends = groups_hiding_ends(&rows);

    let mut launches = Launches { calls: Vec::new(), last_launched: HashMap::new() };
    let mut later_ends = HashMap::<Channel, usize>::new();
    // The walk goes back in time, because later calls tell whether an earlier one finished.
    for (age, row) in rows.into_iter().rev().enumerate() {
        let entry = DumpEntry::parse(&row, names);
        let group = names.share(row.group_name.unwrap_or(words::EMPTY));
        let channel = Channel { group: group.clone(), route: route(&row) };
        launches.count(channel.clone(), row.sequence);
        launches.count(Channel { group, route: None }, entry.collective_seq_id);

        let backend = process.groups.get(&*channel.group).and_then(|group| group.backend.as_deref());
        let was_seen_to_end = row.duration_ns.is_some() || entry.has_ended();
        let later_ends = later_ends.entry(channel.clone()).or_default();
        // A channel works in order, so the end of a call before one that ended was only lost.
        let is_finished = was_seen_to_end || *later_ends > ends_that_may_overtake(&row, backend);
        *later_ends += usize::from(was_seen_to_end);

        let backend_hides_ends = row.source == Some(words::LAUNCH) || groups_hiding_ends.contains(&row.group_name);
        if (is_finished || backend_hides_ends) && age >= KEPT_CALLS {
            continue;
        }
        let may_have_failed = match failures {
            Failures::RetiredLast => entry.is_retired() && age == 0,
            Failures::EndOnHost { is_unmarked } => may_have_failed_on_host(&row, is_unmarked, last_launch),
            Failures::None => false,
        };
        launches.calls.push(Call {
            row,
            op: names.share(row.op),
            dtype: row.dtype.map(|dtype| names.share(dtype)),
            channel,
            is_finished,
            may_have_failed,
            backend_hides_ends,
            earlier_messages: entry.p2p_seq_id.max(0),
            op_id: entry.op_id,
            is_only_posted: row.op == words::RECV && is_only_posted(process, backend, &entry),
            place: entry.place(),
        });
    }
    launches.calls.reverse();
    launches
}

impl Launches {
    fn count(&mut self, channel: Channel, sequence: Option<i64>) {
        let Some(sequence) = sequence else { return };
        let last = self.last_launched.entry(channel).or_insert(sequence);
        *last = sequence.max(*last);
    }
}

fn route(row: &Collective) -> Option<Route> {
    match row.op {
        words::SEND | words::RECV => Some(Route { op: row.op, peer: row.peer, tag: row.tag }),
        _ => None,
    }
}

/// The groups in which no call was seen to end, although a step that used them did.
fn groups_hiding_ends(rows: &[Collective]) -> BTreeSet<Option<NameId>> {
    let timed: BTreeSet<_> = rows.iter().filter(|row| row.duration_ns.is_some()).map(|row| row.group_name).collect();
    let in_steps = rows.iter().filter(|row| row.step.is_some());
    in_steps.map(|row| row.group_name).filter(|group| !timed.contains(group)).collect()
}

/// How many later calls on its channel may end while this one is still under way.
fn ends_that_may_overtake(row: &Collective, backend: Option<&str>) -> usize {
    let is_gloo = backend.is_some_and(|backend| backend.contains("gloo"));
    if is_gloo && route(row).is_none() && row.step.is_none() { MOST_OVERTAKING } else { 0 }
}

fn may_have_failed_on_host(row: &Collective, is_unmarked: bool, last_launch: Option<RankTime>) -> bool {
    let (Some(start), Some(duration), None) = (row.start_ns, row.duration_ns, row.device) else { return false };
    row.step.is_none() || (is_unmarked && Some(start + duration) >= last_launch)
}

/// A dump has the frames of the call. A recording has the stacks of the stall, where a blocking receive is innermost.
fn is_only_posted(process: &Process, backend: Option<&str>, entry: &DumpEntry) -> bool {
    if entry.has_frame("irecv") {
        return !entry.has_frame("recv");
    }
    let Some(stall) = &process.stall else { return false };
    let is_in_receive = stall.stacks.iter().flat_map(|stack| &stack.frames).any(|frame| frame.starts_with("recv ("));
    // On a GPU the stream waits, wherever the host goes.
    backend == Some("gloo") && !stall.stacks.is_empty() && !is_in_receive
}
