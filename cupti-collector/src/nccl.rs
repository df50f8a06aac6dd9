//! NCCL's profiler plugin, in its versions 3, 4 and 5.
//!
//! Straight after launching a kernel, on the same thread, NCCL starts a group and then each operation that the kernel
//! carries. Only those events are asked for: the others instrument the kernel, or fire for each channel.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use crate::contain_panic;
use crate::record::{Event, Label, NcclOperation};
use crate::ring::{Ring, with_ring};

const GROUP: u64 = 1;
const COLLECTIVE: u64 = 2;
const POINT_TO_POINT: u64 = 4;

static COMMUNICATORS: AtomicU64 = AtomicU64::new(0);

/// How many communicators NCCL has made with this plugin.
pub fn plugin_communicators() -> u64 {
    COMMUNICATORS.load(Relaxed)
}

#[repr(C)]
struct Plugin<Init> {
    name: &'static u8,
    init: Init,
    start_event: unsafe extern "C" fn(*mut Communicator, *mut *mut c_void, *const u8) -> c_int,
    stop_event: extern "C" fn(*mut c_void) -> c_int,
    record_event_state: extern "C" fn(*mut c_void, c_int, *mut c_void) -> c_int,
    finalize: unsafe extern "C" fn(*mut Communicator) -> c_int,
}

type Context = *mut *mut Communicator;
type InitV3 = unsafe extern "C" fn(Context, *mut c_int) -> c_int;
type InitV4 =
    unsafe extern "C" fn(Context, *mut c_int, *const c_char, u64, c_int, c_int, c_int, *const c_void) -> c_int;
type InitV5 =
    unsafe extern "C" fn(Context, u64, *mut c_int, *const c_char, c_int, c_int, c_int, *const c_void) -> c_int;

#[unsafe(export_name = "ncclProfiler_v3")]
static V3: Plugin<InitV3> = plugin::<3, _>(init_v3);
#[unsafe(export_name = "ncclProfiler_v4")]
static V4: Plugin<InitV4> = plugin::<4, _>(init_v4);
#[unsafe(export_name = "ncclProfiler_v5")]
static V5: Plugin<InitV5> = plugin::<5, _>(init_v5);

const fn plugin<const VERSION: u8, Init>(init: Init) -> Plugin<Init> {
    Plugin {
        name: &c"marey".to_bytes_with_nul()[0],
        init,
        start_event: start_event::<VERSION>,
        stop_event,
        record_event_state,
        finalize,
    }
}

/// Version 3 gives neither at the start; its id comes with each event.
struct Communicator {
    id: u64,
    ranks: i32,
}

unsafe extern "C" fn init_v3(context: Context, mask: *mut c_int) -> c_int {
    // SAFETY: NCCL passes valid places for both.
    unsafe { init(context, mask, 0, 0) }
}

unsafe extern "C" fn init_v4(
    context: Context,
    mask: *mut c_int,
    _: *const c_char,
    id: u64,
    _: c_int,
    ranks: c_int,
    _: c_int,
    _: *const c_void,
) -> c_int {
    // SAFETY: NCCL passes valid places for both.
    unsafe { init(context, mask, id, ranks) }
}

unsafe extern "C" fn init_v5(
    context: Context,
    id: u64,
    mask: *mut c_int,
    _: *const c_char,
    _: c_int,
    ranks: c_int,
    _: c_int,
    _: *const c_void,
) -> c_int {
    // SAFETY: NCCL passes valid places for both.
    unsafe { init(context, mask, id, ranks) }
}

/// # Safety
/// Both pointers must be valid to write.
unsafe fn init(context: Context, mask: *mut c_int, id: u64, ranks: i32) -> c_int {
    // SAFETY: the caller's promise.
    unsafe {
        context.write(Box::into_raw(Box::new(Communicator { id, ranks })));
        mask.write((GROUP | COLLECTIVE | POINT_TO_POINT) as c_int);
    }
    COMMUNICATORS.fetch_add(1, Relaxed);
    0
}

