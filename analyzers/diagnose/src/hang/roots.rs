//! Follows the waits to where they begin. Direct evidence comes first. Whoever waits for those ranks, however
//! indirectly, is explained, and only the rest can be in a collective that is stuck, or in a cycle.

use std::collections::{BTreeMap, BTreeSet};

use marey_format::internal::words;
use marey_text::numbered;

use super::State;
use super::records::{Call, Job};
use super::timing::Timing;
use super::waits::{Caller, Wait, Waits};

pub(super) struct Roots(pub BTreeMap<i32, Root>);

pub(super) struct Root {
    pub state: State,
    pub is_sure: bool,
    /// It follows the rank's name.
    pub text: String,
}

struct Search<'a> {
    job: &'a Job<'a>,
    waits: &'a Waits<'a>,
    roots: BTreeMap<i32, Root>,
    explained: BTreeSet<i32>,
    /// Ranks whose only waits are messages, with which a peer still went further.
    outrun: BTreeSet<i32>,
}

impl Roots {
    pub(super) fn find(job: &Job, waits: &Waits, timing: &Timing) -> Self {
        let (roots, explained, outrun) = Default::default();
        let mut search = Search { job, waits, roots, explained, outrun };
        search.mismatches();
        search.stuck_kernels();
        search.left_behind();
        search.absentees(timing);
        search.spread();
        search.stopped_short();
        search.spread();
        search.stuck_collectives();
        search.spread();
        search.unrecorded();
        search.spread();
        search.outrun_ranks();
        search.spread();
        search.cycles();
        for &rank in &job.unrecorded {
            search.add(rank, State::NoRecord, false, "left no record.".to_owned());
        }
        Self(search.roots)
    }

    /// The culprits, or the suspects.
    pub(super) fn ranks(&self, are_sure: bool) -> Vec<i32> {
        self.0.iter().filter(|(_, root)| root.is_sure == are_sure).map(|(&rank, _)| rank).collect()
    }

    pub(super) fn doubt_all(&mut self) {
        self.0.values_mut().for_each(|root| root.is_sure = false);
    }

    /// A launcher kills the other ranks as soon as one fails, before their journals hold their last calls.
    pub(super) fn doubt_the_killed(&mut self) {
        let has_rival = self.ranks(true).len() > 1;
        for root in self.0.values_mut() {
            root.is_sure &= match root.state {
                State::Dead => !has_rival,
                state => matches!(state, State::Exited | State::Mismatch),
            };
        }
    }
}

impl<'a> Search<'a> {
    /// The first sure finding stays.
    fn add(&mut self, rank: i32, state: State, is_sure: bool, text: String) {
        let is_sure = is_sure && self.job.records.get(&rank).is_none_or(|record| !record.has_gaps);
        if self.roots.get(&rank).is_none_or(|root| is_sure && !root.is_sure) {
            self.roots.insert(rank, Root { state, is_sure, text });
        }
    }

    /// The same for a rank that accounts for those who wait for it.
    fn add_cause(&mut self, rank: i32, state: State, is_sure: bool, text: String) {
        self.add(rank, state, is_sure, text);
        self.explained.insert(rank);
    }

    /// After one mismatch, the numbers of a group's later calls mean nothing.
    fn mismatches(&mut self) {
        let mut mismatched: Vec<_> = self.waits.all.iter().filter(|wait| !wait.odd.is_empty()).collect();
        mismatched.sort_by_key(|wait| wait.call.row.sequence);
        let mut seen = BTreeSet::new();
        for wait in mismatched {
            let members = self.job.members(&self.job.records[&wait.waiting[0].rank], &wait.call.channel.group);
            if !seen.insert((&wait.call.channel.group, members.first())) {
                continue;
            }
            for &rank in &wait.odd {
                let of = |rank| {
                    let record = self.job.records.get(&rank)?;
                    Some(&record.calls[record.find(&wait.call.channel, wait.call.row.sequence?)?])
                };
                let Some(own) = of(rank).map(signature) else { continue };
                let rivals =
                    members.iter().filter_map(|&rank| Some((rank, of(rank)?))).filter(|(_, it)| signature(it) != own);
                let Some((rival, theirs)) = rivals.min_by_key(|(rank, _)| wait.odd.contains(rank)) else { continue };
                let text = format!(
                    "called {own}{}, where rank {rival} called {}{}.",
                    from(of(rank)),
                    signature(theirs),
                    from(Some(theirs))
                );
                self.add_cause(rank, State::Mismatch, true, text);
            }
        }
    }

