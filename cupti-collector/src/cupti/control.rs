//! Taking CUPTI, choosing what it records, and giving it back.

use std::path::PathBuf;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::{Duration, Instant};

use crossbeam_channel::{Sender, bounded};
use cupti_sys::*;
use marey_format::internal::Device;

use super::buffers::{self, POOL};
use super::calls::{FUNCTIONS, Function};
use super::feed::{Feed, Link};
use super::monitor::{self, Request};
use super::other_clients::subscribe_if_free;
use crate::record::Detail;
use crate::session::Session;
use crate::writer::Command;
use crate::{Recorder, lock};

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
/// Its first update mended a crash in flushing and a deadlock in turning kernel records off.
const CUPTI_13_0_FIRST_RELEASE: u32 = 130_000;
/// It mended the correlation ids of graph launches in every tracing session after a process's first.
const CUPTI_13_1_UPDATE_1: u32 = 130_101;
const LIBRARY_VARIABLE: &str = "MAREY_CUPTI_LIBRARY";

/// Whether marey or torch.profiler has had kernel records on in this process.
static HAS_TRACED: AtomicBool = AtomicBool::new(false);

/// How long the job waits for CUPTI to hand over its last buffers.
const FLUSH_PATIENCE: Duration = Duration::from_secs(8);
/// How long CUPTI stays on after the last wanted step. The device may still be working on that step, and a graph
/// that is replayed with CUPTI off overwrites the times of the replay before it.
const LINGER: Duration = Duration::from_secs(30);

pub(super) struct Libraries {
    pub driver: Driver,
    pub cupti: Cupti,
}

fn libraries() -> Result<&'static Libraries, String> {
    static LIBRARIES: OnceLock<Result<Libraries, String>> = OnceLock::new();
    let load = || {
        let driver = Driver::start()?;
        let chosen = std::env::var_os(LIBRARY_VARIABLE).map(PathBuf::from);
        let cupti = Cupti::load(&driver, chosen.as_deref())?;
        if cupti.version == CUPTI_13_0_FIRST_RELEASE && chosen.is_none() {
            return Err(format!(
                "the first release of CUPTI 13.0 can crash or deadlock a job that is being recorded. Install its \
                 update with `pip install --no-deps nvidia-cuda-cupti==13.0.85`, or accept the risk with \
                 {LIBRARY_VARIABLE}={}",
                cupti.path.display()
            ));
        }
        Ok(Libraries { driver, cupti })
    };
    LIBRARIES.get_or_init(load).as_ref().map_err(Clone::clone)
}

/// CUPTI's version, or why it cannot be used. It initialises CUDA.
pub fn probe_cupti() -> Result<String, String> {
    let cupti = &libraries()?.cupti;
    if let Some(subscription) = subscribe_if_free(cupti, false)? {
        // SAFETY: it was taken just now.
        drop(unsafe { cupti.unsubscribe(subscription) });
    }
    Ok(version_name(cupti.version))
}

/// CUPTI's part in one recording.
pub struct Gpu {
    shared: Arc<Shared>,
    requests: Sender<Request>,
    commands: Sender<Command>,
    pid: u32,
}

pub(super) struct Shared {
    pub libraries: &'static Libraries,
    pub session: Arc<Session>,
    /// Fences made while kernels were being recorded.
    pub fences: AtomicU64,
    link: Arc<Link>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    is_held: bool,
    subscription: Option<usize>,
    wanted: Level,
    enabled: Level,
    unwanted_since: Option<Instant>,
}

#[derive(Clone, Copy, Default, PartialEq)]
struct Level {
    detail: Detail,
    communicates: bool,
}

impl Level {
    fn has(self, function: &Function) -> bool {
        match self.detail {
            Detail::Off => false,
            Detail::Light => function.is_kept_in_light() || (self.communicates && function.may_carry_collective()),
            Detail::Full => true,
        }
    }
}

