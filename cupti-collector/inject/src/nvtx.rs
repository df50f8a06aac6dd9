//! NVTX's ranges, as spans and as the ends of steps.
//!
//! Each library that includes NVTX's headers has a table of functions of its own, and offers it here at its first call.
//! Ranges are taken on the program's own threads and not through CUPTI, which reports them too late to end a step.

use std::borrow::Cow;
use std::cell::RefCell;
use std::ffi::{CStr, CString, c_char, c_int, c_uint, c_void};
use std::hash::BuildHasher;

use libc::wchar_t;
use marey_collector::internal::{self as collector, Scope, contain_panic};
use rustc_hash::FxBuildHasher;

use crate::recording;
use crate::settings::SETTINGS;

const CALLBACKS_TABLE: u32 = 1;
const CORE_MODULE: c_int = 1;
const DOMAINS_MODULE: c_int = 5;
/// A program that pushes and never pops must not fill the memory.
const MOST_NESTED: usize = 4096;

/// `NvtxExportTableCallbacks`.
#[repr(C)]
struct Callbacks {
    size: usize,
    module_table: unsafe extern "C" fn(c_int, *mut *const *mut *const c_void, *mut c_uint) -> c_int,
}

/// `nvtxEventAttributes_t`.
#[repr(C)]
struct Attributes {
    _version_to_payload: [u64; 4],
    message_type: i32,
    message: *const c_void,
}

const ASCII: i32 = 1;
const WIDE: i32 = 2;
const REGISTERED: i32 = 3;

/// A hash of the domain's name, and 0 for the default one.
type Domain = usize;

/// # Safety
/// `export_table` must be NVTX's function of that name.
#[unsafe(export_name = "InitializeInjectionNvtx2")]
unsafe extern "C" fn fill_tables(export_table: unsafe extern "C" fn(u32) -> *const Callbacks) -> c_int {
    // By the numbers of `NvtxCallbackIdCore` and `NvtxCallbackIdCore2`. NVTX makes no-ops of the others.
    let functions = [
        (CORE_MODULE, 4, start::<Attributes> as *const c_void),
        (CORE_MODULE, 5, start::<c_char> as _),
        (CORE_MODULE, 6, start::<wchar_t> as _),
        (CORE_MODULE, 7, end as _),
        (CORE_MODULE, 8, push::<Attributes> as _),
        (CORE_MODULE, 9, push::<c_char> as _),
        (CORE_MODULE, 10, push::<wchar_t> as _),
        (CORE_MODULE, 11, pop as _),
        (DOMAINS_MODULE, 2, start_in as _),
        (DOMAINS_MODULE, 3, end_in as _),
        (DOMAINS_MODULE, 4, push_in::<Attributes> as _),
        (DOMAINS_MODULE, 5, pop_in as _),
        (DOMAINS_MODULE, 10, register::<c_char> as _),
        (DOMAINS_MODULE, 11, register::<wchar_t> as _),
        (DOMAINS_MODULE, 12, create_domain::<c_char> as _),
        (DOMAINS_MODULE, 13, create_domain::<wchar_t> as _),
    ];
    // SAFETY: the caller's promise. A module's table has `count` entries, each null or the place of a function of the
    // type that its number stands for.
    unsafe {
        let Some(callbacks) = export_table(CALLBACKS_TABLE).as_ref() else { return 0 };
        for (module, number, function) in functions {
            let (mut table, mut count) = (std::ptr::null(), 0);
            if (callbacks.module_table)(module, &mut table, &mut count) != 0
                && number < count as usize
                && let Some(place) = table.add(number).read().as_mut()
            {
                *place = function;
            }
        }
    }
    1
}

/// One of the forms in which NVTX passes a name.
trait Message {
    /// # Safety
    /// `message` must be null or valid in that form, for as long as the result is used.
    unsafe fn text<'a>(message: *const Self) -> Cow<'a, str>;
}

impl Message for c_char {
    unsafe fn text<'a>(message: *const Self) -> Cow<'a, str> {
        // SAFETY: the caller's promise.
        if message.is_null() { "".into() } else { unsafe { CStr::from_ptr(message) }.to_string_lossy() }
    }
}

impl Message for wchar_t {
    unsafe fn text<'a>(message: *const Self) -> Cow<'a, str> {
        if message.is_null() {
            return "".into();
        }
        // SAFETY: the caller's promise. A wide character is four bytes on Linux.
        let codes = unsafe { std::slice::from_raw_parts(message.cast::<u32>(), libc::wcslen(message)) };
        codes.iter().map(|&code| char::from_u32(code).unwrap_or(char::REPLACEMENT_CHARACTER)).collect()
    }
}