    fn stuck_kernels(&mut self) {
        let mut by_kernel = BTreeMap::<_, Vec<_>>::new();
        for (&rank, record) in &self.job.records {
            if let Some(kernel) = &record.stuck_kernel {
                by_kernel.entry(kernel).or_default().push(rank);
            }
        }
        for (kernel, ranks) in by_kernel {
            // Several ranks in one kernel may be waiting in it for another.
            for &rank in &ranks {
                let text = format!("is stuck on its device, whose first unfinished work is {kernel}.");
                self.add_cause(rank, State::StuckInKernel, ranks.len() == 1, text);
            }
        }
    }

    fn left_behind(&mut self) {
        for (&rank, &index) in &self.waits.left_behind {
            let wait = &self.waits.all[index];
            let text = format!(
                "never saw the end of {}, which {} finished. Its GPU or its connection failed, or it dumped early.",
                wait.call.describe(),
                numbered("rank", &wait.finished)
            );
            self.add_cause(rank, State::LeftBehind, true, text);
        }
        for (&rank, record) in self.job.records.iter().filter(|(_, record)| record.is_outdated) {
            let text = "has a record that ends before the job stopped, as when a rank dumps on an error of its own.";
            self.add_cause(rank, State::LeftBehind, record.process.source.is_some(), text.to_owned());
        }
    }

    fn absentees(&mut self, timing: &Timing) {
        let mut wanted = BTreeMap::<i32, Vec<&Wait>>::new();
        for wait in &self.waits.all {
            wait.absent.iter().for_each(|&rank| wanted.entry(rank).or_default().push(wait));
        }
        let is_dead = |rank: &i32| timing.state(&self.job.records[rank]) == State::Dead;
        for (&rank, record) in &self.job.records {
            let (state, queue) = (timing.state(record), self.waits.of_rank(rank));
            let wanting = wanted.get(&rank).map_or(&[][..], Vec::as_slice);
            let needs_nobody = queue.clone().all(|wait| wait.absent.iter().all(is_dead));
            let has_only_messages = queue.clone().next().is_some() && queue.clone().all(|wait| wait.call.is_message());
            let is_outrun = |wait: &&&Wait| has_only_messages && wait.waiting.iter().any(|it| self.outruns(it, rank));
            let outrun_in = wanting.iter().find(is_outrun);
            let first = wanting.iter().min_by_key(|wait| (wait.call.is_message(), wait.call.launch()));
            let lack = match (outrun_in.or(first), queue.clone().next()) {
                (Some(wait), _) if wait.call.is_message() => {
                    format!("never answered rank {}'s {}", wait.waiting[0].rank, wait.call.op)
                }
                (Some(wait), _) => format!("never called {}", wait.call.describe()),
                (None, Some(wait)) => format!("was in {}", wait.call.describe()),
                (None, None) => continue,
            };
            let text = match state {
                State::Dead => format!("died, and as far as its journal goes {lack}."),
                State::Exited => format!("closed its recording, as on an exception or an early return, and {lack}."),
                State::StuckOnHost => format!("{lack}. Its process lived on, so it was held up on the host."),
                _ => format!("{lack}, so it is stuck on the host or behind a kernel, or it died."),
            };
            let has_left = state == State::Dead || (state == State::Exited && first.is_some());
            let is_free = queue.clone().next().is_none() || (has_left && needs_nobody);
            let may_be_done = !wanting.is_empty() && wanting.iter().all(|wait| wait.maybe_finished.contains(&rank));
            if is_free && may_be_done {
                let text = format!("either {lack} or has finished it. A dump with finished entries would tell.");
                self.add_cause(rank, state, false, text);
            } else if is_free {
                self.add_cause(rank, state, true, text);
            } else if outrun_in.is_some() {
                self.add(rank, state, false, text);
                self.outrun.insert(rank);
            }
        }
    }

    /// Whether the peer had the same messages open as `rank` has, when it made the call that `rank` lacks.
    fn outruns(&self, peer: &Caller, rank: i32) -> bool {
        let open = |rank, before| {
            let queue = self.waits.queues.get(&rank).into_iter().flatten().take_while(move |&&(at, _)| at < before);
            queue.map(move |&(at, _)| self.job.records[&rank].calls[at].row.op)
        };
        let [ours, theirs] = [open(rank, usize::MAX), open(peer.rank, peer.at)].map(Vec::from_iter);
        !peer.call.is_message() && theirs.starts_with(&ours)
    }

