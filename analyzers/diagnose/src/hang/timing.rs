//! Whether a recorded job stood still, and what the heartbeats say of each process.

use std::collections::HashSet;

use marey_format::internal::{HEARTBEAT, Nanos, RankTime};

use super::records::{Life, Record, Records};
use super::result::State;
use super::waits::Waits;

/// Journals are written in less than this, so a job that is moving has been seen to move within it.
pub(super) const JOURNAL_LAG: Nanos = Nanos::from_millis(2000);
const SHORTEST_TIMEOUT: Nanos = Nanos::from_millis(5000);
/// The timeout is at least this many of the job's usual steps, and this many of its longest recent collective.
const STEPS_IN_TIMEOUT: i64 = 3;
const COLLECTIVES_IN_TIMEOUT: i64 = 2;

pub(super) struct Timing {
    /// How long the job was seen to stand still. `None` in an import, which has no heartbeat.
    pub still_for: Option<Nanos>,
    /// A job that stands still for this long is hung.
    pub timeout: Nanos,
    last_progress: RankTime,
    is_any_alive: bool,
    is_any_closed: bool,
}

impl Timing {
    pub(super) fn measure(records: &Records, waits: &Waits, now: RankTime) -> Self {
        let callers = waits.iter().flat_map(|wait| &wait.waiting);
        let held_up: HashSet<_> = callers.map(|caller| (caller.rank, caller.index)).collect();
        let mut last_progress = None;
        let mut last_sign_of_life = None;
        let mut timeout = SHORTEST_TIMEOUT;
        for record in records.iter() {
            for (index, call) in record.indexed_calls() {
                last_progress = last_progress.max(call.launch());
                // The end of a call that failed is no progress.
                if !held_up.contains(&(record.rank(), index)) {
                    last_progress = last_progress.max(call.end());
                    timeout = timeout.max(multiple(call.row.duration_ns, COLLECTIVES_IN_TIMEOUT));
                }
            }
            last_progress = last_progress.max(record.last_mark);
            // The one step of a job that marks none says nothing of its pace.
            if record.last_mark > record.process.started_ns {
                timeout = timeout.max(multiple(record.usual_step, STEPS_IN_TIMEOUT));
            }
            let sign_of_life = if record.life == Life::Alive { Some(now) } else { record.process.updated_ns };
            last_sign_of_life = last_sign_of_life.max(sign_of_life);
        }

        let last_progress = last_progress.unwrap_or_default();
        let still_for = (last_sign_of_life.unwrap_or(last_progress) - last_progress).max(Nanos(0));
        let is_import = records.any_is(Life::Dumped) || records.any_is(Life::Imported);
        Self {
            still_for: if is_import { None } else { Some(still_for) },
            timeout,
            last_progress,
            is_any_alive: records.any_is(Life::Alive),
            is_any_closed: records.any_is(Life::Closed),
        }
    }

    pub(super) fn has_timed_out(&self) -> bool {
        self.still_for.is_some_and(|still_for| still_for >= self.timeout)
    }

    /// What became of a rank that others wait for, and that waits for nobody.
    pub(super) fn state_of_absent(&self, record: &Record) -> State {
        let lived_on = record.process.updated_ns.map_or(Nanos(0), |updated| updated - self.last_progress);
        let longest_silence = Nanos(HEARTBEAT.as_nanos() as i64) + JOURNAL_LAG;
        let missed_a_beat = self.still_for.is_some_and(|still_for| still_for - lived_on > longest_silence);
        let went_first = self.is_any_alive || missed_a_beat || (self.is_any_closed && !self.has_timed_out());
        match record.life {
            Life::Dumped | Life::Imported => State::NeverCalled,
            Life::Alive => State::StuckOnHost,
            Life::Closed | Life::Killed if lived_on >= self.timeout => State::StuckOnHost,
            Life::Closed => State::Exited,
            Life::Killed if went_first => State::Dead,
            Life::Killed => State::NeverCalled,
        }
    }
}

fn multiple(length: Option<Nanos>, factor: i64) -> Nanos {
    Nanos(length.unwrap_or_default().0.saturating_mul(factor))
}
