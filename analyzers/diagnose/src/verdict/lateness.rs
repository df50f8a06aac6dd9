//! Who waits, and with which ranks the waiting begins. That is worth saying even where no fix is known.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use marey_format::internal::Nanos;
use marey_graph::{Job, ProcessIndex, RankNumber, TiSlice, Waiting, mean, ratio};
use marey_text::{numbered, time};

use crate::model::{RankWaiting, sorted};

/// The average rank waits for this share of a step, or nobody is called late.
const LONG_WAIT: f64 = 0.1;
/// Each late rank has this share of the blame.
const OWN_SHARE: f64 = 0.2;
/// All the late ranks together have this share of the blame.
const JOINT_SHARE: f64 = 0.7;
/// Waiting for a profiler to start is mentioned if it is this share of all the steady steps together.
const NOTABLE_LATE_START: f64 = 0.05;

/// Takes each rank with its blame in a step of this length, and gives the late ones, the most blamed first.
pub fn late_ranks(blames: impl IntoIterator<Item = (RankNumber, Nanos)>, step: Nanos) -> Vec<RankNumber> {
    let mut blames: Vec<_> = blames.into_iter().collect();
    let rank_count = blames.len();
    let total = |blames: &[(RankNumber, Nanos)]| blames.iter().map(|&(_, blame)| blame).sum::<Nanos>();
    let all_blame = total(&blames);
    // All blame is somebody's waiting, so the two have one mean.
    let average_wait = mean(blames.iter().map(|&(_, blame)| blame));
    blames.retain(|&(_, blame)| ratio(blame, all_blame) >= OWN_SHARE && blame > average_wait);

    let stand_out = ratio(total(&blames), all_blame) >= JOINT_SHARE && blames.len() * 2 <= rank_count;
    if !stand_out || ratio(average_wait, step) < LONG_WAIT {
        return Vec::new();
    }
    blames.sort_by_key(|&(_, blame)| Reverse(blame));
    blames.into_iter().map(|(rank, _)| rank).collect()
}

pub(super) fn late_among(ranks: &[RankWaiting], mean_step: Nanos) -> Vec<RankNumber> {
    late_ranks(ranks.iter().map(|rank| (rank.rank, rank.blame_ns)), mean_step)
}

/// A sentence to append to a reason, or nothing if no rank is late.
pub(super) fn where_waiting_begins(late_ranks: &[RankNumber]) -> String {
    if late_ranks.is_empty() {
        return String::new();
    }
    format!(". Most waiting begins with {}", numbered("rank", &sorted(late_ranks.iter().copied())))
}

/// The same, where the rules have found nothing. If the others need as long, they would only wait elsewhere.
pub(super) fn late_at_no_cost(late_ranks: &[RankNumber]) -> String {
    if late_ranks.is_empty() {
        return String::new();
    }
    where_waiting_begins(late_ranks) + ", but no one cause there is large enough to name"
}

/// `waiting` holds each process's totals over the steady steps.
pub(super) fn waiting_by_rank(job: &Job, waiting: &TiSlice<ProcessIndex, Waiting>) -> Vec<RankWaiting> {
    let mut totals = BTreeMap::<RankNumber, RankWaiting>::new();
    for (process, waiting) in waiting.iter_enumerated() {
        let total = totals.entry(job.process(process).rank).or_default();
        total.wait_ns += waiting.wait;
        total.blame_ns += waiting.blame;
        total.clock_error_ns = total.clock_error_ns.max(job.clock(process).map(|fit| fit.error));
    }
    let step_count = job.steady_steps().count().max(1) as i64;
    let per_step = |(rank, total): (RankNumber, RankWaiting)| RankWaiting {
        rank,
        wait_ns: Nanos(total.wait_ns.0 / step_count),
        blame_ns: Nanos(total.blame_ns.0 / step_count),
        clock_offset_ns: job.clock_offset(rank),
        clock_error_ns: total.clock_error_ns,
    };
    totals.into_iter().map(per_step).collect()
}

/// Says so if much of the steady steps went to waiting for a rank whose profiler had yet to start.
pub(super) fn late_start(job: &Job, waiting: &TiSlice<ProcessIndex, Waiting>) -> Option<String> {
    let (process, latest) = waiting.iter_enumerated().max_by_key(|(_, waiting)| waiting.late_start)?;
    let all_steps = job.steady_durations(job.baseline()).into_iter().sum();
    if ratio(latest.late_start, all_steps) < NOTABLE_LATE_START {
        return None;
    }
    let rank = job.process(process).rank;
    let length = time(latest.late_start);
    Some(format!("{length} of waiting at the start is nobody's fault: the recording of rank {rank} had not yet begun"))
}
