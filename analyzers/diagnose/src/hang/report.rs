//! The result, and its text.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::{self, Display, Formatter};

use marey_format::internal::{Nanos, Warnings, printable};
use marey_text::{count, numbered, paragraph, table};

use super::records::Job;
use super::roots::Roots;
use super::waits::Waits;
use super::{Hang, Outcome, Pending, RankState, State};

const SHOWN: usize = 8;
const MOST_STACKS: usize = 64;
const SHOWN_FRAMES: usize = 12;

pub(super) fn gather(
    job: &Job,
    waits: &Waits,
    mut roots: Roots,
    (verdict, text): (Outcome, String),
    waited_ns: Option<Nanos>,
    warnings: Warnings,
) -> Hang {
    let (culprits, suspects) = (roots.ranks(true), roots.ranks(false));
    let lacks_culprit = |index: usize| {
        let wait = &waits.all[index];
        wait.absent.iter().chain(&wait.unknown).any(|rank| culprits.binary_search(rank).is_ok())
    };
    let is_at_root: Vec<_> = (0..waits.all.len()).map(lacks_culprit).collect();
    // Of a rank's many open calls, the one that tells most.
    let telling = |queue: &[(usize, usize)]| {
        let order = |&&(at, index): &&(usize, usize)| (!is_at_root[index], waits.all[index].absent.is_empty(), at);
        queue.iter().min_by_key(order).copied().filter(|_| verdict != Outcome::NotHung)
    };
    let held: BTreeMap<_, _> = waits.queues.iter().filter_map(|(&rank, queue)| Some((rank, telling(queue)?))).collect();

    let everyone: BTreeSet<_> = job.records.keys().chain(roots.0.keys()).copied().collect();
    let at_root = [&culprits[..], &suspects].concat();
    let with_stacks: BTreeSet<_> = at_root.iter().chain(&everyone).copied().take(MOST_STACKS).collect();
    let describe = |rank: i32| {
        let record = job.records.get(&rank);
        let (state, text) = match (roots.0.remove(&rank), record.zip(held.get(&rank))) {
            (Some(root), _) => (root.state, root.text),
            (None, Some((record, &(at, _)))) => (State::Waiting, format!("waits in {}.", record.calls[at].describe())),
            (None, None) => (State::NotWaiting, "waits for no other rank.".to_owned()),
        };
        let (host, last) = record.map(|it| (it.process.host.clone(), it.last_act.clone())).unwrap_or_default();
        let is_wanted = verdict != Outcome::NotHung && with_stacks.contains(&rank);
        let stall = record.filter(|_| is_wanted).and_then(|it| it.process.stall.clone()).unwrap_or_default();
        RankState { rank, host, state, text, last, stacks: stall.stacks, is_gil_held: stall.is_gil_held }
    };
    let ranks = everyone.into_iter().map(describe).collect();

    let mut listed: Vec<_> = held.values().map(|&(_, index)| index).collect();
    listed.sort_by_key(|&index| (!is_at_root[index], std::cmp::Reverse(waits.all[index].waiting.len()), index));
    listed.dedup();
    let pending = |index: usize| {
        let wait = &waits.all[index];
        let absent: BTreeSet<_> = wait.absent.iter().chain(&wait.unknown).copied().collect();
        Pending {
            op: wait.call.op.to_string(),
            group_name: wait.call.row.group_name.map(|_| wait.call.channel.group.to_string()),
            sequence: wait.call.row.sequence,
            waiting: wait.waiters(),
            absent: absent.into_iter().collect(),
        }
    };
    let collectives = listed.into_iter().map(pending).collect();
    Hang { verdict, text, culprits, suspects, waited_ns, collectives, ranks, warnings }
}

