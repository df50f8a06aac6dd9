//! Each unfinished communication, with where every member of it stands.

use std::collections::{BTreeMap, BTreeSet, HashSet};

use marey_format::internal::words;

use super::records::{Call, Channel, Job, Life, Record};

pub(super) struct Waits<'a> {
    pub all: Vec<Wait<'a>>,
    /// By rank, in the order of launch: the place of its call, and of the wait in `all`.
    pub queues: BTreeMap<i32, Vec<(usize, usize)>>,
    /// Ranks whose own part others have got past, with the first such wait.
    pub left_behind: BTreeMap<i32, usize>,
}

pub(super) struct Wait<'a> {
    /// That of the first rank in `waiting`.
    pub call: &'a Call,
    pub waiting: Vec<Caller<'a>>,
    pub absent: Vec<i32>,
    /// Those of `absent` whose dumps leave open that they have finished it.
    pub maybe_finished: Vec<i32>,
    pub finished: Vec<i32>,
    /// They left no record, or one that is out of date.
    pub unknown: Vec<i32>,
    /// If the members called different things: those outside the largest party, or all if there is none.
    pub odd: Vec<i32>,
}

#[derive(Clone, Copy)]
pub(super) struct Caller<'a> {
    pub rank: i32,
    pub at: usize,
    pub call: &'a Call,
}

enum Standing {
    /// With the place of its call.
    Called(usize),
    Finished,
    Absent,
    AbsentOrFinished,
}

impl<'a> Waits<'a> {
    pub(super) fn of(job: &'a Job) -> Self {
        let (mut all, mut seen) = (Vec::new(), HashSet::new());
        for (&rank, record) in job.records.iter().filter(|(_, record)| !record.is_outdated) {
            for (at, call) in record.calls.iter().enumerate() {
                if (call.is_finished && !call.may_have_failed) || seen.contains(&(rank, at)) {
                    continue;
                }
                let mut wait = Wait::around(job, record, Caller { rank, at, call });
                seen.extend(wait.waiting.iter().map(|caller| (caller.rank, caller.at)));
                if wait.settle() {
                    all.push(wait);
                }
            }
        }
        let mut queues = BTreeMap::<_, Vec<_>>::new();
        for (index, wait) in all.iter().enumerate() {
            wait.waiting.iter().for_each(|caller| queues.entry(caller.rank).or_default().push((caller.at, index)));
        }
        queues.values_mut().for_each(|queue| queue.sort_unstable());
        let mut waits = Self { all, queues, left_behind: BTreeMap::new() };
        waits.left_behind = waits.queues.keys().filter_map(|&rank| Some((rank, waits.overtaken(job, rank)?))).collect();
        waits
    }

    pub(super) fn of_rank(&self, rank: i32) -> impl Iterator<Item = &Wait<'a>> + Clone {
        self.queues.get(&rank).into_iter().flatten().map(|&(_, index)| &self.all[index])
    }

    /// A rank that dies in a collective may leave some of the others in it. So it takes more to single one out: that
    /// all the others finished, or that another finished two. A recording's ends may just be held back by CUPTI.
    fn overtaken(&self, job: &Job, rank: i32) -> Option<usize> {
        // Aborting a communicator ends all its work, so only a rank that still waits is a witness.
        let is_witness = |rank: &i32| self.queues.contains_key(rank);
        let (mut first_by_group, mut has_waited) = (BTreeMap::new(), false);
        for &(_, index) in self.queues[&rank].iter().filter(|_| job.records[&rank].life == Life::Dumped) {
            let wait = &self.all[index];
            // An all-to-all can do without a rank that has nothing to exchange, which may be waiting elsewhere.
            let needs_it = wait.call.needs_all() || (wait.call.row.op == words::ALL_TO_ALL && !has_waited);
            has_waited |= wait.finished.is_empty();
            if needs_it && wait.absent.is_empty() && wait.finished.iter().any(is_witness) {
                let first = *first_by_group.entry(&wait.call.channel.group).or_insert(index);
                if first != index || (wait.waiting.len() == 1 && wait.unknown.is_empty()) {
                    return Some(first);
                }
            }
        }
        None
    }
}

impl<'a> Wait<'a> {
    fn around(job: &'a Job, record: &'a Record, caller: Caller<'a>) -> Self {
        let (Caller { rank, call, .. }, [absent, finished, unknown, odd]) = (caller, Default::default());
        let mut wait = Self { call, waiting: vec![caller], absent, maybe_finished: Vec::new(), finished, unknown, odd };
        let members = match (call.is_message(), call.row.sequence) {
            (true, _) => call.row.peer.as_slice(),
            (false, Some(_)) => job.members(record, &call.channel.group),
            (false, None) => &[],
        };
        for &member in members.iter().filter(|&&member| member != rank) {
            let Some(other) = job.records.get(&member).filter(|other| !other.is_outdated) else {
                wait.unknown.push(member);
                continue;
            };
            let standing = match call.row.sequence {
                Some(sequence) if !call.is_message() => in_collective(other, call, sequence),
                _ => in_message(other, record, caller),
            };
            match standing {
                Standing::Called(at) => wait.waiting.push(Caller { rank: member, at, call: &other.calls[at] }),
                Standing::Finished => wait.finished.push(member),
                Standing::Absent => wait.absent.push(member),
                Standing::AbsentOrFinished => {
                    wait.absent.push(member);
                    wait.maybe_finished.push(member);
                }
            }
        }
        wait
    }

