//! PyTorch's operators, through its RecordFunction callbacks, with no torch headers.
//!
//! The few fields that move between versions are found by [`SelfTest`], and whatever it cannot confirm is not read.

mod abi;
mod callbacks;
mod self_test;

use std::sync::OnceLock;
use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::sync::atomic::{AtomicI64, AtomicU64};
use std::time::{Duration, Instant};

use abi::{Layout, Library};
pub use self_test::{Capabilities, Probe, SelfTest};

use crate::record::Detail;

static TORCH: OnceLock<(&'static Library, Layout)> = OnceLock::new();
static OPEN_GLOO_SPANS: AtomicI64 = AtomicI64::new(0);

/// A Gloo worker wakes whoever waits for it before it ends its span. Without this, the last collective before the
/// trace is closed or read could look unfinished. One that really is unfinished costs the whole, short wait.
pub(crate) fn let_gloo_spans_end() {
    let deadline = Instant::now() + Duration::from_millis(100);
    while OPEN_GLOO_SPANS.load(Acquire) > 0 && Instant::now() < deadline {
        std::thread::sleep(Duration::from_micros(200));
    }
}

/// `Light` observes user scopes, which costs an operator nothing; `Full` observes operators as well.
pub fn set_operator_detail(detail: Detail) {
    static REGISTERED: [AtomicU64; 3] = [const { AtomicU64::new(0) }; 3];
    let Some((library, layout)) = TORCH.get() else { return };
    let wanted = [detail != Detail::Off, detail == Detail::Full, detail == Detail::Full];
    for ((slot, callback), wanted) in REGISTERED.iter().zip(callbacks::all(layout)).zip(wanted) {
        match (slot.load(Relaxed), wanted) {
            (0, true) => slot.store(library.add(callback), Relaxed),
            (1.., false) => library.remove(slot.swap(0, Relaxed)),
            _ => {}
        }
    }
}

/// The next RecordFunction handle and PyTorch's id of this thread, or zeros. A Gloo span gets its handle inside the
/// call that launches it, so handles drawn before and after that call tell which launch it belongs to.
pub(crate) fn draw_handle() -> (u64, u8) {
    let Some((library, Layout { handle: Some(offset), .. })) = TORCH.get() else { return (0, 0) };
    // SAFETY: the self-test found the handle at this offset, and the thread id at its own.
    library
        .with_user_scope(|function| unsafe { (function.field(*offset), function.field::<u64>(abi::THREAD_ID) as u8) })
}
