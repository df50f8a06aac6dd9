//! Sends a loaded library's calls of another library's function to a hook, by changing its table of imports.

use std::ffi::{CStr, c_void};
use std::sync::Mutex;
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::{Acquire, Release};

use libloading::os::unix::{Library, RTLD_LAZY};
use plthook::ObjectFile;

pub(crate) struct Hook {
    pub name: &'static str,
    pub function: *const c_void,
    /// Set before the hook can be called, and never changed, since a thread may be inside the hook at any time.
    pub original: &'static AtomicPtr<c_void>,
}

/// A library whose imports have been changed. It has them back when this is dropped.
pub(crate) struct Redirected {
    /// `None` only while this is dropped.
    opened: Option<Opened>,
    changes: Vec<Change>,
}

/// Opening a library's table reads the process's whole map of memory, which takes milliseconds in a job that has CUDA.
struct Opened {
    file: String,
    object: ObjectFile,
    library: Library,
}

// SAFETY: the object is only a description of a library that stays loaded, and is not tied to a thread.
unsafe impl Send for Opened {}

/// Kept for the process's next recording. The lock is only ever tried, since a fork could leave it held for good.
static UNUSED: Mutex<Vec<Opened>> = Mutex::new(Vec::new());

struct Change {
    name: &'static str,
    hook: usize,
    original: usize,
}

impl Redirected {
    /// `None` if no such library is loaded. Functions that it does not import are passed over.
    pub(crate) fn new(file: &str, hooks: &[Hook]) -> Option<Self> {
        let opened = Opened::find(file)?;
        let mut changes = Vec::new();
        for symbol in opened.object.symbols() {
            let Some(hook) = hooks.iter().find(|hook| hook.name.as_bytes() == symbol.name.to_bytes()) else { continue };
            // SAFETY: this is the address of the library's entry for the function.
            let entry = unsafe { symbol.func_address.cast::<*mut c_void>().read_volatile() };
            let is_known = !entry.is_null() && entry == hook.original.load(Acquire);
            let original =
                if is_known { Some(entry) } else { opened.resolve(hook.name, entry, symbol.func_address.cast()) };
            let Some(original) = original else { continue };
            let known = hook.original.compare_exchange(std::ptr::null_mut(), original, Release, Acquire);
            if known.unwrap_or_else(|known| known).is_null() || known == Err(original) {
                // SAFETY: a hook has the signature of the function that it is named after, and calls the original.
                let replaced = unsafe { swap(&opened.object, hook.name, hook.function) };
                let change = Change { name: hook.name, hook: hook.function as usize, original: original as usize };
                changes.extend(replaced.map(|_| change));
            }
        }
        Some(Self { opened: Some(opened), changes })
    }

    pub(crate) fn redirects(&self, name: &str) -> bool {
        self.changes.iter().any(|change| change.name == name)
    }
}

impl Opened {
    fn find(file: &str) -> Option<Self> {
        if let Ok(mut unused) = UNUSED.try_lock()
            && let Some(index) = unused.iter().position(|opened| opened.file == file)
        {
            return Some(unused.swap_remove(index));
        }
        // SAFETY: RTLD_NOLOAD runs no initialiser, and the handle is wrapped again at once.
        unsafe {
            let handle = Library::open(Some(file), RTLD_LAZY | libc::RTLD_NOLOAD).ok()?.into_raw();
            let library = Library::from_raw(handle);
            Some(Self { file: file.to_owned(), object: ObjectFile::open_by_handle(handle).ok()?, library })
        }
    }

    /// The function that the library would call. Until its first call, its entry leads to the dynamic loader, which
    /// would write over the hook.
    fn resolve(&self, name: &str, entry: *mut c_void, entry_place: *const c_void) -> Option<*mut c_void> {
        if !entry.is_null() && file_of(entry) != file_of(entry_place) {
            return Some(entry);
        }
        // SAFETY: only the address is taken.
        let address_in = |library: &Library| unsafe { library.get::<*mut c_void>(name) }.ok().map(|symbol| *symbol);
        // A preloaded library comes first. But a process may have several CUDA runtimes, and the right one is its own.
        let is_runtime = |address: &*mut c_void| file_of(*address).is_some_and(|file| file.contains("libcudart"));
        address_in(&Library::this()).filter(|address| !is_runtime(address)).or_else(|| address_in(&self.library))
    }
}

impl Drop for Redirected {
    fn drop(&mut self) {
        let Some(opened) = self.opened.take() else { return };
        let object = &opened.object;
        for &Change { name, hook, original } in &self.changes {
            // SAFETY: both addresses are of functions that the entry has held before.
            unsafe {
                // If somebody has redirected the hook in turn, theirs stays.
                if let Some(theirs) =
                    swap(object, name, original as *const c_void).filter(|&held| held as usize != hook)
                {
                    swap(object, name, theirs);
                }
            }
        }
        if let Ok(mut unused) = UNUSED.try_lock() {
            unused.push(opened);
        }
    }
}

/// Returns what the entry held.
///
/// # Safety
/// `function` must have the signature of the function that is named, and stay mapped.
unsafe fn swap(object: &ObjectFile, name: &str, function: *const c_void) -> Option<*const c_void> {
    // SAFETY: the caller's promise. An entry is one aligned word, so other threads see the old or the new function.
    let mut replacement = unsafe { object.replace(name, function) }.ok()?;
    replacement.discard();
    Some(replacement.original_address())
}

/// The path of the library that holds an address.
fn file_of(address: *const c_void) -> Option<String> {
    // SAFETY: the structure is plain data that `dladdr` fills, and its name is a C string of the loader's.
    unsafe {
        let mut found: libc::Dl_info = std::mem::zeroed();
        (libc::dladdr(address, &mut found) != 0 && !found.dli_fname.is_null())
            .then(|| CStr::from_ptr(found.dli_fname).to_string_lossy().into_owned())
    }
}
