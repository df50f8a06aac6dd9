//! What took longer, or less long, on one side of a change than on the other.

use marey_format::internal::Nanos;
use marey_graph::{RankNumber, ratio};
use marey_text::{from_to, numbered};

use super::sides::{OnsetCause, Side};

/// A cost must account for this share of the change to be named.
const LEAST_SHARE: f64 = 0.5;

pub(super) struct Explanation {
    pub cause: OnsetCause,
    pub ranks: Vec<RankNumber>,
    /// The rest of the sentence that states the change.
    pub ending: String,
}

/// One rank's cost on both sides.
struct CostChange {
    cause: OnsetCause,
    rank: RankNumber,
    before: Nanos,
    after: Nanos,
    /// How far it moved in the same direction as the step.
    growth: Nanos,
}

/// `change` is the step after, less the step before.
pub(super) fn explain(before: &Side, after: &Side, change: Nanos) -> Explanation {
    let is_slower = change > Nanos(0);
    let changes = cost_changes(before, after, change);
    let slower_side_is_starved =
        if is_slower { after.is_starved && !before.is_starved } else { before.is_starved && !after.is_starved };
    let largest = largest_change(&changes, change, slower_side_is_starved);
    let setup = setup_changes(before, after);

    let may_be_recording =
        largest.is_none_or(|largest| matches!(largest.cause, OnsetCause::Compute | OnsetCause::Host));
    if may_be_recording && before.is_full != after.is_full && after.is_full == is_slower {
        let detail = if after.is_full { "full" } else { "light" };
        let ending = format!(", when the recording's detail became `{detail}`{setup}");
        return Explanation { cause: OnsetCause::Recording, ranks: Vec::new(), ending };
    }
    let Some(largest) = largest else {
        let among = if after.is_summary { " in the steps' summary" } else { "" };
        let ending = format!("; no one cost{among} accounts for half of that{setup}");
        return Explanation { cause: OnsetCause::Unknown, ranks: Vec::new(), ending };
    };

    let is_alike = |other: &&CostChange| other.cause == largest.cause && other.growth + other.growth >= largest.growth;
    let ranks: Vec<_> = changes.iter().filter(is_alike).map(|alike| alike.rank).collect();
    let place = if ranks.len() == 1 && after.rank_count == 1 {
        String::new()
    } else if ranks.len() == after.rank_count.min(before.rank_count) {
        " on all ranks".to_owned()
    } else {
        format!(" on {}", numbered("rank", &ranks))
    };
    let times = from_to(largest.before, largest.after);
    let ending = format!(", because {} went {times}{place}{setup}", cause_in_words(largest.cause));
    Explanation { cause: largest.cause, ranks, ending }
}

fn cost_changes(before: &Side, after: &Side, change: Nanos) -> Vec<CostChange> {
    let mut changes = Vec::new();
    for (&(cause, rank), &later) in &after.costs {
        if let Some(&earlier) = before.costs.get(&(cause, rank)) {
            let growth = Nanos((later - earlier).0.saturating_mul(change.0.signum()));
            changes.push(CostChange { cause, rank, before: earlier, after: later, growth });
        }
    }
    changes
}

fn largest_change(changes: &[CostChange], change: Nanos, is_starved: bool) -> Option<&CostChange> {
    let largest = changes.iter().max_by_key(|cost| cost.growth);
    let largest = largest.filter(|cost| ratio(cost.growth, Nanos(change.0.saturating_abs())) >= LEAST_SHARE);
    // Gloo's threads queue for a CPU too, so transfers that slow down as the queue grows say nothing of the link.
    if is_starved && largest.is_none_or(|cost| cost.cause == OnsetCause::Transfer) {
        let queues = changes.iter().filter(|cost| cost.cause == OnsetCause::CpuContention);
        return queues.max_by_key(|cost| cost.growth).or(largest);
    }
    largest
}

/// Such as `; the job went from 8 to 16 ranks`, or nothing.
fn setup_changes(before: &Side, after: &Side) -> String {
    let mut changes = Vec::new();
    if before.rank_count != after.rank_count {
        changes.push(format!("the job went from {} to {} ranks", before.rank_count, after.rank_count));
    }
    if let (Some(earlier), Some(later)) = (before.batch_size, after.batch_size)
        && earlier != later
    {
        changes.push(format!("the batch size went from {earlier} to {later}"));
    }
    if changes.is_empty() { String::new() } else { format!("; {}", changes.join(" and ")) }
}

fn cause_in_words(cause: OnsetCause) -> &'static str {
    match cause {
        OnsetCause::DataLoading => "data loading",
        OnsetCause::Gc => "garbage collection",
        OnsetCause::HostStall => "the host's stalls",
        OnsetCause::CpuContention => "waiting for a CPU",
        OnsetCause::Host => "the host's work",
        OnsetCause::Transfer => "transfers",
        OnsetCause::Compute | OnsetCause::Recording | OnsetCause::Unknown => "computing",
    }
}