impl Gpu {
    /// After `hang` without progress, CUPTI is made to hand over what it has of unfinished work.
    pub fn attach(recorder: &Recorder, kineto_has_run: bool, hang: Duration) -> Result<Self, String> {
        let (libraries, session) = (libraries()?, recorder.session.clone());
        let devices = describe_devices(&libraries.driver);
        session.describe(|process| {
            process.devices = devices;
            process.versions.insert("cupti".to_owned(), version_name(libraries.cupti.version));
            process.versions.extend(libraries.driver.version().map(|version| ("cuda_driver".to_owned(), version)));
        });
        // Whatever an earlier recording left behind.
        std::iter::from_fn(|| POOL.completed.pop()).for_each(buffers::Completed::recycle);
        let (feed, link) = Feed::new(&libraries.cupti, session.clock);
        let shared = Arc::new(Shared {
            libraries,
            session,
            fences: AtomicU64::new(0),
            link: link.clone(),
            state: Mutex::default(),
        });
        let requests = monitor::start(shared.clone(), link, hang).map_err(|error| error.to_string())?;
        shared.hold(kineto_has_run)?;
        drop(recorder.commands.send(Command::Attach(Box::new(feed))));
        Ok(Self { shared, requests, commands: recorder.commands.clone(), pid: std::process::id() })
    }

    /// To be called just after each mark.
    pub fn set_detail(&self, detail: Detail) {
        self.shared.change(|wanted| wanted.detail = detail);
    }

    pub fn watch_communication(&self) {
        self.shared.change(|wanted| wanted.communicates = true);
    }

    /// Has CUPTI hand over the work that has finished.
    pub fn flush(&self) {
        self.ask(Request::Flush);
    }

    /// Leaves nothing enabled and no buffer of ours with CUPTI, so that another client can have it.
    pub fn release(&self) {
        if self.shared.session.is_recording() && self.shared.is_held() {
            self.ask(Request::Release);
            // The next client may change CUPTI's clock, or unload the modules that own the kernels' names.
            let (done, decoded) = bounded(0);
            drop(self.commands.send(Command::Flush(done)));
            _ = decoded.recv_timeout(FLUSH_PATIENCE);
        }
    }

    /// Takes CUPTI back after torch.profiler.
    pub fn resume(&self) -> Result<(), String> {
        self.shared.hold(true)
    }

    pub fn library_path(&self) -> Option<PathBuf> {
        Some(self.shared.libraries.cupti.path.clone()).filter(|path| path.is_absolute())
    }

    /// The monitor's thread makes the calls that a hung GPU can block.
    fn ask(&self, request: fn(Sender<()>) -> Request) {
        let (done, answer) = bounded(0);
        if self.requests.send(request(done)).is_ok()
            && answer.recv_timeout(FLUSH_PATIENCE).is_err_and(|e| e.is_timeout())
        {
            self.shared.session.warn("CUPTI does not answer, so the last GPU work is missing; the GPU may be hung");
        }
    }
}

impl Drop for Gpu {
    fn drop(&mut self) {
        if self.pid == std::process::id() {
            self.release();
        } else {
            // In a forked child, a lock inside a channel may be held for good.
            std::mem::forget((self.requests.clone(), self.commands.clone()));
        }
    }
}

impl Shared {
    pub(super) fn is_held(&self) -> bool {
        lock(&self.state).is_held
    }

    fn hold(&self, kineto_has_run: bool) -> Result<(), String> {
        let (cupti, mut state) = (&self.libraries.cupti, lock(&self.state));
        if state.is_held {
            return Ok(());
        }
        HAS_TRACED.fetch_or(kineto_has_run, Relaxed);
        state.subscription = subscribe_if_free(cupti, kineto_has_run)?;
        // It refuses a second call, even one that changes nothing.
        drop(cupti.use_system_thread_ids());
        // SAFETY: `request` supplies boxes of `u64`, which only `complete` takes back.
        if let Err(failure) = unsafe { cupti.register_buffers(buffers::request, buffers::complete) } {
            self.unsubscribe(&mut state);
            return Err(failure.to_string());
        }
        state.is_held = true;
        self.apply(&mut state);
        Ok(())
    }

    fn change(&self, change: impl FnOnce(&mut Level)) {
        if self.session.is_recording() {
            let mut state = lock(&self.state);
            change(&mut state.wanted);
            self.apply(&mut state);
        }
    }

