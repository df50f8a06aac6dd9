//! How two attempts stand to each other, going by their processes' descriptions alone.

use std::collections::HashSet;

use crate::base::time::RankTime;
use crate::description::os_process::OsProcess;
use crate::description::process::Process;

/// Allows for clocks that differ between hosts, and for ranks that do not start recording at the same instant.
pub(super) const SLACK_NS: i64 = 2_000_000_000;

/// What is not known agrees with anything.
pub(super) fn agree<T: PartialEq>(a: &Option<T>, b: &Option<T>) -> bool {
    a.is_none() || b.is_none() || a == b
}

/// Whether one attempt was over when another began, rather than a job that ran beside it.
pub(super) fn ran_before(earlier: &[Process], later: &[Process]) -> bool {
    let first = &earlier[0];
    let second = &later[0];
    let is_restart = first.job_id == second.job_id
        && first.restart_count.zip(second.restart_count).is_some_and(|(before, after)| before < after);
    let is_over = last_seen(earlier).zip(first_start(later)).is_none_or(|(end, start)| end <= start);
    // After an `exec` the earlier one's process lives on, as the later one.
    let lives =
        |process: &Process| process.is_recording() && !later.iter().any(|other| is_same_process(other, process));
    is_restart || (is_over && !earlier.iter().any(lives))
}

fn is_same_process(a: &Process, b: &Process) -> bool {
    a.os_process.is_some() && a.os_process == b.os_process
}

pub(super) fn first_start(attempt: &[Process]) -> Option<RankTime> {
    attempt.iter().filter_map(|process| process.started_ns).min()
}

pub(super) fn last_seen(attempt: &[Process]) -> Option<RankTime> {
    attempt.iter().filter_map(|process| process.updated_ns).max()
}

pub(super) fn descends_from(child: &[Process], parent: &[Process]) -> bool {
    let ancestors: HashSet<_> = child.iter().flat_map(|process| &process.ancestors).collect();
    if ancestors.is_empty() {
        return false;
    }
    let mut names = parent.iter().filter_map(|process| process.os_process.as_ref()).map(OsProcess::short_name);
    names.any(|name| ancestors.contains(&name))
}

/// Whether two attempts began together and have nothing that tells their ranks apart, so that each may hold the
/// other's.
pub(super) fn may_have_swapped_ranks(a: &[Process], b: &[Process]) -> bool {
    let first = &a[0];
    let second = &b[0];
    let has_store_id = |attempt: &[Process]| attempt.iter().any(|process| process.store_id.is_some());
    let look_alike = agree(&first.job_id, &second.job_id)
        && agree(&first.restart_count, &second.restart_count)
        && agree(&first.world_size, &second.world_size)
        && agree(&first.rendezvous, &second.rendezvous)
        && !(has_store_id(a) && has_store_id(b));
    if !look_alike || !begins_while_starting(a, b) || !begins_while_starting(b, a) {
        return false;
    }
    let has_several_ranks = |attempt: &[Process]| attempt.iter().any(|process| process.rank != attempt[0].rank);
    let has_one_host = |attempt: &[Process]| attempt.iter().all(|process| process.host == attempt[0].host);
    let have_own_hosts = has_one_host(a) && has_one_host(b) && first.host != second.host;
    (has_several_ranks(a) || has_several_ranks(b)) && !have_own_hosts && !descends_from(a, b) && !descends_from(b, a)
}

/// Whether `attempt` had begun by the time that the last rank of `other` did, and while `other` ran.
fn begins_while_starting(attempt: &[Process], other: &[Process]) -> bool {
    let first_recordings = other.chunk_by(|a, b| a.rank == b.rank).map(|recordings| &recordings[0]);
    let last_start = first_recordings.filter_map(|process| process.started_ns).max();
    let (Some(start), Some(last_start), Some(end)) = (first_start(attempt), last_start, last_seen(other)) else {
        return false;
    };
    start.0 <= last_start.0.saturating_add(SLACK_NS) && start < end
}
