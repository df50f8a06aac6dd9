//! libcupti's functions.

use std::ffi::{CStr, c_char, c_void};
use std::mem::ManuallyDrop;
use std::path::{Path, PathBuf};
use std::ptr::null_mut;
use std::sync::OnceLock;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::SeqCst;

use libloading::os::unix::{Library, RTLD_LAZY};

use crate::bindings::{CUpti_ActivityKind, CUptiResult};
use crate::constants::*;
use crate::driver::Driver;
use crate::loader::{loaded_libraries, reason};

/// `cuptiGetVersion` of CUPTI 12.1.
const OLDEST_VERSION: u32 = 18;
/// CUDA's toolkit keeps CUPTI in a folder that the dynamic loader does not search.
const SYSTEM_COPIES: [&str; 3] = ["libcupti.so.13", "libcupti.so.12", "/usr/local/cuda/extras/CUPTI/lib64/libcupti.so"];

pub(crate) type RequestBuffer = unsafe extern "C" fn(*mut *mut u8, *mut usize, *mut usize);
pub(crate) type CompleteBuffer = unsafe extern "C" fn(*mut c_void, u32, *mut u8, usize, usize);
type Callback = unsafe extern "C" fn(*mut c_void, u32, u32, *const c_void);
type Finalize = unsafe extern "C" fn() -> CUptiResult;
type Switch = unsafe extern "C" fn(u32) -> CUptiResult;
type SwitchCall = unsafe extern "C" fn(u32, u8) -> CUptiResult;

/// A call that CUPTI refused.
#[derive(Clone, Debug)]
pub struct Failure {
    pub code: CUptiResult,
    message: String,
}

impl std::fmt::Display for Failure {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        formatter.write_str(&self.message)
    }
}

pub struct Cupti {
    pub version: u32,
    pub path: PathBuf,
    result_string: unsafe extern "C" fn(CUptiResult, *mut *const c_char) -> CUptiResult,
    subscribe: unsafe extern "C" fn(*mut *mut c_void, Callback, *mut c_void) -> CUptiResult,
    unsubscribe: unsafe extern "C" fn(*mut c_void) -> CUptiResult,
    enable_callback: unsafe extern "C" fn(u32, *mut c_void, u32, u32) -> CUptiResult,
    finalize: Finalize,
    set_thread_id_type: Switch,
    register_callbacks: unsafe extern "C" fn(RequestBuffer, CompleteBuffer) -> CUptiResult,
    enable: Switch,
    disable: Switch,
    flush_all: Switch,
    next_record: unsafe extern "C" fn(*mut u8, usize, *mut *mut u8) -> CUptiResult,
    dropped_records: unsafe extern "C" fn(*mut c_void, u32, *mut usize) -> CUptiResult,
    /// For the driver's calls and the runtime's, from CUPTI 12.5.
    switch_calls: Option<[SwitchCall; 2]>,
    all_sync_records: Option<unsafe extern "C" fn(u8) -> CUptiResult>,
}

impl Cupti {
    /// Loads `chosen`, else the copy that the process has mapped, else the system's. It asks for a [`Driver`]
    /// because, with none, any call into CUPTI 13.2 overflows the stack.
    pub fn load(_proof: &Driver, chosen: Option<&Path>) -> Result<Self, String> {
        let candidates = match chosen {
            Some(path) => vec![path.to_owned()],
            None => mapped_copy().into_iter().chain(SYSTEM_COPIES.map(PathBuf::from)).collect(),
        };
        // SAFETY: loading CUPTI beside a driver runs only its own initialisers.
        let open = |path: &PathBuf| Some((unsafe { Library::open(Some(path), RTLD_LAZY) }.ok()?, path.clone()));
        let (library, path) = candidates.iter().find_map(open).ok_or_else(|| {
            format!("{} could not be loaded; set MAREY_CUPTI_LIBRARY to the path of libcupti", candidates[0].display())
        })?;
        let shown = path.display().to_string();
        let cupti =
            Self::bind(library, path).map_err(|error| format!("{shown} is not a usable CUPTI: {}", reason(&error)))?;
        match cupti.version {
            0 => Err(format!("{shown} does not work with this NVIDIA driver")),
            1..OLDEST_VERSION => Err(format!("{shown} is older than CUPTI 12.1")),
            _ => Ok(cupti),
        }
    }

