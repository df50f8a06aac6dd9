//! Collectives that NCCL runs on the copy engines, with no kernel.
//!
//! From 2.28, NCCL may run an all-gather, all-to-all, gather or scatter on symmetric memory as copies between two
//! barriers. A barrier is a copy of a flag to the peers and a `cuStreamBatchMemOp` that waits for theirs. That call is
//! how such a collective is recognised, and the copies before the last of them are its work.
//!
//! Its row lasts from its first copy to its last, so it leaves out the closing wait for its peers, and the copies
//! become one row of `kernels`. With a non-blocking communicator the copies cannot be tied to it, so it has no times,
//! and the trace says so.

use marey_format::internal::{Kernel, RankTime, Table, words};
use marey_format::stored::UNFINISHED_KERNELS;
use rustc_hash::FxHashMap;

use super::launches::Launch;
use crate::assemble::collectives::{InFlight, Launched};
use crate::assemble::output::Output;
use crate::events::device::CallRole;

const BARRIERS_AROUND_COPIES: u32 = 2;

#[derive(Default)]
pub(crate) struct CopyEngine {
    /// The correlation id of each thread's latest copy.
    latest_copies: FxHashMap<i64, i64>,
    is_in_use: bool,
}

impl CopyEngine {
    /// The calls of one thread must come in order.
    #[inline]
    pub(crate) fn note_call(&mut self, launch: &Launch, in_flight: &mut InFlight) {
        if launch.role == CallRole::Memory {
            self.latest_copies.insert(launch.thread, launch.correlation);
        } else if launch.role == CallRole::PeerBarrier {
            for call in in_flight.open_at(launch.thread, launch.time) {
                let copies = call.copies.get_or_insert_default();
                copies.barriers += 1;
                copies.last_call = self.latest_copies.get(&launch.thread).copied();
                self.is_in_use = true;
            }
        }
    }

    pub(crate) fn forget_thread(&mut self, thread: i64) {
        self.latest_copies.remove(&thread);
    }

    /// False if the copy is no part of a collective. `launch` made or captured it.
    #[inline]
    pub(crate) fn absorb(
        &self,
        copy: &Kernel,
        launch: &Launch,
        replay: Option<RankTime>,
        in_flight: &mut InFlight,
    ) -> bool {
        if !self.is_in_use || launch.role != CallRole::Memory {
            return false;
        }
        let is_around = |call: &&mut Launched| {
            call.thread == launch.thread && call.replay == replay && call.was_open_at(launch.time)
        };
        let Some(call) = in_flight.on_device().rev().find(is_around) else { return false };
        let Some(copies) = &mut call.copies else { return false };
        if Some(launch.correlation) > copies.last_call {
            return false;
        }
        copies.add(copy);
        copies.has_last_copy |=
            copies.barriers >= BARRIERS_AROUND_COPIES && Some(launch.correlation) == copies.last_call;
        true
    }
}

/// Gives each collective whose last copy has come its times, and one row of device work. That row is of the kind and
/// has the name of NCCL's kernels, since it waits for peers as they do.
pub(crate) fn write_complete(in_flight: &mut InFlight, output: &mut Output) {
    for call in in_flight.on_device() {
        let Some(copies) = call.copies.take_if(|copies| copies.has_last_copy) else { continue };
        let Some(mut row) = copies.merged else { continue };
        let name = format!("nccl {} on copy engines", &output.tables.names[call.row.op]);
        row.name = output.tables.names.intern(&name);
        row.kind = words::KERNEL;
        if copies.is_unfinished {
            row.duration_ns = None;
            output.lose(UNFINISHED_KERNELS, 1);
        }
        call.run_in(&row);
        output.tables.kernels.push(row);
    }
}