    fn apply(&self, state: &mut State) {
        let (old, mut new) = (state.enabled, if state.is_held { state.wanted } else { Level::default() });
        let is_ending = state.is_held && old.detail != Detail::Off && new.detail == Detail::Off;
        state.unwanted_since = is_ending.then(|| state.unwanted_since.unwrap_or_else(Instant::now));
        if state.unwanted_since.is_some_and(|since| since.elapsed() < LINGER) {
            new.detail = Detail::Light;
        }
        if old != new {
            self.switch(old, new);
            state.enabled = new;
        }
        if new.detail != Detail::Off {
            self.libraries.driver.device_count();
            self.fences.fetch_add(1, Relaxed);
        }
    }

    fn switch(&self, old: Level, new: Level) {
        let cupti = &self.libraries.cupti;
        let [was_on, is_on] = [old, new].map(|level| level.detail != Detail::Off);
        let [was_full, is_full] = [old, new].map(|level| level.detail == Detail::Full);
        if is_on && !was_on {
            let is_restart = HAS_TRACED.swap(true, Relaxed);
            if is_restart && cupti.version < CUPTI_13_1_UPDATE_1 {
                self.link.may_mislabel_graphs.store(true, Relaxed);
            }
        }
        if was_on != is_on {
            for &kind in DEVICE_KINDS {
                if let (Err(failure), true) = (cupti.switch_kind(kind, is_on), is_on) {
                    self.session.warn(&format!("some GPU work is not recorded: {failure}"));
                }
            }
        }
        // The header says that listing calls is enough, but CUPTI 13.0 then records none. So the kind goes on, which
        // brings in every call, and the unwanted ones go off. Before 12.5 they cannot, and the decoder drops them.
        for &kind in API_KINDS {
            if let (Err(failure), true) = (cupti.switch_kind(kind, is_on), is_on) {
                self.session.warn(&format!("kernels cannot be tied to their launches: {failure}"));
            }
            let mut wanted = [false; MAX_CALL_ID];
            for function in FUNCTIONS.iter().filter(|function| function.kind == kind && new.has(function)) {
                function.ids.iter().for_each(|&id| wanted[id as usize] = true);
            }
            for (id, &is_wanted) in wanted.iter().enumerate().skip(1).filter(|_| is_on) {
                cupti.switch_call(kind, id as u32, is_wanted);
            }
        }
        if was_full != is_full {
            for &kind in FULL_KINDS {
                // Up to 12.8 event records come with the waits, and asking for them by name is an error.
                let is_needed = is_full && (kind != CUPTI_ACTIVITY_KIND_CUDA_EVENT || cupti.version > CUPTI_12_8);
                if let (Err(failure), true) = (cupti.switch_kind(kind, is_full), is_needed) {
                    self.session.note(&format!("CUPTI's records of kind {kind} are missing: {failure}"));
                }
            }
            if is_full {
                cupti.record_idle_queries(false);
            }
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
        (state.is_held, state.enabled) = (false, Level::default());
        self.unsubscribe(&mut state);
    }

    pub(super) fn let_go(&self) {
        self.unsubscribe(&mut lock(&self.state));
    }

    fn unsubscribe(&self, state: &mut State) {
        if let Some(subscription) = state.subscription.take() {
            // SAFETY: it came from `subscribe`, and has just been taken out of the state.
            drop(unsafe { self.libraries.cupti.unsubscribe(subscription) });
        }
    }
}

fn describe_devices(driver: &Driver) -> Vec<Device> {
    let describe = |index| {
        let found = driver.properties(index)?;
        let uuid = found.uuid.map(|bytes| format!("{:032x}", u128::from_be_bytes(bytes)));
        Some(Device {
            index,
            name: found.name,
            uuid: uuid
                .map(|id| format!("GPU-{}-{}-{}-{}-{}", &id[..8], &id[8..12], &id[12..16], &id[16..20], &id[20..])),
            pci_address: found.pci_address,
            memory_bytes: found.memory_bytes.map(|bytes| bytes as i64),
            multiprocessors: found.multiprocessors,
            compute_capability: found.compute_capability.map(|(major, minor)| format!("{major}.{minor}")),
        })
    };
    (0..driver.device_count()).filter_map(describe).collect()
}
