//! Telling the runs in one folder apart.

use std::collections::{HashMap, HashSet};

use crate::process::{HEARTBEAT, Process};

/// Allows for clocks that differ between hosts, and for ranks that do not start recording at the same instant.
const SLACK_NS: i64 = 2_000_000_000;

/// The processes of one run of the job.
struct Attempt {
    processes: Vec<Process>,
    ranks: HashSet<i32>,
    end_ns: i64,
}

/// Groups processes into attempts, oldest first. Each is ordered by rank, and a rank's recordings by time.
pub(crate) fn group(mut processes: Vec<Process>) -> Vec<Vec<Process>> {
    processes.sort_by(|a, b| (a.started_ns, &a.name).cmp(&(b.started_ns, &b.name)));
    let mut attempts = Vec::<Attempt>::new();
    let mut attempt_of = HashMap::new();
    for process in processes {
        // The files that one import read for a rank are its windows.
        let is_known = process.os_process.is_some() || process.source.is_some();
        let identity = is_known.then(|| (process.os_process.clone(), process.rank, process.world_size));
        let recorded_before = identity.as_ref().and_then(|identity| attempt_of.get(identity).copied());
        let index = recorded_before.or_else(|| attempts.iter().rposition(|attempt| attempt.admits(&process)));
        let index = index.unwrap_or_else(|| {
            attempts.push(Attempt { processes: Vec::new(), ranks: HashSet::new(), end_ns: i64::MIN });
            attempts.len() - 1
        });
        attempt_of.extend(identity.map(|identity| (identity, index)));
        attempts[index].add(process);
    }
    let by_rank = |mut attempt: Attempt| {
        attempt.processes.sort_by_key(|process| process.rank);
        attempt.processes
    };
    attempts.into_iter().map(by_rank).collect()
}

impl Attempt {
    fn admits(&self, process: &Process) -> bool {
        fn agree<T: PartialEq>(a: &Option<T>, b: &Option<T>) -> bool {
            a.is_none() || b.is_none() || a == b
        }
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
