//! Divides a stretch of time among the things that were under way in it.

use std::ops::Range;

use marey_format::internal::{Nanos, RankTime, SUMMARISED_KINDS, Table, words};
use marey_graph::{Intervals, extent, length};

use super::recording::Input;

/// Claims on time. Where several hold, the one that was added first wins.
#[derive(Default)]
pub(crate) struct Claims(Vec<Claim>);

struct Claim {
    kind: &'static str,
    /// The times of this claim and of all earlier ones.
    claimed_so_far: Intervals,
}

/// How much of a stretch of time goes to one kind.
pub(crate) struct Part {
    pub kind: &'static str,
    pub length: Nanos,
}

impl Claims {
    pub(crate) fn add(&mut self, kind: &'static str, times: impl IntoIterator<Item = Range<RankTime>>) {
        let earlier = self.0.last().map_or(&[][..], |claim| claim.claimed_so_far.as_slice());
        let claimed_so_far = earlier.iter().cloned().chain(times).collect();
        self.0.push(Claim { kind, claimed_so_far });
    }

    /// Each claim's part of `time`, and then what is left, as the kind `rest`. Parts of no length are left out.
    pub(crate) fn divide(&self, time: &Range<RankTime>, rest: &'static str) -> Vec<Part> {
        let running_totals = self.0.iter().map(|claim| (claim.kind, claim.claimed_so_far.length_in(time)));
        let mut parts = Vec::new();
        let mut given = Nanos(0);
        for (kind, total) in running_totals.chain([(rest, length(time))]) {
            if total > given {
                parts.push(Part { kind, length: total - given });
                given = total;
            }
        }
        parts
    }
}

/// Claims what keeps the main thread from training: compilation, checkpoints, evaluation, garbage collection and
/// loading.
pub(crate) fn claim_pauses(input: &Input, claims: &mut Claims) {
    // The order is that of the columns of `steps`, so that the tables and the wall time agree.
    for kind in SUMMARISED_KINDS {
        // A garbage collection on any thread holds the GIL.
        let times = input.span_times(kind, |thread, _| thread == input.main_thread() || kind == words::GC);
        claims.add(words::ALL[kind.index()], times);
    }
}

/// The calls in which the main thread waits for a device.
pub(crate) fn waits_for_device(input: &Input) -> Vec<Range<RankTime>> {
    let main = input.main_thread();
    let mut waits = input.span_times(words::API, |thread, name| thread == main && name.contains("Synchronize"));
    // A `light` step has its waits only in the table `syncs`, with no thread.
    if input.tables.steps.detail.iter().any(|detail| detail == Some(words::LIGHT)) {
        for row in input.tables.syncs.rows() {
            if matches!(row.kind, words::EVENT_SYNC | words::STREAM_SYNC | words::DEVICE_SYNC) {
                waits.extend(extent(row.start_ns, row.duration_ns));
            }
        }
    }
    waits
}
