//! `marey stragglers`: the verdict on whether some ranks hold the others up.

use std::cmp::Reverse;
use std::fmt::{self, Display, Formatter};

use marey_format::Trace;
use marey_format::internal::{Nanos, Recording, Warnings};
use marey_graph::{Job, Peers, Selection};
use marey_text::{bytes, numbered, rate, table, time};

use crate::model::{CollectiveKind, Error, Stragglers, Verdict, sorted, write_cards};
use crate::rules::Context;
use crate::verdict::{Block, merge_blocks, verdict_cards};

const SHOWN_RANKS: usize = 16;
const SHOWN_COLLECTIVES: usize = 5;

pub fn stragglers(trace: &Trace, selection: &Selection) -> Result<Stragglers, Error> {
    let mut blocks = Vec::new();
    for (position, selection) in selection.blocks(trace)?.iter().enumerate() {
        let job = Job::new(trace, selection)?;
        let mut block = Block::judge(&Context::new(&Peers::new(&job)), position)?;
        block.forget_fixes();
        blocks.push(block);
    }
    Ok(merge_blocks(blocks))
}

/// The verdict on a running job, from the latest steps of the ranks that answered. An error makes it `inconclusive`.
pub fn stragglers_so_far(recordings: Vec<Recording>, missing_ranks: &[i32], warnings: Warnings) -> Stragglers {
    let trace = Trace::from_recordings(recordings);
    let mut result = match stragglers(&trace, &Selection::default()) {
        Ok(result) => result,
        Err(Error::Graph(marey_graph::Error::Empty)) => no_verdict(&trace, "no rank has finished a recorded step"),
        Err(error) => no_verdict(&trace, &error.to_string()),
    };
    result.warnings.extend(warnings);
    if !missing_ranks.is_empty() {
        let missing = numbered("rank", &sorted(missing_ranks.iter().copied()));
        result.reason = format!("{missing} did not send a history in time");
        result.verdict = Verdict::Inconclusive;
    }
    result
}

pub(super) fn no_verdict(trace: &Trace, reason: &str) -> Stragglers {
    Stragglers {
        verdict: Verdict::Inconclusive,
        reason: reason.to_owned(),
        warnings: trace.typed_warnings().clone(),
        ..Stragglers::default()
    }
}

impl Display for Stragglers {
    fn fmt(&self, out: &mut Formatter) -> fmt::Result {
        write_cards(out, &verdict_cards(self))?;
        write_waiting(out, self, SHOWN_RANKS)?;
        if !self.collectives.is_empty() {
            writeln!(out, "\nThe collectives that take the most time, each:")?;
            let titles = ["<operation", "ranks", "size", "count", "pending", "transfer", "bus bandwidth"];
            table(out, titles, self.collectives.iter().take(SHOWN_COLLECTIVES).map(collective_row))?;
        }
        let clock_error = self.ranks.iter().filter_map(|rank| rank.clock_error_ns).max().unwrap_or_default();
        if clock_error > Nanos(0) {
            writeln!(out, "\nThe ranks' clocks were aligned to within {}.", time(clock_error))?;
        }
        if self.ranks.len() > 1
            && let Some(slowdown) = self.slowdown
        {
            writeln!(out, "\nSteps take {slowdown:.2} times as long as with all costs spread evenly.")?;
        }
        Ok(())
    }
}

fn collective_row(kind: &CollectiveKind) -> [String; 7] {
    [
        kind.op.clone(),
        kind.group_size.to_string(),
        kind.bytes.map_or("-".to_owned(), bytes),
        kind.count.to_string(),
        time(kind.wait_ns),
        time(kind.transfer_ns),
        kind.bus_bytes_per_second.map_or("-".to_owned(), rate),
    ]
}

/// The table of who waits. Of a job with more than `most_ranks`, it shows the most blamed.
pub(super) fn write_waiting(out: &mut Formatter, result: &Stragglers, most_ranks: usize) -> fmt::Result {
    let rank_count = result.ranks.len();
    if rank_count < 2 {
        return Ok(());
    }
    let mut shown = result.ranks.clone();
    shown.sort_by_key(|rank| Reverse(rank.blame_ns));
    shown.truncate(most_ranks);
    shown.sort_by_key(|rank| rank.rank);

    let which =
        if rank_count > most_ranks { format!(", for the {most_ranks} most blamed ranks") } else { String::new() };
    writeln!(out, "\nWaiting in an average step{which}:")?;
    // With one other rank there is nothing to add up.
    let blame = if rank_count > 2 { "keeps others waiting, summed over them" } else { "keeps others waiting" };
    let rows = shown.iter().map(|rank| [rank.rank.to_string(), time(rank.wait_ns), time(rank.blame_ns)]);
    table(out, ["rank", "waits for others", blame], rows)
}