    /// Peers run the same code, so what did not stop one hardly stops another. But it may, if only one synchronises.
    fn outrun_ranks(&mut self) {
        let ranks: Vec<_> = self.outrun.difference(&self.explained).copied().collect();
        for rank in &ranks {
            let is_sure = ranks.len() == 1 && !self.job.records[rank].has_gaps;
            self.roots.entry(*rank).and_modify(|root| root.is_sure = is_sure);
        }
        self.explained.extend(ranks);
    }

    fn spread(&mut self) {
        loop {
            let before = self.explained.len();
            for wait in &self.waits.all {
                let is_cause = |it: &Caller| self.roots.contains_key(&it.rank) || !self.is_first(it);
                let holding = wait.waiting.iter().filter(|it| is_cause(it)).map(|it| &it.rank);
                if holding.chain(&wait.absent).chain(&wait.unknown).any(|rank| self.explained.contains(rank)) {
                    self.explained.extend(wait.waiting.iter().map(|caller| caller.rank));
                }
            }
            if self.explained.len() == before {
                return;
            }
        }
    }

    fn is_first(&self, caller: &Caller) -> bool {
        self.waits.queues[&caller.rank][0].0 == caller.at
    }

    fn unexplained(&self) -> Vec<&'a Wait<'a>> {
        let is_open = |wait: &&Wait| wait.waiting.iter().all(|caller| !self.explained.contains(&caller.rank));
        self.waits.all.iter().filter(is_open).collect()
    }

    /// A rank whose GPU fails has already called the collective that then hangs. But its host stops too, while those
    /// of its peers go on to later ones.
    fn stopped_short(&mut self) {
        let mut lacking = BTreeMap::new();
        for wait in self.waits.all.iter().filter(|wait| !wait.call.is_message()) {
            for &rank in &wait.absent {
                lacking.entry((&*wait.call.channel.group, rank)).or_insert(wait);
            }
        }
        let leads = |caller: &Caller| {
            let earlier = self.waits.of_rank(caller.rank).find(|wait| !wait.call.is_message());
            earlier.is_some_and(|wait| {
                wait.call.channel == caller.call.channel && wait.call.row.sequence == caller.call.row.sequence
            })
        };
        let is_stuck =
            |wait: &&Wait| wait.absent.is_empty() && wait.unknown.is_empty() && wait.waiting.iter().all(leads);
        let stuck: Vec<_> = self.unexplained().into_iter().filter(is_stuck).collect();
        for wait in stuck {
            let later = |caller: &Caller| Some((caller.rank, *lacking.get(&(&*wait.call.channel.group, caller.rank))?));
            let short: Vec<_> = wait.waiting.iter().filter_map(later).collect();
            // The first and the last rank often stop early to log a loss.
            let may_log = |rank| rank == 0 || Some(&rank) == self.job.records.keys().next_back();
            if 2 * short.len() > wait.waiting.len() || short.iter().any(|&(rank, _)| may_log(rank)) {
                continue;
            }
            for (rank, later) in short {
                let text = format!(
                    "called {}, which never finished, and stopped before {}, which its peers went on to call. A GPU \
                     error looks like this.",
                    wait.call.describe(),
                    later.call.describe()
                );
                self.add_cause(rank, State::NeverCalled, true, text);
            }
        }
    }

    /// Everybody has called it, and has nothing before it.
    fn stuck_collectives(&mut self) {
        for wait in self.unexplained() {
            if !wait.absent.is_empty() || !wait.waiting.iter().all(|caller| self.is_first(caller)) {
                continue;
            }
            if !wait.unknown.is_empty() {
                self.blame_unrecorded(wait);
                continue;
            }
            let (name, is_started) = (wait.call.describe(), |caller: &&Caller| caller.call.row.start_ns.is_some());
            // A recording may know a start from the host's side alone.
            let are_dumps = self.job.records[&wait.waiting[0].rank].process.source.is_some();
            let is_timed = are_dumps && wait.waiting.iter().any(|caller| is_started(&caller));
            let late: Vec<_> = wait.waiting.iter().filter(|caller| is_timed && !is_started(caller)).collect();
            for caller in &late {
                let text = format!("called {name}, but its device never began it, so earlier work there is stuck.");
                self.add_cause(caller.rank, State::StuckInKernel, true, text);
            }
            let text = match (&wait.finished[..], wait.waiting.len()) {
                ([], 1) => format!("never finished {name}, and the record does not say whom that needs."),
                ([], _) => format!(
                    "called {name}, as all its members did, and none finished it. Look at the network, or at a GPU \
                     that never began it."
                ),
                (finished, _) => format!("never finished {name}, though {} did.", numbered("rank", finished)),
            };
            for caller in wait.waiting.iter().filter(|_| late.is_empty()) {
                self.add_cause(caller.rank, State::AllArrived, false, text.clone());
            }
        }
    }

