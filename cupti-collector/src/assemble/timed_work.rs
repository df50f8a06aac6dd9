//! The rows of the steps that are timed by events: when the main stream was surely busy, and when each transfer ran.
//!
//! A stream is surely busy from the moment that a point is recorded until it reaches that point. Before that moment it
//! may have been running dry, which events cannot tell, so a `busy` row never begins earlier.

use std::collections::BTreeMap;

use marey_format::internal::{Kernel, NameId, Nanos, RankTime, Table, words};
use rustc_hash::FxHashMap;

use crate::assemble::collectives::InFlight;
use crate::assemble::host::steps::StepLog;
use crate::assemble::output::Output;
use crate::events::host::{Point, PointId, PointRole};

/// An idle stream reaches a point within this of its recording, the error of the clocks included.
const IDLE_DELAY: Nanos = Nanos(50_000);
/// Past this, the oldest points are taken to be lost.
const MOST_QUEUED: usize = 1 << 15;

#[derive(Default)]
pub(crate) struct TimedWork {
    /// The points that have yet to be reached.
    queued: BTreeMap<PointId, Queued>,
    /// By the point before each.
    transfers: BTreeMap<PointId, Transfer>,
    /// When each stream reached its latest point.
    last_reached: FxHashMap<i64, RankTime>,
}

struct Queued {
    point: Point,
    recorded: RankTime,
    step: Option<i64>,
}

#[derive(Default)]
struct Transfer {
    start: Option<RankTime>,
    /// The launch ids of the collectives that it carries, which are known at the point after it.
    calls: Vec<i64>,
    op: Option<NameId>,
}

impl TimedWork {
    pub(crate) fn record(
        &mut self,
        point: Point,
        thread: i64,
        time: RankTime,
        steps: &mut StepLog,
        in_flight: &mut InFlight,
    ) {
        match point.role {
            PointRole::AfterWork | PointRole::AfterWait => {}
            PointRole::BeforeTransfer => _ = self.transfers.insert(point.id, Transfer::default()),
            PointRole::AfterTransfer(start) => self.load(start, &point, thread, false, in_flight),
            PointRole::AfterReplay(start) => {
                self.load(start, &point, thread, true, in_flight);
                // Inside a graph, work and waiting cannot be told apart.
                let has_collectives = self.transfers.get(&start).is_some_and(|transfer| !transfer.calls.is_empty());
                if has_collectives || in_flight.may_have_replayed_unseen_calls() {
                    steps.note_hidden_waiting(false);
                }
            }
        }
        self.queued.insert(point.id, Queued { point, recorded: time, step: steps.current() });
        if self.queued.len() > MOST_QUEUED {
            self.queued.pop_first();
        }
        if self.transfers.len() > MOST_QUEUED {
            self.transfers.pop_first();
        }
    }

    /// Gives a transfer the calls that the thread has made since its last one.
    fn load(&mut self, start: PointId, end: &Point, thread: i64, is_replay: bool, in_flight: &mut InFlight) {
        let Some(transfer) = self.transfers.get_mut(&start) else { return };
        for (id, call) in in_flight.awaiting_transfer(thread, is_replay) {
            call.row.device = Some(end.device);
            call.row.stream = Some(end.stream);
            call.cover(transfer.start, None);
            call.begin_part();
            transfer.op =
                Some(if transfer.op.is_none_or(|op| op == call.row.op) { call.row.op } else { words::UNKNOWN });
            transfer.calls.push(id);
        }
    }

    pub(crate) fn reach(&mut self, id: PointId, time: RankTime, in_flight: &mut InFlight, output: &mut Output) {
        let Some(queued) = self.queued.remove(&id) else { return };
        let previous = self.last_reached.get(&queued.point.stream).copied();
        // The fit of the clocks may have moved in between.
        let time = time.max(previous.unwrap_or(time));
        self.last_reached.insert(queued.point.stream, time);
        match queued.point.role {
            PointRole::AfterWait => {}
            PointRole::AfterWork => write_busy(&queued, previous, time, output),
            PointRole::BeforeTransfer => {
                write_busy(&queued, previous, time, output);
                let Some(transfer) = self.transfers.get_mut(&id) else { return };
                transfer.start = Some(time);
                in_flight.change_each(&transfer.calls, |call| call.cover(Some(time), None));
            }
            PointRole::AfterTransfer(start) | PointRole::AfterReplay(start) => {
                let Some(transfer) = self.transfers.remove(&start) else { return };
                if transfer.calls.is_empty() && queued.point.role == PointRole::AfterReplay(start) {
                    return write_busy(&queued, previous, time, output);
                }
                write_transfer(&queued, &transfer, time, output);
                in_flight.change_each(&transfer.calls, |call| call.end_part(time));
            }
        }
    }
}

fn row_ending_at(queued: &Queued, start: RankTime, end: RankTime) -> Kernel {
    Kernel {
        step: queued.step,
        start_ns: Some(start),
        duration_ns: Some(end - start),
        device: Some(queued.point.device),
        stream: Some(queued.point.stream),
        ..Kernel::default()
    }
}

/// `previous` is when the stream reached the point before this one.
fn write_busy(queued: &Queued, previous: Option<RankTime>, reached: RankTime, output: &mut Output) {
    if queued.step.is_none() || !queued.point.is_on_main || reached - queued.recorded <= IDLE_DELAY {
        return;
    }
    let start = queued.recorded.max(previous.unwrap_or(queued.recorded));
    output.tables.kernels.push(Kernel {
        name: words::BUSY,
        kind: words::BUSY,
        busy_ns: Some(reached - start),
        launch_ns: Some(queued.recorded),
        ..row_ending_at(queued, start, reached)
    });
}

fn write_transfer(queued: &Queued, transfer: &Transfer, end: RankTime, output: &mut Output) {
    let (Some(start), Some(_)) = (transfer.start, queued.step) else { return };
    let names = &mut output.tables.names;
    let name = names.intern(&format!("nccl {} between events", &names[transfer.op.unwrap_or(words::UNKNOWN)]));
    output.tables.kernels.push(Kernel { name, kind: words::KERNEL, ..row_ending_at(queued, start, end) });
}
