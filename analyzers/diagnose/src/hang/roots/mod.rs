//! Follows the waits to where they begin.
//!
//! Direct evidence comes first. Whoever waits for those ranks, however indirectly, is explained, and only the rest can
//! be in a collective that is stuck, or in a cycle. Nothing here knows whether the job hung at all.
//!
//! In a cycle, a rank that stopped calling before its peers is the root. Behind a stuck collective that does not hold
//! for the first or the last rank, which often stop early to log a loss. If most of a cycle is in one collective, only
//! the rest are deadlocked. They are only suspects if ranks have several calls open, if another has only sends open, or
//! if one has only posted an `irecv`: without frames or stacks, which JSON dumps lack, a rank that posted one and then
//! got stuck on the host looks like a rank in `recv`.
//!
//! A rank that never called is only a suspect if something else explains its open calls, or if its dump has no entry of
//! a group that also passes messages. So is a rank that is stuck in the same kernel as others, or whose record lost
//! rows. A rank with no record is a culprit only if it is the only one, and nothing else explains the wait.

mod absent;
mod arrived;
mod cycles;
mod direct;
mod found;
mod search;

use super::records::Records;
use super::result::State;
use super::timing::Timing;
use super::waits::Waits;
use found::Root;
pub(super) use found::Roots;
use search::Search;

pub(super) fn find(records: &Records, waits: &Waits, timing: &Timing) -> Roots {
    let mut search = Search::new(records, waits);
    direct::find_mismatches(&mut search);
    direct::find_stuck_kernels(&mut search);
    direct::find_left_behind(&mut search);
    let outrun = absent::find_absent(&mut search, timing);
    search.explain_waiters();

    arrived::find_stopped_short(&mut search);
    search.explain_waiters();
    arrived::find_stuck_collectives(&mut search);
    search.explain_waiters();
    arrived::find_unrecorded(&mut search);
    search.explain_waiters();
    absent::blame_outrun(&mut search, &outrun);
    search.explain_waiters();

    cycles::find_cycles(&mut search);
    for &rank in &records.unrecorded {
        search.add(rank, Root::suspect(State::NoRecord, "left no record."));
    }
    search.roots
}
