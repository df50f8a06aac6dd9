//! Collectives that NCCL runs on the copy engines, with no kernel.
//!
//! From 2.28, NCCL may run an all-gather, all-to-all, gather or scatter on symmetric memory as copies between two
//! barriers. A barrier is a copy of a flag to the peers and a `cuStreamBatchMemOp` that waits for theirs. That call is
//! how such a collective is recognised, and the copies before the last of them are its work.

use marey_format::internal::{Kernel, RankTime, Table, words};
use rustc_hash::FxHashMap;

use super::Output;
use super::collectives::{InFlight, Launched};
use super::launches::Launch;
use crate::cupti::Role;

const BARRIERS_AROUND_COPIES: u32 = 2;

#[derive(Default)]
pub(super) struct CopyEngine {
    /// The correlation id of each thread's latest copy.
    latest_copies: FxHashMap<i64, i64>,
    is_in_use: bool,
}

/// What is known of one collective's copies.
#[derive(Clone, Default)]
pub(super) struct Copies {
    barriers: u32,
    /// The correlation id of the last call that copies for it.
    last_call: Option<i64>,
    has_last_copy: bool,
    is_unfinished: bool,
    /// The row that stands for all the copies so far.
    merged: Option<Kernel>,
}

impl CopyEngine {
    /// The calls of one thread must come in order.
    #[inline]
    pub(super) fn note_call(&mut self, launch: &Launch, in_flight: &mut InFlight) {
        if launch.role == Role::Memory {
            self.latest_copies.insert(launch.thread, launch.correlation);
        } else if launch.role == Role::PeerBarrier {
            for call in in_flight.open_at(launch.thread, launch.time) {
                let copies = call.copies.get_or_insert_default();
                copies.barriers += 1;
                copies.last_call = self.latest_copies.get(&launch.thread).copied();
                self.is_in_use = true;
            }
        }
    }

    pub(super) fn forget_thread(&mut self, thread: i64) {
        self.latest_copies.remove(&thread);
    }

    /// False if the copy is no part of a collective. `launch` made or captured it.
    #[inline]
    pub(super) fn absorb(
        &self,
        copy: &Kernel,
        launch: &Launch,
        replay: Option<RankTime>,
        in_flight: &mut InFlight,
    ) -> bool {
        if !self.is_in_use || launch.role != Role::Memory {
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

impl Copies {
    fn add(&mut self, copy: &Kernel) {
        self.is_unfinished |= copy.duration_ns.is_none();
        let Some(merged) = &mut self.merged else {
            self.merged = Some(*copy);
            return;
        };
        let end = end_of(merged).max(end_of(copy));
        merged.start_ns = merged.start_ns.into_iter().chain(copy.start_ns).min();
        merged.duration_ns = merged.start_ns.zip(end).map(|(start, end)| end - start);
        merged.bytes = merged.bytes.zip(copy.bytes).map(|(before, more)| before.saturating_add(more));
    }
}

/// Gives each collective whose last copy has come its times, and one row of device work. That row is of the kind and
/// has the name of NCCL's kernels, since it waits for peers as they do.
pub(super) fn write_complete(in_flight: &mut InFlight, output: &mut Output) {
    for call in in_flight.on_device() {
        let Some(copies) = call.copies.take_if(|copies| copies.has_last_copy) else { continue };
        let Some(mut row) = copies.merged else { continue };
        let name = format!("nccl {} on copy engines", &output.tables.names[call.row.op]);
        row.name = output.tables.names.intern(&name);
        row.kind = words::KERNEL;
        if copies.is_unfinished {
            row.duration_ns = None;
            output.lose("kernels_or_copies_were_not_seen_to_finish", 1);
        }
        call.run_in(&row);
        output.tables.kernels.push(row);
    }
}

fn end_of(work: &Kernel) -> Option<RankTime> {
    Some(work.start_ns? + work.duration_ns?)
}