    fn bind(library: Library, path: PathBuf) -> Result<Self, libloading::Error> {
        let library = ManuallyDrop::new(library);
        // SAFETY: these are the signatures in CUPTI's headers. The library is never closed, so they stay mapped.
        unsafe {
            let mut version = 0;
            library.get::<unsafe extern "C" fn(*mut u32) -> CUptiResult>("cuptiGetVersion")?(&mut version);
            let switch_call = |name: &str| library.get::<SwitchCall>(name).ok().map(|function| *function);
            let switch_calls =
                switch_call("cuptiActivityEnableDriverApi").zip(switch_call("cuptiActivityEnableRuntimeApi"));
            Ok(Self {
                version,
                path,
                result_string: *library.get("cuptiGetResultString")?,
                subscribe: *library.get("cuptiSubscribe")?,
                unsubscribe: *library.get("cuptiUnsubscribe")?,
                enable_callback: *library.get("cuptiEnableCallback")?,
                finalize: *library.get("cuptiFinalize")?,
                set_thread_id_type: *library.get("cuptiSetThreadIdType")?,
                register_callbacks: *library.get("cuptiActivityRegisterCallbacks")?,
                enable: *library.get("cuptiActivityEnable")?,
                disable: *library.get("cuptiActivityDisable")?,
                flush_all: *library.get("cuptiActivityFlushAll")?,
                next_record: *library.get("cuptiActivityGetNextRecord")?,
                dropped_records: *library.get("cuptiActivityGetNumDroppedRecords")?,
                switch_calls: switch_calls.map(Into::into),
                all_sync_records: library.get("cuptiActivityEnableAllSyncRecords").ok().map(|function| *function),
            })
        }
    }

    fn checked(&self, call: &str, code: CUptiResult) -> Result<(), Failure> {
        if code == CUPTI_SUCCESS {
            return Ok(());
        }
        let mut text = std::ptr::null();
        // SAFETY: CUPTI leaves `text` null or points it to a static C string.
        let name = unsafe {
            (self.result_string)(code, &mut text);
            text.as_ref().map(|text| CStr::from_ptr(text).to_string_lossy())
        };
        Err(Failure { code, message: format!("{call} failed with {} ({code})", name.unwrap_or("an error".into())) })
    }

    /// Takes CUPTI's one subscription, which is how its clients learn of each other. No callback is enabled.
    pub fn subscribe(&self) -> Result<usize, Failure> {
        unsafe extern "C" fn ignore(_: *mut c_void, _: u32, _: u32, _: *const c_void) {}
        self.subscribe_with(ignore)
    }

    fn subscribe_with(&self, callback: Callback) -> Result<usize, Failure> {
        let mut handle = null_mut();
        // SAFETY: a valid place for the handle, and a callback that lives as long as the process.
        self.checked("cuptiSubscribe", unsafe { (self.subscribe)(&mut handle, callback, null_mut()) })?;
        Ok(handle as usize)
    }

    /// Takes CUPTI out of the process, as its header asks: at the exit of a driver's function. `call` calls the
    /// function whose callback id is `function`. This fails, and changes nothing, while anybody has the subscription.
    ///
    /// # Safety
    /// CUPTI must hold no buffer, and no pointer from its records may be used afterwards.
    pub unsafe fn detach_after(&self, function: u32, call: impl FnOnce()) -> Result<(), Failure> {
        const DRIVER_CALLS: u32 = 1;
        const AT_EXIT: u32 = 1;
        static FINALIZE: OnceLock<Finalize> = OnceLock::new();
        static OUTCOME: AtomicU32 = AtomicU32::new(CUPTI_SUCCESS);
        thread_local! {
            static IS_DUE: std::cell::Cell<bool> = const { std::cell::Cell::new(false) };
        }
        unsafe extern "C" fn finalize_at_exit(_: *mut c_void, _: u32, _: u32, call: *const c_void) {
            // SAFETY: the data of a driver's callback begins with its site. Finalizing is the promise of
            // `detach_after`'s caller.
            unsafe {
                if let Some(finalize) = FINALIZE.get().filter(|_| call.cast::<u32>().read() == AT_EXIT && IS_DUE.take())
                {
                    OUTCOME.store(finalize(), SeqCst);
                }
            }
        }
        FINALIZE.get_or_init(|| self.finalize);
        let subscription = self.subscribe_with(finalize_at_exit)?;
        OUTCOME.store(CUPTI_ERROR_NOT_INITIALIZED, SeqCst);
        // SAFETY: the subscription was taken just now.
        if unsafe { (self.enable_callback)(1, subscription as *mut c_void, DRIVER_CALLS, function) } == CUPTI_SUCCESS {
            IS_DUE.set(true);
            call();
            IS_DUE.set(false);
        }
        // SAFETY: only a finalizing that succeeds ends the subscription.
        self.checked("cuptiFinalize", OUTCOME.load(SeqCst))
            .inspect_err(|_| drop(unsafe { self.unsubscribe(subscription) }))
    }

