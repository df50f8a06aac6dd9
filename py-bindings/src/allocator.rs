//! The module's memory. `.cargo/config.toml` has the allocator's settings.

use mimalloc::MiMalloc;

/// With the C library's allocator, the recorder's threads would take the lock of the job's heap, and tidy up after its
/// tensors. This one also reuses the large blocks of an analysis, which spares page faults.
#[global_allocator]
static ALLOCATOR: MiMalloc = MiMalloc;

/// Gives free memory back to the system when it is dropped. The allocator would do so only when it is next used,
/// which in a notebook may be never.
pub(crate) struct ReturnsMemory;

impl Drop for ReturnsMemory {
    fn drop(&mut self) {
        mimalloc::collect(true);
    }
}
