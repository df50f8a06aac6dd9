//! `marey memory`: what fills a rank's memory, what grows, why it ran out, and what would save some.
//!
//! `timeline` turns rows into blocks with lifetimes, `origins` says where each was made, and `categories` what it is
//! for. The peak, the leaks and the savings are all questions to those blocks. `growth` needs only the `steps` table.

mod alarms;
mod categories;
mod failures;
mod growth;
mod leaks;
mod one_process;
mod origins;
mod peak;
mod result;
mod savings;
mod text;
mod timeline;

use std::collections::BTreeMap;

use marey_format::Trace;
use marey_format::internal::WarningKind;
use marey_graph::{Selection, median};
use marey_text::bytes;
use rayon::prelude::*;

use crate::model::Error;
pub use alarms::Alarms;
pub(crate) use alarms::find_alarms;
pub use result::Memory;
use result::RankMemory;

/// A rank is said to hold more than the others from this ratio on.
const CLEARLY_FULLER: f64 = 1.03;

pub fn memory(trace: &Trace, selection: &Selection) -> Result<Memory, Error> {
    let measure = |process| one_process::measure(trace, process, selection);
    let measured: Vec<_> = selection.processes(trace)?.into_par_iter().map(measure).collect::<Result<_, _>>()?;
    let mut warnings = trace.typed_warnings().clone();
    let mut by_rank = BTreeMap::<i32, RankMemory>::new();
    for (own, damage) in measured {
        warnings.extend(damage);
        if by_rank.get(&own.rank).is_none_or(|other| own.urgency() >= other.urgency()) {
            by_rank.insert(own.rank, own);
        }
    }
    let mut ranks: Vec<_> = by_rank.into_values().collect();
    if ranks.iter().all(RankMemory::is_blank) {
        return Err(Error::NoMemory);
    }
    if ranks.iter().any(|rank| rank.at_peak.is_empty()) {
        let text = "allocations were not tracked on every rank; they are in full steps, which `marey capture` asks for";
        warnings.add(WarningKind::MissingDetail, text);
    }

    // Of equals the lowest rank is taken.
    let fullest = ranks.iter().rev().filter(|rank| rank.peak_bytes.is_some()).max_by_key(|rank| rank.peak_bytes);
    let why_fullest = fullest.and_then(|fullest| why_fullest(fullest, &ranks));
    let fullest_rank = fullest.map(|rank| rank.rank);
    let shown = (0..ranks.len()).rev().max_by_key(|&position| ranks[position].urgency()).unwrap_or(0);
    let (over_step, over_run) = (ranks[shown].over_step.take(), ranks[shown].over_run.take());
    Ok(Memory { shown_rank: ranks[shown].rank, ranks, fullest_rank, why_fullest, over_step, over_run, warnings })
}

/// `None` unless it holds clearly more than the median of the others.
fn why_fullest(fullest: &RankMemory, ranks: &[RankMemory]) -> Option<String> {
    let others = || ranks.iter().filter(|rank| rank.rank != fullest.rank && !rank.at_peak.is_empty());
    let (own, usual) = (fullest.peak_bytes?, median(others().filter_map(|rank| rank.peak_bytes))?);
    if (own as f64) < usual as f64 * CLEARLY_FULLER {
        return None;
    }
    let excess_in = |part: &result::Part| {
        let usual = median(others().map(|rank| rank.bytes_in(part.category))).unwrap_or(0);
        (part.bytes - usual, part.category)
    };
    let (excess, category) = fullest.at_peak.iter().map(excess_in).max()?;
    let more = bytes(own - usual);
    Some(format!("it holds {more} more than a typical rank, and has {} more of {}", bytes(excess), category.in_words()))
}
