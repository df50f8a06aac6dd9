//! The result as text.

use std::collections::BTreeMap;
use std::fmt::{self, Display, Formatter};

use marey_format::internal::printable;
use marey_text::{count, numbered, paragraph, table};

use super::result::{Hang, Outcome, Pending, RankState, State};

const SHOWN_ENTRIES: usize = 8;
const SHOWN_FRAMES: usize = 12;
/// Any thread may be the one that holds the GIL, so more than the training thread is shown then.
const SHOWN_THREADS_WITH_GIL_HELD: usize = 4;

impl Display for Hang {
    fn fmt(&self, out: &mut Formatter) -> fmt::Result {
        let verdict = match self.verdict {
            Outcome::Hung => "Hung",
            Outcome::Crashed => "Crashed",
            Outcome::NotHung => "Not hung",
            Outcome::Inconclusive => "Inconclusive",
        };
        paragraph(out, "", &format!("{verdict}. {}", self.text))?;
        let culprits = states_of(self, &self.culprits);
        let suspects = states_of(self, &self.suspects);
        write_findings(out, "Culprits", &culprits)?;
        write_findings(out, "Suspects", &suspects)?;
        if !culprits.is_empty() {
            write_stacks(out, culprits)?;
        } else if !suspects.is_empty() {
            write_stacks(out, suspects)?;
        } else {
            write_stacks(out, &self.ranks)?;
        }
        write_collectives(out, &self.collectives)
    }
}

/// The ranks must rise.
fn states_of<'a>(hang: &'a Hang, ranks: &[i32]) -> Vec<&'a RankState> {
    hang.ranks.iter().filter(|state| ranks.binary_search(&state.rank).is_ok()).collect()
}

/// Ranks of which the same is known are one finding.
fn write_findings(out: &mut Formatter, title: &str, states: &[&RankState]) -> fmt::Result {
    if states.is_empty() {
        return Ok(());
    }
    let mut findings = BTreeMap::<(State, &str), Vec<&RankState>>::new();
    for &state in states {
        findings.entry((state.state, &state.text)).or_default().push(state);
    }
    let mut findings: Vec<Vec<&RankState>> = findings.into_values().collect();
    findings.sort_by_key(|alike| (alike[0].state, alike[0].rank));

    writeln!(out, "\n{title}")?;
    for alike in findings.iter().take(SHOWN_ENTRIES) {
        write_finding(out, alike)?;
    }
    write_left_out(out, findings.len(), SHOWN_ENTRIES, "finding")
}

/// The host and the last activity are given only if all of the ranks share them.
fn write_finding(out: &mut Formatter, alike: &[&RankState]) -> fmt::Result {
    let first = alike[0];
    let ranks: Vec<i32> = alike.iter().map(|state| state.rank).collect();
    let mut subject = numbered("rank", &ranks);
    if let Some(host) = &first.host
        && alike.iter().all(|state| state.host == first.host)
    {
        subject += &format!(" on {host}");
    }
    if alike.len() > 1 {
        subject += ": each";
    }
    paragraph(out, "- ", &format!("{subject} {}", first.text))?;
    if let Some(last) = &first.last
        && alike.iter().all(|state| state.last == first.last)
    {
        paragraph(out, "  ", &format!("It {last}."))?;
    }
    Ok(())
}

/// Where a thread stands. Training threads sort first.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Position<'a> {
    is_other_thread: bool,
    is_gil_held: bool,
    frames: &'a [String],
}

/// Ranks that stand in the same place share one stack.
fn write_stacks<'a>(out: &mut Formatter, states: impl IntoIterator<Item = &'a RankState>) -> fmt::Result {
    let mut ranks_by_position = BTreeMap::<Position, Vec<i32>>::new();
    for state in states {
        let is_gil_held = state.is_gil_held;
        let threads = if is_gil_held { SHOWN_THREADS_WITH_GIL_HELD } else { 1 };
        for stack in state.stacks.iter().take(threads) {
            let position = Position { is_other_thread: !stack.is_training, is_gil_held, frames: &stack.frames };
            ranks_by_position.entry(position).or_default().push(state.rank);
        }
    }
    for (position, ranks) in ranks_by_position.into_iter().take(SHOWN_ENTRIES) {
        let thread = if position.is_other_thread { "Another thread" } else { "Python" };
        let gil = if position.is_gil_held { ", with the GIL held" } else { "" };
        writeln!(out, "\n{thread} on {}{gil}, innermost first", numbered("rank", &ranks))?;
        for frame in position.frames.iter().take(SHOWN_FRAMES) {
            writeln!(out, "  {}", printable(frame))?;
        }
        write_left_out(out, position.frames.len(), SHOWN_FRAMES, "frame")?;
    }
    Ok(())
}

fn write_collectives(out: &mut Formatter, collectives: &[Pending]) -> fmt::Result {
    if collectives.is_empty() {
        return Ok(());
    }
    writeln!(out, "\nWho waits")?;
    let rows = collectives.iter().take(SHOWN_ENTRIES).map(|pending| {
        [
            pending.op.clone(),
            pending.group_name.clone().unwrap_or_default(),
            pending.sequence.map(|sequence| sequence.to_string()).unwrap_or_default(),
            ranks_or_none(&pending.waiting),
            ranks_or_none(&pending.absent),
        ]
    });
    table(out, ["<in", "group", "number", "<waiting", "<absent"], rows)?;
    write_left_out(out, collectives.len(), SHOWN_ENTRIES, "communication")
}

fn ranks_or_none(ranks: &[i32]) -> String {
    if ranks.is_empty() { "none".to_owned() } else { numbered("rank", ranks) }
}

fn write_left_out(out: &mut Formatter, total: usize, shown: usize, noun: &str) -> fmt::Result {
    if total <= shown {
        return Ok(());
    }
    writeln!(out, "  and {}, which --json lists", count(total - shown, &format!("more {noun}")))
}
