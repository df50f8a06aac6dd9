//! What Python knows of memory: its own stack, the model's tensors, and a device's failed requests.

use marey_collector::internal::{self as collector, FrameProbe, KnownFrame};
use marey_format::internal::FailedAllocation;
use pyo3::prelude::*;

pub(super) fn register(module: &Bound<PyModule>) -> PyResult<()> {
    module.add_function(wrap_pyfunction!(find_frames, module)?)?;
    module.add_function(wrap_pyfunction!(note_live_block, module)?)?;
    module.add_function(wrap_pyfunction!(note_failed_allocation, module)?)
}

/// `frames` has the address of each frame's code and its last instruction, from the caller's outwards.
#[pyfunction]
fn find_frames(frames: Vec<(usize, i32)>, file: usize, name: usize, code_type: usize, code_bytes: usize) -> bool {
    let frames = frames.into_iter().map(|(code, offset)| KnownFrame { code, offset }).collect();
    collector::find_frames(&FrameProbe { frames, file, name, code_type, code_bytes })
}

#[pyfunction]
fn note_live_block(device: Option<i32>, address: i64, size: i64, category: &str, module: &str) {
    collector::note_live_block(device, address, size, category, module);
}

#[pyfunction]
fn note_failed_allocation(device: i32, requested: i64, allocated: i64, reserved: i64, free: i64, capacity: i64) {
    collector::note_failed_allocation(FailedAllocation {
        device: Some(device),
        requested_bytes: requested,
        allocated_bytes: Some(allocated),
        reserved_bytes: Some(reserved),
        free_bytes: Some(free),
        capacity_bytes: Some(capacity),
        ..FailedAllocation::default()
    });
}
