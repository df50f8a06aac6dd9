//! Follows the waits to where they begin.
//!
//! Direct evidence comes first. Whoever waits for those ranks, however indirectly, is explained, and only the rest can
//! be in a collective that is stuck, or in a cycle. Nothing here knows whether the job hung at all.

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
