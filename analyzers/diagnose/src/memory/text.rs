//! The memory of a job as text: any alarm, then one rank in detail, then a table of the fullest ranks.

use std::cmp::Reverse;
use std::fmt::{self, Display, Formatter};

use marey_text::{bytes, count, keep_end, paragraph, percent, table};

use super::alarms::{Alarms, Leaking, RanOut};
use super::failures::host_in_words;
use super::result::{Category, Holder, Memory, Moment, Phase, RankMemory};
use crate::model::write_cards;

const SHOWN_HOLDERS: usize = 5;
const SHOWN_RANKS: usize = 8;
/// A smaller share of the peak would be shown as 0%.
const LEAST_SHARE: f64 = 0.005;

impl Display for Memory {
    fn fmt(&self, out: &mut Formatter) -> fmt::Result {
        let Some(shown) = self.ranks.iter().find(|rank| rank.rank == self.shown_rank) else { return Ok(()) };
        let growing = self.ranks.iter().filter(|rank| !rank.growth.is_empty()).map(|rank| rank.rank).collect();
        let mut alarms = Alarms { out_of_memory: RanOut::of(shown), leak: Leaking::of(shown, growing) };
        if let Some(ran_out) = &mut alarms.out_of_memory {
            ran_out.leave_savings_to_the_list();
        }
        if let cards @ [_, ..] = &alarms.cards()[..] {
            write_cards(out, cards)?;
            writeln!(out)?;
        }
        write_peak(out, shown)?;
        write_savings(out, shown)?;
        write_ranks(out, self)?;
        let notes = notes(shown);
        if !notes.is_empty() {
            writeln!(out)?;
            paragraph(out, "", &notes.join(" "))?;
        }
        Ok(())
    }
}

fn write_peak(out: &mut Formatter, rank: &RankMemory) -> fmt::Result {
    let Some(peak) = rank.peak_bytes else {
        return paragraph(out, "", &format!("Rank {} has no step whose allocations were tracked.", rank.rank));
    };
    let place = rank.device.map_or("the host".to_owned(), |device| format!("GPU {device}"));
    let mut text = format!("Rank {}'s tensors on {place} peak at {}", rank.rank, bytes(peak));
    if let Some(capacity) = rank.capacity_bytes {
        text += &format!(" of {}", bytes(capacity));
    }
    let untracked = rank.bytes_in(Category::Untracked);
    if untracked > 0 {
        text += &format!(". In the steps whose allocations were tracked they reach {}", bytes(peak - untracked));
    }
    text += &rank.peak_at.as_ref().map_or(String::new(), moment_in_words);
    paragraph(out, "", &format!("{text}."))?;

    let share = |held: i64| held as f64 / peak.max(1) as f64;
    if !rank.at_peak.is_empty() {
        let parts = rank.at_peak.iter().filter(|part| share(part.bytes) >= LEAST_SHARE);
        let rows =
            parts.map(|part| [bytes(part.bytes), percent(share(part.bytes)), part.category.in_words().to_owned()]);
        table(out, ["memory", "share", "<in"], rows)?;
    }
    for (title, holders) in [("<module", &rank.by_module), ("<made at", &rank.by_line)] {
        let large: Vec<_> =
            holders.iter().filter(|holder| share(holder.bytes) >= LEAST_SHARE).take(SHOWN_HOLDERS).collect();
        if !large.is_empty() {
            writeln!(out)?;
            table(out, ["memory", "<mostly", title], large.into_iter().map(holder_row))?;
        }
    }
    Ok(())
}

/// A path is cut at its start, which says least.
fn holder_row(holder: &Holder) -> [String; 3] {
    const WIDTH: usize = 44;
    let mut site = holder.site.clone();
    site.file = site.file.map(|file| keep_end(&file, WIDTH.saturating_sub(site.name.len() + 9).max(16)));
    [bytes(holder.bytes), holder.category.in_words().to_owned(), keep_end(&site.in_words(), WIDTH)]
}

fn moment_in_words(Moment { step, phase, module, operator }: &Moment) -> String {
    let phase = match phase {
        Phase::Forward => "in the forward pass",
        Phase::Backward => "in the backward pass",
        Phase::Optimizer => "in the optimizer's update",
        Phase::Outside => "outside the model",
    };
    let step = step.map_or(String::new(), |step| format!(" of step {step}"));
    match (operator, module) {
        (Some(operator), Some(module)) => format!(", {phase}{step}, at {operator} in {module}"),
        (Some(name), None) | (None, Some(name)) => format!(", {phase}{step}, at {name}"),
        (None, None) => format!(", {phase}{step}"),
    }
}

fn write_savings(out: &mut Formatter, rank: &RankMemory) -> fmt::Result {
    if !rank.savings.is_empty() {
        writeln!(out)?;
    }
    for saving in &rank.savings {
        if saving.saved_bytes < 0 {
            paragraph(out, "Room: ", &format!("{}.", saving.text))?;
            continue;
        }
        paragraph(out, "", &format!("To save {}, {}.", bytes(saving.saved_bytes), saving.text))?;
        writeln!(out, "    {}", saving.example)?;
    }
    Ok(())
}

fn write_ranks(out: &mut Formatter, memory: &Memory) -> fmt::Result {
    let (Some(fullest), [_, _, ..]) = (memory.fullest_rank, &memory.ranks[..]) else { return Ok(()) };
    writeln!(out)?;
    match &memory.why_fullest {
        Some(why) => paragraph(out, "", &format!("Rank {fullest} is the fullest: {why}."))?,
        None => writeln!(out, "The ranks hold about the same.")?,
    }
    let mut ranks: Vec<_> = memory.ranks.iter().collect();
    ranks.sort_by_key(|rank| Reverse(rank.peak_bytes));
    let known = |size: Option<i64>| size.map_or("-".to_owned(), bytes);
    let row = |rank: &RankMemory| {
        let growth = rank.growth.first().map(|growth| growth.bytes_per_step as i64);
        let process = rank.host.map(|host| host.resident_bytes);
        [rank.rank.to_string(), known(rank.peak_bytes), known(rank.reserved_bytes), known(process), known(growth)]
    };
    table(
        out,
        ["rank", "peak", "reserved", "host memory", "growth a step"],
        ranks.into_iter().take(SHOWN_RANKS).map(row),
    )
}

fn notes(rank: &RankMemory) -> Vec<String> {
    let mut notes = Vec::new();
    if let (Some(reserved), Some(unused)) = (rank.reserved_bytes, rank.unused_bytes) {
        notes.push(format!(
            "The allocator reserved up to {}, which is {} more than the peak.",
            bytes(reserved),
            bytes(unused)
        ));
    }
    if rank.survived_failures > 0 {
        notes.push(format!("The job went on after {}.", count(rank.survived_failures, "failed allocation")));
    }
    if let Some(host) = rank.host.as_ref().filter(|_| rank.out_of_memory.as_ref().is_none_or(|it| it.device.is_some()))
    {
        let killed = if rank.was_killed { " was killed" } else { "" };
        notes.push(format!("Rank {}{killed}: {}.", rank.rank, host_in_words(host)));
    }
    notes
}
