//! The part of libtorch's C++ interface that is used, as seen from C on x86-64 and on 64-bit Arm.

use std::ffi::{CStr, c_char};
use std::sync::OnceLock;

use libloading::os::unix::{Library as Dynamic, RTLD_LAZY};

pub(super) const FUNCTION: usize = 0;
pub(super) const BACKWARD_FUNCTION: usize = 1;
pub(super) const USER_SCOPE: usize = 7;

pub(super) const THREAD_ID: usize = 88;
/// Distances from the sequence number, which itself moves between versions.
pub(super) const SEQUENCE_TO_INPUTS: usize = 8;
pub(super) const SEQUENCE_TO_FORWARD_THREAD: usize = 104;
pub(super) const SEQUENCE_TO_HANDLE: usize = 112;

pub(super) const TENSOR_TAG: u32 = 1;
/// A tensor of up to this many dimensions holds its sizes in place; a larger one holds a pointer to them.
pub(super) const INLINE_RANK: usize = 5;

/// Set once the self-test has passed. Until then no callback reads anything.
pub(super) static TORCH: OnceLock<(&'static Library, Layout)> = OnceLock::new();

/// Byte offsets that the self-test confirmed.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Layout {
    pub sequence: Option<usize>,
    pub handle: Option<usize>,
    /// Where a `TensorImpl` holds its rank. Finding it implies that the inputs follow the sequence number.
    pub tensor_rank: Option<usize>,
    pub arguments: Option<ArgumentLayout>,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct ArgumentLayout {
    /// Where a `TensorImpl` holds the number of its type.
    pub dtype: usize,
    /// The tags of a [`Value`], which are numbered anew whenever a type is added.
    pub int_tag: u32,
    pub bool_tag: u32,
    pub list_tag: u32,
    /// Where a `ListImpl` holds the begin and the end of its values.
    pub list_items: usize,
}

/// `at::RecordFunctionCallback`.
#[repr(C)]
#[derive(Clone, Copy)]
pub(super) struct Callback {
    start: Start,
    end: Option<unsafe extern "C" fn(Function, usize)>,
    probability: f64,
    scopes: [bool; 10],
    pub needs_inputs: bool,
    needs_outputs: bool,
    pub needs_ids: bool,
}

const _: () = assert!(size_of::<Callback>() == 40);

impl Callback {
    pub(super) fn new<O: Observer>(scope: usize, end: Option<unsafe extern "C" fn(Function, usize)>) -> Self {
        let scopes = std::array::from_fn(|index| index == scope);
        Self {
            start: start::<O>,
            end,
            probability: 1.0,
            scopes,
            needs_inputs: false,
            needs_outputs: false,
            needs_ids: false,
        }
    }
}

/// What is told of each RecordFunction that starts.
pub(super) trait Observer {
    /// # Safety
    /// Only torch may call it, as a start callback.
    unsafe fn started(function: Function);
}

/// A start callback returns a `unique_ptr`, here a null one, through a place that its caller gives. On x86-64 that is a
/// hidden first argument, which is also returned.
type Start = unsafe extern "C" fn(*mut usize, Function) -> *mut usize;

#[cfg(not(target_arch = "aarch64"))]
unsafe extern "C" fn start<O: Observer>(result: *mut usize, function: Function) -> *mut usize {
    // SAFETY: torch calls this, with a valid place for the result.
    unsafe {
        result.write(0);
        O::started(function);
    }
    result
}

/// On Arm the place is in register x8, which no Rust signature can name, and the first argument is the function.
#[cfg(target_arch = "aarch64")]
#[unsafe(naked)]
unsafe extern "C" fn start<O: Observer>(_: *mut usize, _: Function) -> *mut usize {
    unsafe extern "C" fn started<O: Observer>(function: Function) {
        // SAFETY: this is the rest of the start callback.
        unsafe { O::started(function) }
    }
    // `hint #34` is the landing pad that branch protection asks for, and does nothing without it.
    std::arch::naked_asm!("hint #34", "str xzr, [x8]", "b {}", sym started::<O>)
}

/// `c10::IValue`.
#[repr(C)]
#[derive(Clone, Copy)]
pub(super) struct Value {
    pub payload: usize,
    pub tag: u32,
}

/// A live `at::RecordFunction`.
#[repr(transparent)]
#[derive(Clone, Copy)]
pub(super) struct Function(*const u8);

impl Function {
    pub(super) fn address(self) -> u64 {
        self.0 as u64
    }

    /// # Safety
    /// The object must hold a `T` at this offset.
    #[inline]
    pub(super) unsafe fn field<T: Copy>(self, offset: usize) -> T {
        // SAFETY: the caller's promise.
        unsafe { self.0.add(offset).cast::<T>().read_unaligned() }
    }
}

pub(super) struct Library {
    add: unsafe extern "C" fn(Callback) -> u64,
    remove: unsafe extern "C" fn(u64),
    name: unsafe extern "C" fn(Function) -> *const c_char,
    constructible: Option<Constructible>,
}

struct Constructible {
    construct: unsafe extern "C" fn(*mut u8, u8),
    destruct: unsafe extern "C" fn(*mut u8),
    thread_id: unsafe extern "C" fn() -> u64,
}

impl Library {
    /// torch must have been imported.
    pub(super) fn get() -> Result<&'static Self, String> {
        static LIBRARY: OnceLock<Result<Library, String>> = OnceLock::new();
        if !cfg!(any(target_arch = "x86_64", target_arch = "aarch64")) {
            return Err("operators are recorded only on x86-64 and 64-bit Arm".to_owned());
        }
        let load = || Self::load().map_err(|error| format!("this torch has no usable RecordFunction: {error}"));
        LIBRARY.get_or_init(load).as_ref().map_err(Clone::clone)
    }

    fn load() -> Result<Self, libloading::Error> {
        // SAFETY: RTLD_NOLOAD runs no initialiser. A mangled name spells out its arguments, so a symbol that is
        // found has the type given here. The handle is leaked, so the functions stay mapped.
        unsafe {
            let library = Dynamic::open(Some("libtorch_cpu.so"), RTLD_LAZY | libc::RTLD_NOLOAD)?;
            let library = Box::leak(Box::new(library));
            let constructible = || {
                Some(Constructible {
                    construct: *library.get("_ZN2at14RecordFunctionC1ENS_11RecordScopeE").ok()?,
                    destruct: *library.get("_ZN2at14RecordFunctionD1Ev").ok()?,
                    thread_id: *library.get("_ZN2at14RecordFunction15currentThreadIdEv").ok()?,
                })
            };
            Ok(Self {
                add: *library.get("_ZN2at17addGlobalCallbackENS_22RecordFunctionCallbackE")?,
                remove: *library.get("_ZN2at14removeCallbackEm")?,
                name: *library.get("_ZNK2at14RecordFunction4nameEv")?,
                constructible: constructible(),
            })
        }
    }

    pub(super) fn add(&self, callback: Callback) -> u64 {
        // SAFETY: the callback's functions are in this library, which is never unloaded.
        unsafe { (self.add)(callback) }
    }

    pub(super) fn remove(&self, registration: u64) {
        // SAFETY: torch looks the number up, and only logs one that it does not know.
        unsafe { (self.remove)(registration) }
    }

    /// # Safety
    /// The name must not be used after the callback that was given `function` returns.
    #[inline]
    pub(super) unsafe fn name<'a>(&self, function: Function) -> &'a [u8] {
        // SAFETY: the function is live, and its name is a C string that it or the operator's schema owns.
        unsafe { (self.name)(function).as_ref().map_or(&[], |name| CStr::from_ptr(name).to_bytes()) }
    }

    pub(super) fn thread_id(&self) -> Option<u64> {
        // SAFETY: it takes nothing and reads a thread-local.
        self.constructible.as_ref().map(|functions| unsafe { (functions.thread_id)() })
    }

    /// Shows `inspect` a RecordFunction that is never started, and so reaches no observer.
    pub(super) fn with_user_scope<T: Default>(&self, inspect: impl FnOnce(Function) -> T) -> T {
        let Some(functions) = &self.constructible else { return T::default() };
        let mut place = [0_u128; 256];
        let place = place.as_mut_ptr().cast::<u8>();
        // SAFETY: the place is aligned and several times the object's size, which is about 400 bytes.
        unsafe { (functions.construct)(place, USER_SCOPE as u8) };
        let result = inspect(Function(place));
        // SAFETY: it was constructed above.
        unsafe { (functions.destruct)(place) };
        result
    }
}