impl Display for Hang {
    fn fmt(&self, out: &mut Formatter) -> fmt::Result {
        let verdict = match self.verdict {
            Outcome::Hung => "Hung",
            Outcome::Crashed => "Crashed",
            Outcome::NotHung => "Not hung",
            Outcome::Inconclusive => "Inconclusive",
        };
        paragraph(out, "", &format!("{verdict}. {}", self.text))?;
        self.list(out, "Culprits", &self.culprits)?;
        self.list(out, "Suspects", &self.suspects)?;
        self.write_stacks(out)?;
        if self.collectives.is_empty() {
            return Ok(());
        }
        writeln!(out, "\nWho waits")?;
        let ranks = |ranks: &[i32]| if ranks.is_empty() { "none".to_owned() } else { numbered("rank", ranks) };
        let row = |it: &Pending| {
            let [group, number] = [it.group_name.clone(), it.sequence.map(|number| number.to_string())];
            [
                it.op.clone(),
                group.unwrap_or_default(),
                number.unwrap_or_default(),
                ranks(&it.waiting),
                ranks(&it.absent),
            ]
        };
        table(out, ["<in", "group", "number", "<waiting", "<absent"], self.collectives.iter().take(SHOWN).map(row))?;
        more(out, self.collectives.len(), "communication")
    }
}

impl Hang {
    /// Of the ranks at the root, or of all if there are none. Those in the same place go together.
    fn write_stacks(&self, out: &mut Formatter) -> fmt::Result {
        let shown = if self.culprits.is_empty() { &self.suspects } else { &self.culprits };
        let mut alike = BTreeMap::<_, Vec<_>>::new();
        for state in self.ranks.iter().filter(|state| shown.is_empty() || shown.contains(&state.rank)) {
            // Any thread may be the one that has the GIL.
            for stack in state.stacks.iter().take(if state.is_gil_held { 4 } else { 1 }) {
                alike.entry((!stack.is_training, state.is_gil_held, &stack.frames)).or_default().push(state.rank);
            }
        }
        for ((is_other, is_gil_held, frames), ranks) in alike.into_iter().take(SHOWN) {
            let (thread, gil) = (
                if is_other { "Another thread" } else { "Python" },
                if is_gil_held { ", with the GIL held" } else { "" },
            );
            writeln!(out, "\n{thread} on {}{gil}, innermost first", numbered("rank", &ranks))?;
            frames.iter().take(SHOWN_FRAMES).try_for_each(|frame| writeln!(out, "  {}", printable(frame)))?;
            if frames.len() > SHOWN_FRAMES {
                writeln!(out, "  and {}, which --json lists", count(frames.len() - SHOWN_FRAMES, "more frame"))?;
            }
        }
        Ok(())
    }

    /// Ranks of which the same is known go together.
    fn list(&self, out: &mut Formatter, title: &str, ranks: &[i32]) -> fmt::Result {
        let mut alike = BTreeMap::<_, Vec<_>>::new();
        for state in self.ranks.iter().filter(|state| ranks.binary_search(&state.rank).is_ok()) {
            alike.entry((state.state, &state.text)).or_default().push(state);
        }
        if !alike.is_empty() {
            writeln!(out, "\n{title}")?;
        }
        let mut alike: Vec<_> = alike.into_values().collect();
        alike.sort_by_key(|states| (states[0].state, states[0].rank));
        for states in alike.iter().take(SHOWN) {
            let ranks: Vec<_> = states.iter().map(|state| state.rank).collect();
            let RankState { host, text, last, .. } = states[0];
            let host = host.as_ref().filter(|_| states.iter().all(|state| state.host == *host));
            let host = host.map_or(String::new(), |host| format!(" on {host}"));
            let each = if states.len() > 1 { ": each" } else { "" };
            paragraph(out, "- ", &format!("{}{host}{each} {text}", numbered("rank", &ranks)))?;
            if let Some(last) = last.as_ref().filter(|_| states.iter().all(|state| state.last == *last)) {
                paragraph(out, "  ", &format!("It {last}."))?;
            }
        }
        more(out, alike.len(), "finding")
    }
}

fn more(out: &mut Formatter, total: usize, noun: &str) -> fmt::Result {
    if total <= SHOWN {
        return Ok(());
    }
    writeln!(out, "  and {}, which --json lists", count(total - SHOWN, &format!("more {noun}")))
}
