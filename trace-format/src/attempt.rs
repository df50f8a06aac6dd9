//! Telling the runs in one folder apart.

use std::collections::{HashMap, HashSet};

use crate::process::{HEARTBEAT, Process};

/// Allows for clocks that differ between hosts, and for ranks that do not start recording at the same instant.
const SLACK_NS: i64 = 2_000_000_000;

/// The processes of one run of the job.
struct Attempt {
    processes: Vec<Process>,
    ranks: HashSet<i32>,
    store: Option<String>,
    end_ns: i64,
}

/// Groups processes into attempts, oldest first. Each is ordered by rank, and a rank's recordings by time.
pub(crate) fn group(mut processes: Vec<Process>) -> Vec<Vec<Process>> {
    processes.sort_by(|a, b| (a.started_ns, &a.name).cmp(&(b.started_ns, &b.name)));
    // Ranks may reach one store by different names, so only a name that some rank 0 has tells jobs apart.
    let leaders = processes.iter().filter(|process| process.rank == 0);
    let stores: HashSet<_> = leaders.filter_map(|process| process.rendezvous.clone()).collect();
    let mut attempts = Vec::<Attempt>::new();
    let mut attempt_of = HashMap::new();
    for process in processes {
        // The files that one import read for a rank are its windows.
        let is_known = process.os_process.is_some() || process.source.is_some();
        let identity = is_known.then(|| (process.os_process.clone(), process.rank, process.world_size));
        let recorded_before = identity.as_ref().and_then(|identity| attempt_of.get(identity).copied());
        let store = process.rendezvous.clone().filter(|store| stores.contains(store));
        let admits = |attempt: &Attempt| agree(&attempt.store, &store) && attempt.admits(&process);
        let index = recorded_before.or_else(|| attempts.iter().rposition(admits));
        let index = index.unwrap_or_else(|| {
            attempts.push(Attempt { processes: Vec::new(), ranks: HashSet::new(), store: None, end_ns: i64::MIN });
            attempts.len() - 1
        });
        attempt_of.extend(identity.map(|identity| (identity, index)));
        attempts[index].store = attempts[index].store.take().or(store);
        attempts[index].add(process);
    }
    let by_rank = |mut attempt: Attempt| {
        attempt.processes.sort_by_key(|process| process.rank);
        attempt.processes
    };
    attempts.into_iter().map(by_rank).collect()
}

/// Whether one attempt was over when another began, rather than a job that ran beside it.
pub fn ran_before(earlier: &[Process], later: &[Process]) -> bool {
    let (first, second) = (&earlier[0], &later[0]);
    let is_restart =
        first.job_id == second.job_id && first.restart_count.zip(second.restart_count).is_some_and(|it| it.0 < it.1);
    let end = earlier.iter().filter_map(|process| process.updated_ns).max();
    let start = later.iter().filter_map(|process| process.started_ns).min();
    let is_over = end.zip(start).is_none_or(|(end, start)| end <= start) && !earlier.iter().any(Process::is_recording);
    is_restart || is_over
}

fn agree<T: PartialEq>(a: &Option<T>, b: &Option<T>) -> bool {
    a.is_none() || b.is_none() || a == b
}

impl Attempt {
    fn admits(&self, process: &Process) -> bool {
        let first = &self.processes[0];
        agree(&first.job_id, &process.job_id)
            && agree(&first.restart_count, &process.restart_count)
            && agree(&first.world_size, &process.world_size)
            && !self.ranks.contains(&process.rank)
            && process.started_ns.is_none_or(|started| started.0 <= self.end_ns)
    }

    fn add(&mut self, process: Process) {
        let unseen_ns = if process.closed { 0 } else { HEARTBEAT.as_nanos() as i64 };
        let end_ns = process.updated_ns.map_or(i64::MAX, |updated| updated.0.saturating_add(unseen_ns + SLACK_NS));
        self.end_ns = self.end_ns.max(end_ns);
        self.ranks.insert(process.rank);
        self.processes.push(process);
    }
}