    /// # Safety
    /// `subscription` must come from [`Self::subscribe`], and be given back once.
    pub unsafe fn unsubscribe(&self, subscription: usize) -> Result<(), Failure> {
        // SAFETY: the caller's promise.
        self.checked("cuptiUnsubscribe", unsafe { (self.unsubscribe)(subscription as *mut c_void) })
    }

    pub fn use_system_thread_ids(&self) -> Result<(), Failure> {
        // SAFETY: it takes only an integer.
        self.checked("cuptiSetThreadIdType", unsafe { (self.set_thread_id_type)(CUPTI_ACTIVITY_THREAD_ID_TYPE_SYSTEM) })
    }

    /// # Safety
    /// `request` must supply memory, aligned to 8 bytes, that stays valid until `complete` is given it.
    pub unsafe fn register_buffers(&self, request: RequestBuffer, complete: CompleteBuffer) -> Result<(), Failure> {
        // SAFETY: the caller's promise.
        self.checked("cuptiActivityRegisterCallbacks", unsafe { (self.register_callbacks)(request, complete) })
    }

    pub fn switch_kind(&self, kind: CUpti_ActivityKind, on: bool) -> Result<(), Failure> {
        let (name, function) =
            if on { ("cuptiActivityEnable", self.enable) } else { ("cuptiActivityDisable", self.disable) };
        // SAFETY: it takes only an integer.
        self.checked(name, unsafe { function(kind) })
    }

    /// Records one function of the driver or the runtime. False for one that this CUPTI does not know.
    pub fn switch_call(&self, kind: CUpti_ActivityKind, id: u32, on: bool) -> bool {
        let function = self.switch_calls.map(|functions| functions[usize::from(kind == CUPTI_ACTIVITY_KIND_RUNTIME)]);
        // SAFETY: it takes only integers.
        function.is_some_and(|function| unsafe { function(id, on.into()) } == CUPTI_SUCCESS)
    }

    /// Whether queries that found an event or stream not ready are recorded too, where CUPTI can leave them out.
    pub fn record_idle_queries(&self, on: bool) {
        // SAFETY: it takes only an integer.
        _ = self.all_sync_records.map(|function| unsafe { function(on.into()) });
    }

    /// A forced flush hands over unfinished records too, which are then never completed.
    pub fn flush(&self, forced: bool) -> Result<(), Failure> {
        // SAFETY: it takes only an integer.
        self.checked("cuptiActivityFlushAll", unsafe {
            (self.flush_all)(if forced { CUPTI_ACTIVITY_FLAG_FLUSH_FORCED } else { 0 })
        })
    }

    /// Since the last call.
    pub fn dropped_records(&self) -> usize {
        let mut count = 0;
        // SAFETY: a null context means the global queue, and `count` is a valid place for the result.
        unsafe { (self.dropped_records)(null_mut(), 0, &mut count) };
        count
    }

    /// Tells `found` where each record of a completed buffer starts. False if the walk stopped short of its end.
    ///
    /// # Safety
    /// `buffer` must be the valid part of one that this CUPTI filled.
    pub unsafe fn find_records(&self, buffer: &[u8], mut found: impl FnMut(u32)) -> bool {
        let (base, mut record) = (buffer.as_ptr().cast_mut(), null_mut());
        loop {
            // SAFETY: the caller's promise; CUPTI only reads the buffer.
            match unsafe { (self.next_record)(base, buffer.len(), &mut record) } {
                CUPTI_SUCCESS => found((record as usize - base as usize) as u32),
                code => return code == CUPTI_ERROR_MAX_LIMIT_REACHED,
            }
        }
    }
}

/// torch's copy of CUPTI. Triton carries two more, which it maps only for its own profiler.
fn mapped_copy() -> Option<PathBuf> {
    let mut copies = loaded_libraries();
    copies.retain(|path| path.file_name().is_some_and(|name| name.to_string_lossy().starts_with("libcupti")));
    copies.into_iter().min_by_key(|path| path.components().any(|part| part.as_os_str() == "triton"))
}

/// The toolkit release that a number from `cuptiGetVersion` stands for.
pub fn version_name(version: u32) -> String {
    match version {
        18 | 19 => "12.1".to_owned(),
        20..=24 => format!("12.{}", version - 18),
        25 | 26 => "12.8".to_owned(),
        27 | 28 => "12.9".to_owned(),
        10_000.. => format!("{}.{}", version / 10_000, version / 100 % 100),
        _ => format!("API {version}"),
    }
}
