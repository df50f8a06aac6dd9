//! The buffers that CUPTI fills. Its callbacks may run under its own lock, so they take no lock, and as a
//! rule only move a pointer.

use std::ffi::c_void;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{LazyLock, OnceLock};

use crossbeam_queue::ArrayQueue;
use cupti_sys::Cupti;

/// Small, since one running kernel holds back its whole buffer. No other client is likely to use this size, which
/// is how a buffer of theirs is told from ours.
const BUFFER_BYTES: usize = (256 << 10) + 64;
const MAX_COMPLETED: usize = 256;
const MAX_SPARE: usize = 32;

type Memory = Box<[u64; BUFFER_BYTES / 8]>;

pub(super) struct Completed {
    memory: Memory,
    valid_bytes: usize,
}

pub(super) struct Pool {
    spare: ArrayQueue<Memory>,
    pub completed: ArrayQueue<Completed>,
    /// How many buffers CUPTI holds now.
    pub lent: AtomicU64,
    /// How many buffers CUPTI has ever handed to us, whoever supplied them.
    pub returned: AtomicU64,
    /// The records in buffers that found the writer too far behind.
    pub discarded: AtomicU64,
    /// The records in buffers that an earlier client left with CUPTI, which goes on filling them.
    pub foreign: AtomicU64,
    /// To count those records with.
    cupti: OnceLock<&'static Cupti>,
}

pub(super) static POOL: LazyLock<Pool> = LazyLock::new(|| Pool {
    spare: ArrayQueue::new(MAX_SPARE),
    completed: ArrayQueue::new(MAX_COMPLETED),
    lent: AtomicU64::new(0),
    returned: AtomicU64::new(0),
    discarded: AtomicU64::new(0),
    foreign: AtomicU64::new(0),
    cupti: OnceLock::new(),
});

impl Pool {
    pub(super) fn is_lending(&self) -> bool {
        self.lent.load(Relaxed) > 0
    }

    /// Forgets whatever an earlier recording left behind.
    pub(super) fn reset(&self, cupti: &'static Cupti) {
        while let Some(buffer) = self.completed.pop() {
            buffer.recycle();
        }
        self.cupti.get_or_init(|| cupti);
        self.discarded.store(0, Relaxed);
        self.foreign.store(0, Relaxed);
    }
}

impl Completed {
    pub(super) fn bytes(&self) -> &[u8] {
        // SAFETY: the memory is initialised, and `valid_bytes` was clamped to its size.
        unsafe { std::slice::from_raw_parts(self.memory.as_ptr().cast(), self.valid_bytes) }
    }

    pub(super) fn recycle(self) {
        drop(POOL.spare.push(self.memory));
    }
}

/// Always supplies a buffer: a null buffer can crash CUPTI before 12.9.
pub(super) unsafe extern "C" fn request(buffer: *mut *mut u8, size: *mut usize, max_records: *mut usize) {
    let fresh = || vec![0; BUFFER_BYTES / 8].try_into().expect("the length is the array's");
    let memory: Memory = POOL.spare.pop().unwrap_or_else(fresh);
    POOL.lent.fetch_add(1, Relaxed);
    // SAFETY: CUPTI passes valid places for the three results.
    unsafe {
        buffer.write(Box::into_raw(memory).cast());
        size.write(BUFFER_BYTES);
        max_records.write(0);
    }
}

pub(super) unsafe extern "C" fn complete(_: *mut c_void, _: u32, buffer: *mut u8, size: usize, valid_bytes: usize) {
    if buffer.is_null() {
        return;
    }
    POOL.returned.fetch_add(1, Relaxed);
    let valid_bytes = valid_bytes.min(size);
    if size != BUFFER_BYTES {
        // SAFETY: CUPTI has just completed it, and nobody else is told so who could free it.
        let records = unsafe { count_records(std::slice::from_raw_parts(buffer, valid_bytes)) };
        POOL.foreign.fetch_add(records, Relaxed);
        return;
    }
    // SAFETY: a buffer of this size came from `request`, and CUPTI hands each back once.
    let memory = unsafe { Box::from_raw(buffer.cast()) };
    if let Err(refused) = POOL.completed.push(Completed { memory, valid_bytes }) {
        // SAFETY: CUPTI has just completed it.
        POOL.discarded.fetch_add(unsafe { count_records(refused.bytes()) }, Relaxed);
        refused.recycle();
    }
    // One that was written off in a takeover may still come back.
    _ = POOL.lent.fetch_update(Relaxed, Relaxed, |lent| lent.checked_sub(1));
}

/// Walking a buffer is the one call that CUPTI expects from inside its callback.
///
/// # Safety
/// `bytes` must be the valid part of a buffer that CUPTI filled.
unsafe fn count_records(bytes: &[u8]) -> u64 {
    let mut records = 0;
    if let Some(cupti) = POOL.cupti.get() {
        // SAFETY: the caller's promise.
        unsafe { cupti.find_records(bytes, |_| records += 1) };
    }
    records
}