    fn unrecorded(&mut self) {
        for wait in self.unexplained().into_iter().filter(|wait| wait.absent.is_empty()) {
            self.blame_unrecorded(wait);
        }
    }

    /// Of several, some may only be waiting for the others.
    fn blame_unrecorded(&mut self, wait: &Wait) {
        for &rank in &wait.unknown {
            let text = format!("left no record, and all others have called {}.", wait.call.describe());
            self.add_cause(rank, State::NoRecord, self.job.unrecorded.iter().eq([&rank]), text);
        }
    }

    fn cycles(&mut self) {
        let mut ranks: BTreeSet<_> =
            self.waits.queues.keys().copied().filter(|it| !self.explained.contains(it)).collect();
        // Peel off whoever is not waited for.
        loop {
            let firsts: BTreeSet<_> = ranks.iter().map(|rank| self.waits.queues[rank][0].1).collect();
            let waited_for = firsts.into_iter().flat_map(|index| {
                let wait = &self.waits.all[index];
                wait.waiting.iter().filter(|it| !self.is_first(it)).map(|it| it.rank).chain(wait.absent.iter().copied())
            });
            let rest: BTreeSet<_> = waited_for.filter(|rank| ranks.contains(rank)).collect();
            if std::mem::replace(&mut ranks, rest).len() == ranks.len() {
                break;
            }
        }
        // A send that is left open holds nobody up, so its rank may have stopped for reasons of its own.
        let only_sends = |rank: &i32| {
            self.waits.queues[rank].iter().all(|&(at, _)| self.job.records[rank].calls[at].row.op == words::SEND)
        };
        let senders: Vec<_> = ranks.iter().copied().filter(only_sends).collect();
        // Nor does a receive that was only posted. But a rank may be waiting for that one, so nobody is sure.
        let has_only_posted =
            |rank: &i32| self.waits.queues[rank].iter().all(|&(at, _)| self.job.records[rank].calls[at].is_only_posted);
        let may_be_stuck_on_host = ranks.iter().any(has_only_posted);
        let mut parties = BTreeMap::<_, usize>::new();
        ranks.iter().for_each(|rank| *parties.entry(self.waits.queues[rank][0].1).or_default() += 1);
        let majority = parties.into_iter().find(|&(_, size)| 2 * size > ranks.len()).map(|(index, _)| index);
        // With several calls open, a rank may be held up by any of them, or by none.
        let is_plain = majority.is_some() || ranks.iter().all(|rank| self.waits.queues[rank].len() == 1);
        for &rank in &ranks {
            let (at, index) = self.waits.queues[&rank][0];
            let (call, wait) = (&self.job.records[&rank].calls[at], &self.waits.all[index]);
            let others = if wait.absent.is_empty() { "others".to_owned() } else { numbered("rank", &wait.absent) };
            let text =
                format!("waits in {}{} for {others}, and is waited for in turn.", call.describe(), from(Some(call)));
            let is_sure = if senders.is_empty() || senders.len() == ranks.len() { is_plain } else { senders == [rank] };
            if has_only_posted(&rank) {
                let text = format!(
                    "posted {}{}, and is waiting for it or is held up on the host.",
                    call.describe(),
                    from(Some(call))
                );
                self.add(rank, State::Deadlock, false, text);
            } else if Some(index) != majority {
                self.add(rank, State::Deadlock, is_sure && !may_be_stuck_on_host, text);
            }
        }
    }
}

/// Such as `all_reduce 12 of group 0 on 64 bytes of float32`.
fn signature(call: &Call) -> String {
    let size = call.row.bytes.zip(call.dtype.as_ref()).map(|(bytes, dtype)| format!(" on {bytes} bytes of {dtype}"));
    let root = call.row.peer.map(|root| format!(" with root {root}"));
    format!("{}{}{}", call.describe(), size.unwrap_or_default(), root.unwrap_or_default())
}

fn from(call: Option<&Call>) -> String {
    call.and_then(|call| call.place.as_ref()).map_or(String::new(), |place| format!(" ({place})"))
}