unsafe extern "C" fn finalize(communicator: *mut Communicator) -> c_int {
    if !communicator.is_null() {
        // SAFETY: it came from `init`, and NCCL finalizes each communicator once.
        drop(unsafe { Box::from_raw(communicator) });
    }
    0
}

/// Where the fields of one kind of event lie in the descriptor.
struct Offsets {
    communicator: Option<usize>,
    function: usize,
    count: usize,
    peer: usize,
    dtype: usize,
    algorithm_and_protocol: Option<usize>,
}

const fn offsets(version: u8, kind: u64) -> Option<Offsets> {
    let (communicator, function, count, peer, dtype, algorithm_and_protocol) = match (version, kind) {
        (3, COLLECTIVE) => (Some(32), 48, 72, 80, 88, Some(104)),
        (3, POINT_TO_POINT) => (Some(32), 40, 64, 72, 56, None),
        (_, COLLECTIVE) => (None, 32, 56, 64, 72, Some(88)),
        (_, POINT_TO_POINT) => (None, 24, 48, 56, 40, None),
        _ => return None,
    };
    Some(Offsets { communicator, function, count, peer, dtype, algorithm_and_protocol })
}

unsafe extern "C" fn start_event<const VERSION: u8>(
    communicator: *mut Communicator,
    handle: *mut *mut c_void,
    descriptor: *const u8,
) -> c_int {
    // SAFETY: NCCL passes a valid place for the handle, a descriptor that starts with its type, and our context.
    let (kind, communicator) = unsafe {
        // Never followed, by NCCL or by us. NCCL skips the children of an event whose handle is null.
        handle.write(std::ptr::dangling_mut());
        let kind = if VERSION < 5 { descriptor.read().into() } else { descriptor.cast::<u64>().read_unaligned() };
        (kind, communicator.as_ref())
    };
    contain_panic(|| {
        with_ring(|ring| match (offsets(VERSION, kind), communicator) {
            (Some(offsets), Some(communicator)) => {
                // SAFETY: the offsets are those of this version and this type of event.
                let operation = unsafe { read_operation(descriptor, &offsets, communicator, ring) };
                ring.push(Event::NcclOperation(operation));
            }
            _ if kind == GROUP => ring.push(Event::NcclPlan),
            _ => {}
        });
    });
    0
}

/// Reads only the members of the event's own type: NCCL's shims between versions leave the rest uninitialised.
///
/// # Safety
/// `descriptor` must be laid out as `offsets` says.
unsafe fn read_operation(
    descriptor: *const u8,
    offsets: &Offsets,
    communicator: &Communicator,
    ring: &mut Ring,
) -> NcclOperation {
    // SAFETY: the caller's promise. The strings are null or NCCL's own static ones.
    unsafe {
        let number = |offset: usize| descriptor.add(offset).cast::<u64>().read_unaligned();
        let mut text = |offset: usize| {
            let text = descriptor.add(offset).cast::<*const c_char>().read_unaligned();
            if text.is_null() { Label::EMPTY } else { ring.label(CStr::from_ptr(text).to_bytes()) }
        };
        NcclOperation {
            communicator: offsets.communicator.map_or(communicator.id, number),
            function: text(offsets.function),
            dtype: text(offsets.dtype),
            algorithm: offsets.algorithm_and_protocol.map_or(Label::EMPTY, &mut text),
            protocol: offsets.algorithm_and_protocol.map_or(Label::EMPTY, |offset| text(offset + 8)),
            count: number(offsets.count),
            peer: descriptor.add(offsets.peer).cast::<i32>().read_unaligned(),
            ranks: communicator.ranks,
        }
    }
}

/// A stop means only that the operation was enqueued; its times come from its kernel.
extern "C" fn stop_event(_: *mut c_void) -> c_int {
    0
}

extern "C" fn record_event_state(_: *mut c_void, _: c_int, _: *mut c_void) -> c_int {
    0
}
