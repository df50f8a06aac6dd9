//! The functions that NCCL calls, and the descriptors that it passes them.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::sync::Mutex;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicU64};

use super::counts::Counts;
use crate::base::threads::{contain_panic, lock};
use crate::events::host::{Event, Label, NcclOperation};
use crate::session::ring::{Ring, with_ring};

const GROUP: u64 = 1;
const COLLECTIVE: u64 = 2;
const POINT_TO_POINT: u64 = 4;
const GROUP_OF_CALLS: u64 = 256;
const COLLECTIVE_CALL: u64 = 512;
const POINT_TO_POINT_CALL: u64 = 1024;
const KERNEL_LAUNCH: u64 = 2048;
const EVENTS: u64 = GROUP | COLLECTIVE | POINT_TO_POINT;
const EVENTS_V5: u64 = EVENTS | GROUP_OF_CALLS | COLLECTIVE_CALL | POINT_TO_POINT_CALL | KERNEL_LAUNCH;
const PARENT_OFFSET: usize = 8;
/// Where a call's descriptor says whether its stream is being captured into a graph.
const COLLECTIVE_CALL_CAPTURED_OFFSET: usize = 64;
const POINT_TO_POINT_CALL_CAPTURED_OFFSET: usize = 56;

/// Handles are numbers, since NCCL passes them on after their events have stopped. It never stops a null one.
const PLAIN_HANDLE: u64 = 1;
const LAUNCH_HANDLE: u64 = 2;
/// Handles rise in twos. The handle of a captured call is odd, which tells its operation that it is captured too.
static NEXT_HANDLE: AtomicU64 = AtomicU64::new(4);

static COMMUNICATORS: AtomicU64 = AtomicU64::new(0);

/// How many communicators NCCL has made with this plugin.
pub fn plugin_communicators() -> u64 {
    COMMUNICATORS.load(Relaxed)
}

static IS_REPORTING: AtomicBool = AtomicBool::new(false);
static MASK: Mutex<Mask> = Mutex::new(Mask { place: None, events: 0, communicators: 0 });

/// NCCL's one word that says which events it reports. It reads that at every call.
struct Mask {
    /// `None` while NCCL has no communicator with this plugin, and so may have been unloaded.
    place: Option<&'static AtomicI32>,
    events: c_int,
    communicators: usize,
}

impl Mask {
    fn apply(&self) {
        if let Some(place) = self.place {
            place.store(if IS_REPORTING.load(Relaxed) { self.events } else { 0 }, Relaxed);
        }
    }
}