    /// Moves those that really finished out of `waiting`. False if nobody is held up here.
    fn settle(&mut self) -> bool {
        self.odd = odd_ones(&self.waiting);
        let Self { waiting, absent, finished, odd, .. } = self;
        let has_failed = |Caller { rank, call, .. }: &Caller| {
            let root = call.row.peer;
            let lacks_somebody = match call.row.op {
                words::BROADCAST | words::SCATTER if root != Some(*rank) => root.is_some_and(|it| absent.contains(&it)),
                words::REDUCE | words::GATHER if root != Some(*rank) => false,
                _ => !absent.is_empty(),
            };
            call.may_have_failed && (lacks_somebody || !odd.is_empty())
        };
        finished.extend(waiting.extract_if(.., |it| it.call.is_finished && !has_failed(it)).map(|it| it.rank));
        [absent, finished].into_iter().for_each(|ranks| ranks.sort_unstable());
        let Some(first) = waiting.first() else { return false };
        self.call = first.call;
        // The end of a message shows only when it is waited for, which a job may put off.
        let is_delivered = self.call.is_message() && !self.finished.is_empty();
        let lacks_somebody = !self.absent.is_empty() || !self.odd.is_empty();
        !is_delivered && (lacks_somebody || !self.call.is_blind)
    }

    pub(super) fn waiters(&self) -> Vec<i32> {
        self.waiting.iter().map(|caller| caller.rank).collect::<BTreeSet<_>>().into_iter().collect()
    }
}

fn in_collective(other: &Record, call: &Call, sequence: i64) -> Standing {
    if let Some(at) = other.find(&call.channel, sequence) {
        return Standing::Called(at);
    }
    if let Some(&last) = other.launched.get(&call.channel) {
        return if last >= sequence { Standing::Finished } else { Standing::Absent };
    }
    // A dump with no entry of the group has only PyTorch's counter. Messages move that too, and each rank has its own.
    let counter = other.process.last_sequences.get(&*call.channel.group);
    let least_once_called = call.op_id.map_or(sequence, |op_id| op_id.saturating_sub(call.earlier_messages));
    if counter < Some(&least_once_called) {
        Standing::Absent
    } else if call.earlier_messages > 0 {
        Standing::AbsentOrFinished
    } else {
        Standing::Finished
    }
}

fn in_message(other: &Record, own: &Record, Caller { rank, at, call }: Caller) -> Standing {
    let op = if call.row.op == words::SEND { words::RECV } else { words::SEND };
    let channel = |peer| Channel { group: call.channel.group.clone(), messages: Some((op, peer, call.row.tag)) };
    let (named, from_anyone) = (channel(Some(rank)), channel(None));
    let takes_any = other.calls.iter().any(|call| call.channel == from_anyone);
    if let (Some(sequence), Some(&last), false) = (call.row.sequence, other.launched.get(&named), takes_any) {
        let otherwise = if last >= sequence { Standing::Finished } else { Standing::Absent };
        return other.find(&named, sequence).map_or(otherwise, Standing::Called);
    }
    if call.is_finished {
        return if takes_any || other.life == Life::Dumped { Standing::Finished } else { Standing::Absent };
    }
    // With no numbers, the unfinished ones of both sides pair up in order.
    let before = own.calls[..at].iter().filter(|it| !it.is_finished && it.channel == call.channel).count();
    let is_open = |it: &Call| !it.is_finished && (it.channel == named || it.channel == from_anyone);
    let mut open = (0..other.calls.len()).filter(|&at| is_open(&other.calls[at]));
    open.nth(before).map_or(Standing::Absent, Standing::Called)
}

fn odd_ones(callers: &[Caller]) -> Vec<i32> {
    let callers = || callers.iter().filter(|it| !it.call.is_message() && it.call.row.op != words::UNKNOWN);
    // Sizes may differ in the other operations, and types are compared only where all are known.
    let has_one_size = |op| matches!(op, words::ALL_REDUCE | words::BROADCAST | words::REDUCE | words::REDUCE_SCATTER);
    let are_sized = callers().all(|it| !has_one_size(it.call.row.op) || it.call.row.bytes.is_some());
    let are_rooted = callers().all(|it| it.call.row.peer.is_some());
    let mut parties = BTreeMap::<_, Vec<_>>::new();
    for Caller { rank, call, .. } in callers() {
        let size = (are_sized && has_one_size(call.row.op)).then_some((call.row.bytes, &call.dtype));
        parties.entry((&call.op, size, call.row.peer.filter(|_| are_rooted))).or_default().push(*rank);
    }
    let mut parties: Vec<_> = parties.into_values().collect();
    parties.sort_by_key(Vec::len);
    match &parties[..] {
        [.., second, first] if second.len() == first.len() => {}
        _ => _ = parties.pop(),
    }
    parties.concat()
}
