//! Rows for blocks of memory.

use marey_format::internal::{self as format, RankTime, Table};

use crate::assemble::output::Output;
use crate::events::host::{Allocation, LiveBlock};

pub(crate) fn add_allocation(event: &Allocation, thread: i64, time: RankTime, step: Option<i64>, output: &mut Output) {
    let stack = output.name(event.stack);
    output.tables.allocations.push(format::Allocation {
        step,
        start_ns: time,
        thread: Some(thread),
        device: event.device,
        address: Some(event.address),
        bytes: event.bytes,
        allocated_bytes: event.device.map(|_| event.allocated),
        reserved_bytes: event.device.map(|_| event.reserved),
        stack,
        ..format::Allocation::default()
    });
}

pub(crate) fn add_live(event: &LiveBlock, time: RankTime, step: Option<i64>, output: &mut Output) {
    let &LiveBlock { device, address, bytes, .. } = event;
    let (category, module) = (output.name(event.category), output.name(event.module));
    let row =
        format::LiveBlock { step, start_ns: time, device, address, bytes, category, module, ..Default::default() };
    output.tables.live_blocks.push(row);
}
