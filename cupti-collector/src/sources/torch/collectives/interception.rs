//! The kernel in front of each c10d operator, and putting it in and taking it out.

use std::cell::Cell;
use std::ffi::{CString, c_void};
use std::sync::OnceLock;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::time::Duration;

use super::dispatcher::{BoxedKernel, Call, OperatorHandle, Registration, Route, Stack};
use super::groups::{self, GroupOnDevice};
use super::payload::{Layout, Payload};
use super::report::{CollectiveCall, collective_returned, launch_collective};
use super::self_test::{CONFIRMED, Confirmed};
use crate::base::threads::contain_panic;
use crate::events::host::Carrier;
use crate::session::Session;
use crate::sources::torch::abi::Value;

/// If no other thread has made a call for this long, none is taken to be about to.
const QUIET: Duration = Duration::from_millis(20);

/// A c10d operator, and the positions of its arguments.
#[derive(Debug)]
pub struct CollectiveOperator {
    pub name: CString,
    /// The format's name for it.
    pub op: String,
    pub argument_count: usize,
    pub group_at: usize,
    /// The argument whose bytes count.
    pub payload_at: Option<usize>,
    pub peer_at: Option<usize>,
    pub tag_at: Option<usize>,
    /// It returns only when it is over.
    pub blocks: bool,
}

static OPERATORS: OnceLock<Vec<CollectiveOperator>> = OnceLock::new();
/// The [`Registration`] of the kernels, or 0. Not behind a lock, which a fork could leave held for good.
static REGISTRATION: AtomicUsize = AtomicUsize::new(0);
static IS_LISTENING: AtomicBool = AtomicBool::new(false);
/// How many calls have entered and left the kernels since they were put in.
static ENTERED: AtomicU64 = AtomicU64::new(0);
static LEFT: AtomicU64 = AtomicU64::new(0);

thread_local! {
    static ENTERED_HERE: Cell<u64> = const { Cell::new(0) };
    /// Python has just been asked to describe the group of this thread's next call.
    static HAS_ASKED: Cell<bool> = const { Cell::new(false) };
}

/// A kernel is given no state of ours, so each operator has a function of its own.
macro_rules! kernels {
    ($($index:literal)*) => { [$(kernel::<$index> as BoxedKernel),*] };
}
const KERNELS: [BoxedKernel; 24] = kernels!(0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15 16 17 18 19 20 21 22 23);

/// Each operator must have a kernel under the unused key, which calls `meet_group` and then the operator again. The
/// operators are the same at every call, and calls must not overlap.
pub fn hook_collectives(operators: Vec<CollectiveOperator>) -> Result<(), String> {
    let confirmed = CONFIRMED.get().ok_or("the self-test has not passed")?;
    let operators = OPERATORS.get_or_init(|| operators);
    if operators.len() > KERNELS.len() {
        return Err(format!("at most {} operators can be hooked", KERNELS.len()));
    }
    if REGISTRATION.load(Relaxed) == 0 {
        let kernels = operators.iter().map(|operator| operator.name.as_c_str()).zip(KERNELS);
        REGISTRATION.store(confirmed.dispatcher.register(c"c10d", kernels)?.0, Relaxed);
    }
    IS_LISTENING.store(true, SeqCst);
    Ok(())
}

/// The dispatcher's table does not change in one go, and a call that meets it halfway fails. So while other threads are
/// making calls the kernels stay, and only pass them on. They stay in a forked child too, where a lost thread may hold
/// torch's lock.
pub fn unhook_collectives() {
    IS_LISTENING.store(false, SeqCst);
    let Some(confirmed) = CONFIRMED.get().filter(|_| Session::recording_id() != 0) else { return };
    let entered = ENTERED.load(SeqCst);
    if entered != ENTERED_HERE.get() {
        std::thread::sleep(QUIET);
    }
    if [&ENTERED, &LEFT].iter().all(|count| count.load(SeqCst) == entered)
        && let library @ 1.. = REGISTRATION.swap(0, Relaxed)
    {
        confirmed.dispatcher.unregister(Registration(library));
    }
}

unsafe extern "C-unwind" fn kernel<const INDEX: usize>(
    _: *const c_void,
    operator: *const OperatorHandle,
    keys: u64,
    stack: *mut Stack,
) {
    if let (Some(confirmed), Some(operators)) = (CONFIRMED.get(), OPERATORS.get()) {
        // SAFETY: this kernel was registered for that operator, once both were set.
        unsafe { observe(confirmed, &operators[INDEX], Call { operator, keys, stack }) };
    }
}

/// Notes the end of a call, also when an exception unwinds through it.
struct Visit {
    /// Set if the call's launch was reported.
    carrier: Option<Carrier>,
    has_failed: bool,
}

impl Visit {
    fn begin() -> Self {
        ENTERED.fetch_add(1, SeqCst);
        ENTERED_HERE.set(ENTERED_HERE.get() + 1);
        Self { carrier: None, has_failed: true }
    }
}

impl Drop for Visit {
    fn drop(&mut self) {
        HAS_ASKED.set(false);
        if let Some(carrier) = self.carrier {
            contain_panic(|| collective_returned(carrier, self.has_failed));
        }
        LEFT.fetch_add(1, SeqCst);
    }
}

/// # Safety
/// `call` must be a boxed kernel's own call of `operator`.
unsafe fn observe(Confirmed { dispatcher, keys, layout }: &Confirmed, operator: &CollectiveOperator, call: Call) {
    let mut visit = Visit::begin();
    let has_asked = HAS_ASKED.replace(false);
    let route = keys.route(call.keys);
    // SAFETY: the caller's promise. The positions are from the operator's schema, and the arguments are read before the
    // call is passed on, which happens once.
    unsafe {
        if IS_LISTENING.load(SeqCst) && !route.is_meta {
            let arguments = call.arguments(operator.argument_count);
            match groups::find(layout.group_address(&arguments[operator.group_at]), route.is_on_gpu) {
                Some(group) => {
                    contain_panic(|| visit.carrier = Some(report(operator, &group, route, layout, arguments)))
                }
                None if has_asked => {}
                None => {
                    HAS_ASKED.set(true);
                    return dispatcher.pass_on(call, keys.unused);
                }
            }
        }
        dispatcher.pass_on(Call { keys: call.keys & keys.later, ..call }, route.key);
    }
    visit.has_failed = false;
}

/// # Safety
/// The arguments must be the live ones of this operator.
unsafe fn report(
    operator: &CollectiveOperator,
    group: &GroupOnDevice,
    route: Route,
    layout: &Layout,
    arguments: &[Value],
) -> Carrier {
    // SAFETY: the caller's promise.
    let payload = operator.payload_at.map_or_else(Payload::default, |at| unsafe { layout.measure(&arguments[at]) });
    let is_message = operator.tag_at.is_some();
    let carrier = if operator.blocks { Carrier::Call } else { group.carriers[usize::from(is_message)] };
    launch_collective(&CollectiveCall {
        op: &operator.op,
        group: &group.name,
        dtype: payload.dtype,
        bytes: if route.is_dense { payload.bytes } else { -1 },
        peer: operator.peer_at.and_then(|at| group.ranks.get(arguments[at].payload).copied()),
        tag: operator.tag_at.map_or(0, |at| arguments[at].payload as i32),
        carrier,
        is_batched: carrier == Carrier::Device && (is_message || operator.name.to_bytes().ends_with(b"coalesced_")),
    });
    carrier
}
