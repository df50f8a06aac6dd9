//! The calls of PyTorch's allocators that are redirected.
//!
//! The CPU allocator gets its blocks from the C library. The CUDA allocator reports each of its blocks to a function
//! for PyTorch's own profiler, whether or not that runs. Neither holds the GIL then, and the second holds its lock.

use std::ffi::{c_int, c_void};
use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::sync::atomic::{AtomicBool, AtomicI64, AtomicPtr};

use marey_format::internal::FailedAllocation;

use super::frames;
use crate::base::imports::{Hook, Redirected};
use crate::base::threads::contain_panic;
use crate::events::host::{Allocation, Event, Label};
use crate::session::Session;
use crate::session::ring::with_ring;

/// Smaller blocks of host memory are many, and add up to little.
const LEAST_HOST_BYTES: usize = 1024;
/// Of every tensor's storage.
const ALIGNMENT: usize = 64;
const REPORT: &str = "_ZN3c1027reportMemoryUsageToProfilerEPvlmmNS_6DeviceE";

static IS_TRACKING: AtomicBool = AtomicBool::new(false);
/// Since the hooks were installed. It falls below 0 if older tensors are freed.
static HOST_BYTES: AtomicI64 = AtomicI64::new(0);
static HAS_SEEN_HOST_BLOCK: AtomicBool = AtomicBool::new(false);

static ORIGINAL_ALLOCATE: AtomicPtr<c_void> = AtomicPtr::new(std::ptr::null_mut());
static ORIGINAL_FREE: AtomicPtr<c_void> = AtomicPtr::new(std::ptr::null_mut());
static ORIGINAL_REPORT: AtomicPtr<c_void> = AtomicPtr::new(std::ptr::null_mut());

type Allocate = unsafe extern "C" fn(*mut *mut c_void, usize, usize) -> c_int;
type Free = unsafe extern "C" fn(*mut c_void);
/// PyTorch's profiler may throw from it.
type Report = unsafe extern "C-unwind" fn(*mut c_void, i64, usize, usize, Device);

/// `c10::Device`.
#[repr(C)]
#[derive(Clone, Copy)]
struct Device {
    kind: i8,
    index: i8,
}

/// The allocators are as they were once this is dropped.
pub(crate) struct AllocatorHooks {
    _on_host: Option<Redirected>,
    on_device: Option<Redirected>,
}

impl AllocatorHooks {
    /// torch must have been imported.
    pub(crate) fn install() -> Self {
        HOST_BYTES.store(0, Relaxed);
        let hooks = [
            Hook { name: "posix_memalign", function: allocate as Allocate as _, original: &ORIGINAL_ALLOCATE },
            Hook { name: "free", function: free as Free as _, original: &ORIGINAL_FREE },
        ];
        let on_host = Redirected::new("libc10.so", &hooks);
        let has_both = |redirected: &Redirected| hooks.iter().all(|hook| redirected.redirects(hook.name));
        Self { _on_host: on_host.filter(has_both), on_device: None }
    }

    pub(crate) fn set_tracking(&self, is_tracking: bool) {
        IS_TRACKING.store(is_tracking, Relaxed);
    }

    pub(crate) fn add_device(&mut self) {
        let hooks = [Hook { name: REPORT, function: report as Report as _, original: &ORIGINAL_REPORT }];
        self.on_device = self.on_device.take().or_else(|| Redirected::new("libc10_cuda.so", &hooks));
    }

    /// `None` for a PyTorch that has an allocator of its own for host memory.
    pub(crate) fn host_bytes(&self) -> Option<i64> {
        HAS_SEEN_HOST_BLOCK.load(Relaxed).then(|| HOST_BYTES.load(Relaxed))
    }
}

impl Drop for AllocatorHooks {
    fn drop(&mut self) {
        IS_TRACKING.store(false, Relaxed);
    }
}

/// Keeps a request that has just failed on this thread. Its time and its stack are filled in here.
pub fn note_failed_allocation(failure: FailedAllocation) {
    let Some(session) = Session::current() else { return };
    let stack = frames::current().map(|stack| stack.in_words());
    let failure = FailedAllocation { time_ns: session.clock.now(), stack, ..failure };
    session.describe(|process| process.note_failure(failure));
}

unsafe extern "C" fn allocate(place: *mut *mut c_void, alignment: usize, bytes: usize) -> c_int {
    // SAFETY: the original was stored before this hook could be called, and has this signature.
    let status = unsafe {
        std::mem::transmute::<*mut c_void, Allocate>(ORIGINAL_ALLOCATE.load(Acquire))(place, alignment, bytes)
    };
    if status == libc::ENOMEM {
        let failure = FailedAllocation { requested_bytes: bytes as i64, ..FailedAllocation::default() };
        contain_panic(|| note_failed_allocation(failure));
    // The C library rounds a size up, so a somewhat smaller request may yet give a block that counts.
    } else if status == 0 && bytes >= LEAST_HOST_BYTES / 2 {
        // SAFETY: the call has succeeded, so the place holds a block of the C library's.
        let block = unsafe { place.read() };
        // SAFETY: the same.
        if let Some(size) = unsafe { counted_size(block) } {
            HOST_BYTES.fetch_add(size, Relaxed);
            HAS_SEEN_HOST_BLOCK.store(true, Relaxed);
            track(on_host(block, bytes as i64));
        }
    }
    status
}

unsafe extern "C" fn free(block: *mut c_void) {
    // SAFETY: what is given to `free` is null or a block of the C library's.
    if let Some(size) = unsafe { counted_size(block) } {
        HOST_BYTES.fetch_sub(size, Relaxed);
        // It is noted first, since another thread may get the same address at once.
        track(on_host(block, -size));
    }
    // SAFETY: the original was stored before this hook could be called, and has this signature.
    unsafe { std::mem::transmute::<*mut c_void, Free>(ORIGINAL_FREE.load(Acquire))(block) }
}

/// `None` for a block that is small, or is no tensor's.
///
/// # Safety
/// `block` must be null or a live block of the C library's.
#[inline]
unsafe fn counted_size(block: *mut c_void) -> Option<i64> {
    if !block.addr().is_multiple_of(ALIGNMENT) {
        return None;
    }
    // SAFETY: the caller's promise.
    let size = unsafe { libc::malloc_usable_size(block) };
    (size >= LEAST_HOST_BYTES).then_some(size as i64)
}

fn on_host(block: *mut c_void, bytes: i64) -> Allocation {
    Allocation { address: block.addr() as i64, bytes, stack: Label::EMPTY, device: None, allocated: 0, reserved: 0 }
}

unsafe extern "C-unwind" fn report(block: *mut c_void, bytes: i64, allocated: usize, reserved: usize, device: Device) {
    let (allocated, reserved) = (allocated as i64, reserved as i64);
    track(Allocation { device: Some(device.index.into()), allocated, reserved, ..on_host(block, bytes) });
    // SAFETY: the original was stored before this hook could be called, and has this signature.
    unsafe {
        let original = std::mem::transmute::<*mut c_void, Report>(ORIGINAL_REPORT.load(Acquire));
        original(block, bytes, allocated as usize, reserved as usize, device);
    }
}

#[inline]
fn track(mut allocation: Allocation) {
    if !IS_TRACKING.load(Relaxed) {
        return;
    }
    contain_panic(|| {
        with_ring(|ring| {
            if allocation.bytes > 0
                && let Some(stack) = frames::current()
            {
                allocation.stack = ring.stack_label(stack.fingerprint(), || stack.in_words());
            }
            ring.push_unless_flooded(Event::Allocation(allocation));
        });
    });
}
