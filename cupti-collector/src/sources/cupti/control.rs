//! Taking CUPTI, choosing what it records, and giving it back.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use crossbeam_queue::ArrayQueue;
use cupti_sys::*;
use marey_format::internal::DeviceSample;

use super::buffers;
use super::calls::{FUNCTIONS, Function};
use super::libraries::Libraries;
use super::other_clients::subscribe_if_free;
use crate::base::threads::lock;
use crate::events::host::Detail;
use crate::session::Session;

/// Never KERNEL, which serialises the GPU, nor GRAPH_TRACE, which replaces a graph's kernels for good.
const DEVICE_KINDS: &[u32] = &[
    CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL,
    CUPTI_ACTIVITY_KIND_MEMCPY,
    CUPTI_ACTIVITY_KIND_MEMCPY2,
    CUPTI_ACTIVITY_KIND_MEMSET,
];
const FULL_KINDS: &[u32] = &[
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
/// How long CUPTI stays on after the last wanted step. The device may still be working on that step, and a graph
/// that is replayed with CUPTI off overwrites the times of the replay before it.
const LINGER: Duration = Duration::from_secs(30);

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
    /// A bit for each device that has run work.
    pub used_devices: AtomicU64,
    /// From now on, CUPTI may give a graph's work the wrong correlation id.
    pub may_mislabel_graphs: AtomicBool,
    /// NVML's readings, on their way to the writer.
    pub samples: ArrayQueue<DeviceSample>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// Whether CUPTI is ours to use.
    is_held: bool,
    subscription: Option<usize>,
    wanted: Level,
    enabled: Level,
    /// Since when CUPTI has only lingered.
    unwanted_since: Option<Instant>,
}

/// How much CUPTI records.
#[derive(Clone, Copy, Default, PartialEq)]
pub(super) struct Level {
    pub detail: Detail,
    /// Whether the job has launched a collective.
    pub communicates: bool,
}

impl Level {
    fn is_on(self) -> bool {
        self.detail != Detail::Off
    }

    fn is_full(self) -> bool {
        self.detail == Detail::Full
    }

    fn records(self, function: &Function) -> bool {
        match self.detail {
            Detail::Off => false,
            Detail::Light => function.is_kept_in_light() || (self.communicates && function.may_carry_collective()),
            Detail::Full => true,
        }
    }
}

impl Control {
    pub(super) fn new(libraries: &'static Libraries, session: Arc<Session>) -> Self {
        Self {
            libraries,
            session,
            fences: AtomicU64::new(0),
            decoded_records: AtomicU64::new(0),
            used_devices: AtomicU64::new(0),
            may_mislabel_graphs: AtomicBool::new(false),
            samples: ArrayQueue::new(1024),
            state: Mutex::default(),
        }
    }

    pub(super) fn is_held(&self) -> bool {
        lock(&self.state).is_held
    }

    /// The error says which other client is in the way, or what CUPTI refused.
    pub(super) fn take_cupti(&self, kineto_has_run: bool) -> Result<(), String> {
        let cupti = &self.libraries.cupti;
        let mut state = lock(&self.state);
        if state.is_held {
            return Ok(());
        }
        HAS_TRACED.fetch_or(kineto_has_run, Relaxed);
        state.subscription = subscribe_if_free(cupti, kineto_has_run)?;
        // CUPTI refuses a second such call, even one that changes nothing.
        drop(cupti.use_system_thread_ids());
        // SAFETY: `request` supplies boxes of `u64`, which only `complete` takes back.
        if let Err(failure) = unsafe { cupti.register_buffers(buffers::request, buffers::complete) } {
            self.drop_subscription(&mut state);
            return Err(failure.to_string());
        }
        state.is_held = true;
        self.apply(&mut state);
        Ok(())
    }

    pub(super) fn change_level(&self, change: impl FnOnce(&mut Level)) {
        if self.session.is_recording() {
            let mut state = lock(&self.state);
            change(&mut state.wanted);
            self.apply(&mut state);
        }
    }

    /// Stops new records. Those under way still complete.
    pub(super) fn stop_recording(&self) {
        let mut state = lock(&self.state);
        state.is_held = false;
        self.apply(&mut state);
    }

    /// Leaves CUPTI as it is, since what is enabled now belongs to the client that has taken over.
    pub(super) fn stand_aside(&self) {
        let mut state = lock(&self.state);
        state.is_held = false;
        state.enabled = Level::default();
        self.drop_subscription(&mut state);
    }

    pub(super) fn unsubscribe(&self) {
        self.drop_subscription(&mut lock(&self.state));
    }

    fn drop_subscription(&self, state: &mut State) {
        if let Some(subscription) = state.subscription.take() {
            // SAFETY: it came from `subscribe`, and has just been taken out of the state.
            drop(unsafe { self.libraries.cupti.unsubscribe(subscription) });
        }
    }

    /// Has CUPTI record what is wanted, and makes a fence.
    fn apply(&self, state: &mut State) {
        let old = state.enabled;
        let mut new = if state.is_held { state.wanted } else { Level::default() };
        if state.is_held && old.is_on() && !new.is_on() {
            let since = state.unwanted_since.get_or_insert_with(Instant::now);
            if since.elapsed() < LINGER {
                new.detail = Detail::Light;
            }
        } else {
            state.unwanted_since = None;
        }
        if old != new {
            if old.is_on() != new.is_on() {
                self.switch_device_work(new.is_on());
            }
            self.switch_calls(new);
            if old.is_full() != new.is_full() {
                self.switch_full_detail(new.is_full());
            }
            state.enabled = new;
        }
        if new.is_on() {
            // The fence is a cheap call that is always recorded.
            self.libraries.driver.device_count();
            self.fences.fetch_add(1, Relaxed);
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
    fn switch_calls(&self, level: Level) {
        let cupti = &self.libraries.cupti;
        for &kind in API_KINDS {
            let outcome = cupti.switch_kind(kind, level.is_on());
            if !level.is_on() {
                continue;
            }
            if let Err(failure) = outcome {
                self.session.warn(&format!("kernels cannot be tied to their launches: {failure}"));
            }
            let mut wanted = [false; MAX_CALL_ID];
            for function in FUNCTIONS.iter().filter(|function| function.kind == kind && level.records(function)) {
                for &id in function.ids {
                    wanted[id as usize] = true;
                }
            }
            for (id, &is_wanted) in wanted.iter().enumerate().skip(1) {
                cupti.switch_call(kind, id as u32, is_wanted);
            }
        }
    }

    fn switch_full_detail(&self, is_on: bool) {
        let cupti = &self.libraries.cupti;
        for &kind in FULL_KINDS {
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