/// NCCL's reports only describe kernels, so it is asked for none in the other steps.
pub(crate) fn report_events(is_on: bool) {
    if IS_REPORTING.swap(is_on, Relaxed) != is_on {
        lock(&MASK).apply();
    }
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

struct Communicator {
    /// Version 3 gives neither this nor `ranks` at the start; its id comes with each event.
    id: u64,
    ranks: i32,
    /// NCCL reports from one thread at a time as a rule, so nobody waits for this lock.
    counts: Mutex<Counts>,
}

unsafe extern "C" fn init_v3(context: Context, mask: *mut c_int) -> c_int {
    // SAFETY: NCCL passes valid places for both.
    unsafe { init(context, mask, EVENTS, 0, 0) }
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
    unsafe { init(context, mask, EVENTS, id, ranks) }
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
    unsafe { init(context, mask, EVENTS_V5, id, ranks) }
}

/// # Safety
/// Both pointers must be valid to write, and `mask` must stay so until the communicator is finalized.
unsafe fn init(context: Context, mask: *mut c_int, events: u64, id: u64, ranks: i32) -> c_int {
    // SAFETY: the caller's promise. The mask is a global of NCCL's, which it reads atomically.
    let place = unsafe {
        context.write(Box::into_raw(Box::new(Communicator { id, ranks, counts: Mutex::default() })));
        AtomicI32::from_ptr(mask)
    };
    let mut mask = lock(&MASK);
    *mask = Mask { place: Some(place), events: events as c_int, communicators: mask.communicators + 1 };
    mask.apply();
    COMMUNICATORS.fetch_add(1, Relaxed);
    0
}

unsafe extern "C" fn finalize(communicator: *mut Communicator) -> c_int {
    if !communicator.is_null() {
        // SAFETY: it came from `init`, and NCCL finalizes each communicator once.
        drop(unsafe { Box::from_raw(communicator) });
        let mut mask = lock(&MASK);
        mask.communicators -= 1;
        mask.place = mask.place.filter(|_| mask.communicators > 0);
    }
    0
}

/// Where the fields of one kind of event lie in the descriptor.
struct Offsets {
    communicator: Option<usize>,
    sequence: Option<usize>,
    function: usize,
    count: usize,
    peer: usize,
    dtype: usize,
    algorithm_and_protocol: Option<usize>,
}

const fn offsets(version: u8, kind: u64) -> Option<Offsets> {
    Some(match (version, kind) {
        (3, COLLECTIVE) => Offsets {
            communicator: Some(32),
            sequence: Some(40),
            function: 48,
            count: 72,
            peer: 80,
            dtype: 88,
            algorithm_and_protocol: Some(104),
        },
        (3, POINT_TO_POINT) => Offsets {
            communicator: Some(32),
            sequence: None,
            function: 40,
            count: 64,
            peer: 72,
            dtype: 56,
            algorithm_and_protocol: None,
        },
        (_, COLLECTIVE) => Offsets {
            communicator: None,
            sequence: Some(24),
            function: 32,
            count: 56,
            peer: 64,
            dtype: 72,
            algorithm_and_protocol: Some(88),
        },
        (_, POINT_TO_POINT) => Offsets {
            communicator: None,
            sequence: None,
            function: 24,
            count: 48,
            peer: 56,
            dtype: 40,
            algorithm_and_protocol: None,
        },
        _ => return None,
    })
}

unsafe extern "C" fn start_event<const VERSION: u8>(
    communicator: *mut Communicator,
    handle: *mut *mut c_void,
    descriptor: *const u8,
) -> c_int {
    // SAFETY: NCCL passes a descriptor that starts with its type and its parent's handle, and our context.
    let (kind, parent, communicator) = unsafe {
        let number = |offset: usize| descriptor.add(offset).cast::<u64>().read_unaligned();
        let (kind, parent) =
            if VERSION < 5 { (descriptor.read().into(), 0) } else { (number(0), number(PARENT_OFFSET)) };
        (kind, parent, communicator.as_ref())
    };
    // SAFETY: the descriptor of each kind of call has a C `bool` at its offset.
    let is_captured_call = unsafe {
        match kind {
            COLLECTIVE_CALL => descriptor.add(COLLECTIVE_CALL_CAPTURED_OFFSET).read() != 0,
            POINT_TO_POINT_CALL => descriptor.add(POINT_TO_POINT_CALL_CAPTURED_OFFSET).read() != 0,
            _ => false,
        }
    };
    let id = match kind {
        GROUP_OF_CALLS | COLLECTIVE_CALL | POINT_TO_POINT_CALL => {
            NEXT_HANDLE.fetch_add(2, Relaxed) + u64::from(is_captured_call)
        }
        KERNEL_LAUNCH => LAUNCH_HANDLE,
        _ => PLAIN_HANDLE,
    };
    // SAFETY: NCCL passes a valid place for the handle, and never follows it.
    unsafe { handle.write(std::ptr::without_provenance_mut(id as usize)) };
    contain_panic(|| {
        // NCCL does not count what is captured, since not every rank reports the replays.
        let sequence = match (offsets(VERSION, kind), communicator) {
            (Some(offsets), Some(communicator)) if parent % 2 == 0 => {
                // SAFETY: the offsets are those of this version and this type of event.
                Some(unsafe { count_operation(descriptor, &offsets, communicator) })
            }
            _ => None,
        };
        with_ring(|ring| match (offsets(VERSION, kind), communicator) {
            (Some(offsets), Some(communicator)) => {
                // SAFETY: the offsets are those of this version and this type of event.
                let operation = unsafe { read_operation(descriptor, &offsets, communicator, ring) };
                ring.push(Event::NcclSequence(sequence));
                ring.push(Event::NcclOperation(NcclOperation { call: parent, ..operation }));
            }
            (_, Some(communicator)) if kind == KERNEL_LAUNCH => {
                ring.push(Event::NcclLaunching { group: parent, communicator: communicator.id });
            }
            _ if matches!(kind, COLLECTIVE_CALL | POINT_TO_POINT_CALL) => {
                ring.push(Event::NcclCall { call: id, group: parent });
            }
            _ if kind == GROUP => ring.push(Event::NcclPlan),
            _ => {}
        });
    });
    0
}

/// Returns the operation's sequence number.
///
/// # Safety
/// `descriptor` must be laid out as `offsets` says.
unsafe fn count_operation(descriptor: *const u8, offsets: &Offsets, communicator: &Communicator) -> i64 {
    let mut counts = lock(&communicator.counts);
    // SAFETY: the caller's promise. The function's name is null or one of NCCL's static strings.
    let sequence = unsafe {
        let function = descriptor.add(offsets.function).cast::<*const c_char>().read_unaligned();
        let function = if function.is_null() { &[] } else { CStr::from_ptr(function).to_bytes() };
        match offsets.sequence {
            Some(offset) => counts.number_collective(function, descriptor.add(offset).cast::<u64>().read_unaligned()),
            None => counts.number_message(function, descriptor.add(offsets.peer).cast::<i32>().read_unaligned()),
        }
    };
    sequence as i64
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
            call: 0,
        }
    }
}

/// An operation's stop means only that it was enqueued; its times come from its kernel.
extern "C" fn stop_event(handle: *mut c_void) -> c_int {
    if handle.addr() as u64 == LAUNCH_HANDLE {
        contain_panic(|| _ = with_ring(|ring| ring.push(Event::NcclLaunched)));
    }
    0
}

extern "C" fn record_event_state(_: *mut c_void, _: c_int, _: *mut c_void) -> c_int {
    0
}
