//! Whether a recorded job stood still, and what its heartbeats say of each process.

use std::collections::HashSet;

use marey_format::internal::{HEARTBEAT, Nanos, RankTime};

use super::records::{Job, Life, Record};
use super::waits::Waits;
use super::{LAG, State};

const LEAST_PATIENCE: Nanos = Nanos::from_millis(5000);
/// A job is hung after this many of its usual steps, and this many of its longest recent communication.
const PATIENCE: (i64, i64) = (3, 2);

pub(super) struct Timing {
    /// `None` in an import, which has no heartbeat.
    pub still: Option<Nanos>,
    pub patience: Nanos,
    pub is_long: bool,
    moved: RankTime,
    is_any_alive: bool,
    is_any_closed: bool,
}

impl Timing {
    pub(super) fn of(job: &Job, waits: &Waits, now: RankTime) -> Self {
        let held: HashSet<_> = waits.all.iter().flat_map(|wait| &wait.waiting).map(|it| (it.rank, it.at)).collect();
        let (mut moved, mut seen, mut patience) = (None, None, LEAST_PATIENCE);
        let times = |length: Option<Nanos>, factor| Nanos(length.unwrap_or_default().0.saturating_mul(factor));
        for (&rank, record) in &job.records {
            for (at, call) in record.calls.iter().enumerate() {
                // The end of a call that failed is no progress.
                let is_held = held.contains(&(rank, at));
                moved = moved.max(call.launch()).max(call.end().filter(|_| !is_held));
                patience = patience.max(times(call.row.duration_ns.filter(|_| !is_held), PATIENCE.1));
            }
            moved = moved.max(record.last_mark);
            // The one step of a job that marks none says nothing of its pace.
            let usual = record.usual_step.filter(|_| record.last_mark > record.process.started_ns);
            patience = patience.max(times(usual, PATIENCE.0));
            seen = seen.max(if record.life == Life::Alive { Some(now) } else { record.process.updated_ns });
        }
        let has = |life| job.records.values().any(|record| record.life == life);
        let (moved, is_import) = (moved.unwrap_or_default(), has(Life::Dumped) || has(Life::Imported));
        let still = (!is_import).then(|| (seen.unwrap_or(moved) - moved).max(Nanos(0)));
        let is_long = still.is_some_and(|still| still >= patience);
        Self { still, patience, is_long, moved, is_any_alive: has(Life::Alive), is_any_closed: has(Life::Closed) }
    }

    /// Of a rank that is wanted elsewhere, and waits for nobody.
    pub(super) fn state(&self, record: &Record) -> State {
        let lived_on = record.process.updated_ns.map_or(Nanos(0), |updated| updated - self.moved);
        let missed_a_beat = self.still.is_some_and(|still| still - lived_on > Nanos(HEARTBEAT.as_nanos() as i64) + LAG);
        let went_first = self.is_any_alive || missed_a_beat || (self.is_any_closed && !self.is_long);
        match record.life {
            Life::Dumped | Life::Imported => State::NeverCalled,
            Life::Alive => State::StuckOnHost,
            _ if lived_on >= self.patience => State::StuckOnHost,
            Life::Closed => State::Exited,
            Life::Gone if went_first => State::Dead,
            Life::Gone => State::NeverCalled,
        }
    }
}
