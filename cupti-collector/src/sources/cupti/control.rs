//! Taking CUPTI, turning its records on and off, and giving it back.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex};

use cupti_sys::*;

use super::buffers;
use super::calls::{FENCE, FUNCTIONS};
use super::libraries::Libraries;
use super::other_clients::subscribe_if_free;
use crate::base::threads::lock;
use crate::session::Session;

/// Never KERNEL, which serialises the GPU, nor GRAPH_TRACE, which replaces a graph's kernels for good.
const DEVICE_KINDS: &[u32] = &[
    CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL,
    CUPTI_ACTIVITY_KIND_MEMCPY,
    CUPTI_ACTIVITY_KIND_MEMCPY2,
    CUPTI_ACTIVITY_KIND_MEMSET,
];
const OTHER_KINDS: &[u32] = &[
    CUPTI_ACTIVITY_KIND_SYNCHRONIZATION,
    CUPTI_ACTIVITY_KIND_CUDA_EVENT,
    CUPTI_ACTIVITY_KIND_MARKER,
    CUPTI_ACTIVITY_KIND_OVERHEAD,
];
const API_KINDS: &[u32] = &[CUPTI_ACTIVITY_KIND_RUNTIME, CUPTI_ACTIVITY_KIND_DRIVER];
/// Above every function's callback id. CUPTI refuses those that it does not know.
const MAX_CALL_ID: usize = 1200;
const CUPTI_12_8: u32 = 26;
/// This release mended the correlation ids of graph launches in every tracing session after a process's first.
const CUPTI_13_1_UPDATE_1: u32 = 130_101;

/// Whether marey or torch.profiler has had kernel records on in this process.
static HAS_TRACED: AtomicBool = AtomicBool::new(false);

/// One recording's use of CUPTI, as the job's threads, the monitor's and the writer all see it.
pub(super) struct Control {
    pub libraries: &'static Libraries,
    pub session: Arc<Session>,
    /// How many fences were made while kernels were being recorded.
    pub fences: AtomicU64,
    /// How many calls, kernels, copies and memsets have been decoded.
    pub decoded_records: AtomicU64,
    /// From now on, CUPTI may give a graph's work the wrong correlation id.
    pub may_mislabel_graphs: AtomicBool,
    /// CUPTI has been detached, so its next correlation ids begin anew.
    pub has_restarted: AtomicBool,
    /// The device may be hung, or a buffer may still point into CUPTI's memory.
    must_stay_attached: AtomicBool,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// Whether CUPTI is ours to use.
    is_held: bool,
    /// Whether it has been ours since it was last detached.
    is_attached: bool,
    is_recording: bool,
    /// Another client has taken over, and keeps it.
    is_displaced: bool,
    subscription: Option<usize>,
}

impl Control {
    pub(super) fn new(libraries: &'static Libraries, session: Arc<Session>) -> Self {
        Self {
            libraries,
            session,
            fences: AtomicU64::new(0),
            decoded_records: AtomicU64::new(0),
            may_mislabel_graphs: AtomicBool::new(false),
            has_restarted: AtomicBool::new(false),
            must_stay_attached: AtomicBool::new(false),
            state: Mutex::default(),
        }
    }

    pub(super) fn is_held(&self) -> bool {
        lock(&self.state).is_held
    }

    pub(super) fn is_recording(&self) -> bool {
        lock(&self.state).is_recording
    }

    /// False if another client has taken over.
    pub(super) fn start_recording(&self, kineto_has_run: bool) -> Result<bool, String> {
        let mut state = lock(&self.state);
        if state.is_displaced {
            return Ok(false);
        }
        if !state.is_held {
            self.take_cupti(&mut state, kineto_has_run)?;
        }
        self.switch(&mut state, true);
        Ok(true)
    }

    fn take_cupti(&self, state: &mut State, kineto_has_run: bool) -> Result<(), String> {
        let cupti = &self.libraries.cupti;
        HAS_TRACED.fetch_or(kineto_has_run, Relaxed);
        state.subscription = subscribe_if_free(cupti, kineto_has_run)?;
        // CUPTI refuses a second such call, even one that changes nothing.
        drop(cupti.use_system_thread_ids());
        // SAFETY: `request` supplies boxes of `u64`, which only `complete` takes back.
        if let Err(failure) = unsafe { cupti.register_buffers(buffers::request, buffers::complete) } {
            self.drop_subscription(state);
            return Err(failure.to_string());
        }
        state.is_held = true;
        state.is_attached = true;
        Ok(())
    }