impl Message for Attributes {
    unsafe fn text<'a>(message: *const Self) -> Cow<'a, str> {
        // SAFETY: the caller's promise. A registered string is a C string of `register`'s.
        unsafe {
            match message.as_ref().map(|it| (it.message_type, it.message)) {
                Some((ASCII | REGISTERED, text)) => c_char::text(text.cast()),
                Some((WIDE, text)) => wchar_t::text(text.cast()),
                _ => "".into(),
            }
        }
    }
}

/// A range that has begun: twice its span's key, or 0 if it has no span, and 1 more if a step ends with it.
#[derive(Clone, Copy, Default)]
#[repr(transparent)]
struct Range(u64);

impl Range {
    fn begin(name: &str) -> Self {
        let Some(settings) = &*SETTINGS else { return Self::default() };
        // Libraries make a range for each kernel, which a light step cannot afford.
        let scope = settings.scope_of(name).or(recording::is_step_full().then_some(Scope::Annotation));
        let key = scope.filter(|_| !name.is_empty()).map_or(0, |scope| collector::begin(name, scope));
        Self(key << 1 | u64::from(settings.ends_step(name)))
    }

    fn end(self) {
        if let key @ 1.. = self.0 >> 1 {
            collector::end(key, Scope::Annotation);
        }
        if self.0 & 1 == 1 {
            recording::end_step();
        }
    }
}

thread_local! {
    /// Each domain has a stack of its own in NVTX, and here they are interleaved.
    static PUSHED: RefCell<Vec<(Domain, Range)>> = const { RefCell::new(Vec::new()) };
}

/// Runs `change` on this thread's ranges, unless the thread is ending.
fn with_pushed<T>(change: impl FnOnce(&mut Vec<(Domain, Range)>) -> Option<T>) -> Option<T> {
    PUSHED.try_with(|pushed| change(&mut *pushed.try_borrow_mut().ok()?)).ok()?
}

/// NVTX lets a tool answer a push or a pop with this in place of the depth.
const DEPTH_NOT_TRACKED: c_int = -2;

unsafe extern "C" fn start<M: Message>(message: *const M) -> Range {
    let mut range = Range::default();
    // SAFETY: NVTX passes on the program's message, which lives during the call.
    contain_panic(|| range = Range::begin(&unsafe { M::text(message) }));
    range
}

extern "C" fn end(range: Range) {
    contain_panic(|| range.end());
}

unsafe extern "C" fn start_in(_: Domain, message: *const Attributes) -> Range {
    // SAFETY: the same call, with a domain.
    unsafe { start(message) }
}

extern "C" fn end_in(_: Domain, range: Range) {
    end(range);
}

unsafe extern "C" fn push_in<M: Message>(domain: Domain, message: *const M) -> c_int {
    // SAFETY: NVTX passes on the program's message.
    let range = unsafe { start(message) };
    with_pushed(|pushed| {
        if pushed.len() == MOST_NESTED {
            pushed.drain(..MOST_NESTED / 2);
        }
        pushed.push((domain, range));
        Some(())
    });
    DEPTH_NOT_TRACKED
}

extern "C" fn pop_in(domain: Domain) -> c_int {
    let innermost = with_pushed(|pushed| Some(pushed.remove(pushed.iter().rposition(|&(of, _)| of == domain)?)));
    if let Some((_, range)) = innermost {
        end(range);
    }
    DEPTH_NOT_TRACKED
}

unsafe extern "C" fn push<M: Message>(message: *const M) -> c_int {
    // SAFETY: the same call, in the default domain.
    unsafe { push_in(0, message) }
}

extern "C" fn pop() -> c_int {
    pop_in(0)
}

/// A program registers each name once, and may use it until it ends.
unsafe extern "C" fn register<M: Message>(_: Domain, name: *const M) -> *const c_char {
    // SAFETY: NVTX passes on the program's text, which lives during the call.
    CString::new(unsafe { M::text(name) }.into_owned()).unwrap_or_default().into_raw()
}

unsafe extern "C" fn create_domain<M: Message>(name: *const M) -> Domain {
    // SAFETY: NVTX passes on the program's text, which lives during the call.
    FxBuildHasher.hash_one(unsafe { M::text(name) }) as Domain | 1
}
