//! The blocks that PyTorch's allocators give out and take back, each with Python's stack, and the requests that fail.

mod frame_layout;
mod frames;
mod hooks;

use crate::events::host::{Event, LiveBlock};
use crate::session::ring::with_ring;
pub use frame_layout::{FrameProbe, KnownFrame};
pub use frames::find_frames;
pub(crate) use hooks::AllocatorHooks;
pub use hooks::note_failed_allocation;

/// Says that a tensor's storage is in use now, and what for.
pub fn note_live_block(device: Option<i32>, address: i64, bytes: i64, category: &str, module: &str) {
    with_ring(|ring| {
        let (category, module) = (ring.label(category.as_bytes()), ring.label(module.as_bytes()));
        ring.push_unless_flooded(Event::Live(LiveBlock { device, address, bytes, category, module }));
    });
}