    /// The fence is a cheap call that is always recorded.
    pub(super) fn fence(&self) {
        if self.is_recording() && self.libraries.driver.has_started() {
            self.libraries.driver.device_count();
            self.fences.fetch_add(1, Relaxed);
        }
    }

    /// Stops new records. Those under way still complete.
    pub(super) fn stop_recording(&self) {
        self.switch(&mut lock(&self.state), false);
    }

    pub(super) fn give_back(&self) {
        let mut state = lock(&self.state);
        state.is_held = false;
        self.drop_subscription(&mut state);
    }

    /// Leaves CUPTI as it is, since what is enabled now belongs to the client that has taken over.
    pub(super) fn stand_aside(&self) {
        let mut state = lock(&self.state);
        self.drop_subscription(&mut state);
        *state = State { is_displaced: true, ..State::default() };
    }

    pub(super) fn keep_attached(&self) {
        self.must_stay_attached.store(true, Relaxed);
    }

    /// Does nothing while CUPTI is held, or if another client has subscribed since.
    pub(super) fn detach(&self) {
        if self.must_stay_attached.load(Relaxed) {
            return;
        }
        let mut state = lock(&self.state);
        if state.is_held || !std::mem::take(&mut state.is_attached) {
            return;
        }
        // SAFETY: CUPTI has been released, so it has none of our buffers, and all that it filled have been decoded.
        match unsafe { self.libraries.cupti.detach_after(FENCE, || _ = self.libraries.driver.device_count()) } {
            Ok(()) => self.has_restarted.store(true, Relaxed),
            Err(failure) => _ = self.session.note(&format!("CUPTI stays attached after its steps: {failure}")),
        }
    }

    fn drop_subscription(&self, state: &mut State) {
        if let Some(subscription) = state.subscription.take() {
            // SAFETY: it came from `subscribe`, and has just been taken out of the state.
            drop(unsafe { self.libraries.cupti.unsubscribe(subscription) });
        }
    }

    fn switch(&self, state: &mut State, is_on: bool) {
        if std::mem::replace(&mut state.is_recording, is_on) != is_on {
            self.switch_device_work(is_on);
            self.switch_calls(is_on);
            self.switch_other_kinds(is_on);
        }
    }

    fn switch_device_work(&self, is_on: bool) {
        let cupti = &self.libraries.cupti;
        if is_on {
            let is_restart = HAS_TRACED.swap(true, Relaxed);
            if is_restart && cupti.version < CUPTI_13_1_UPDATE_1 {
                self.may_mislabel_graphs.store(true, Relaxed);
            }
        }
        for &kind in DEVICE_KINDS {
            if let Err(failure) = cupti.switch_kind(kind, is_on)
                && is_on
            {
                self.session.warn(&format!("some GPU work is not recorded: {failure}"));
            }
        }
    }

    /// The header says that listing calls is enough, but CUPTI 13.0 then records none. So the kind goes on, which
    /// brings in every call, and the unwanted ones go off. Before 12.5 they cannot, and the decoder drops them.
    fn switch_calls(&self, is_on: bool) {
        let cupti = &self.libraries.cupti;
        for &kind in API_KINDS {
            let outcome = cupti.switch_kind(kind, is_on);
            if !is_on {
                continue;
            }
            if let Err(failure) = outcome {
                self.session.warn(&format!("kernels cannot be tied to their launches: {failure}"));
            }
            let mut wanted = [false; MAX_CALL_ID];
            for &id in FUNCTIONS.iter().filter(|function| function.kind == kind).flat_map(|function| function.ids) {
                wanted[id as usize] = true;
            }
            for (id, &is_wanted) in wanted.iter().enumerate().skip(1) {
                cupti.switch_call(kind, id as u32, is_wanted);
            }
        }
    }

    fn switch_other_kinds(&self, is_on: bool) {
        let cupti = &self.libraries.cupti;
        for &kind in OTHER_KINDS {
            // Up to 12.8 event records come with the waits, and asking for them by name is an error.
            let may_fail = kind == CUPTI_ACTIVITY_KIND_CUDA_EVENT && cupti.version <= CUPTI_12_8;
            if let Err(failure) = cupti.switch_kind(kind, is_on)
                && is_on
                && !may_fail
            {
                self.session.note(&format!("CUPTI's records of kind {kind} are missing: {failure}"));
            }
        }
        if is_on {
            cupti.record_idle_queries(false);
        }
    }
}
