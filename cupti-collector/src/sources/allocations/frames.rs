//! The Python stack of the calling thread, read without the GIL.
//!
//! The sampler of stacks takes far too long to ask at each allocation. A thread's own frames cannot change while it is
//! in here, and they keep their code objects alive, so they can be read directly. Taking the GIL instead could deadlock
//! with an allocator's lock.

use std::ffi::c_int;
use std::hash::Hasher;
use std::sync::OnceLock;

use libloading::os::unix::Library;
use rustc_hash::FxHasher;

use super::frame_layout::{FrameLayout, FrameProbe, KnownFrame};
use crate::base::paths::shorten_path;

/// Of a deeper stack, the innermost frames are kept.
const MOST_NAMED_FRAMES: usize = 24;
const MOST_CHARACTERS: isize = 300;

static PYTHON: OnceLock<(Functions, FrameLayout)> = OnceLock::new();

/// None of these allocates or counts a reference, so none needs the GIL.
struct Functions {
    thread_state: unsafe extern "C" fn() -> usize,
    line_at: unsafe extern "C" fn(usize, c_int) -> c_int,
    length_of_text: unsafe extern "C" fn(usize) -> isize,
    character_at: unsafe extern "C" fn(usize, isize) -> u32,
}

impl Functions {
    fn load() -> Option<Self> {
        let python = Library::this();
        // SAFETY: these are the signatures of Python's C API, with addresses for its pointers. Python is never
        // unloaded.
        unsafe {
            Some(Self {
                thread_state: *python.get("PyGILState_GetThisThreadState").ok()?,
                line_at: *python.get("PyCode_Addr2Line").ok()?,
                length_of_text: *python.get("PyUnicode_GetLength").ok()?,
                character_at: *python.get("PyUnicode_ReadChar").ok()?,
            })
        }
    }
}

/// Returns whether stacks can be read from now on. The probe must describe the calling thread.
pub fn find_frames(probe: &FrameProbe) -> bool {
    let found = Functions::load().and_then(|functions| {
        // SAFETY: it only reads a thread-local.
        let thread_state = unsafe { (functions.thread_state)() };
        Some((functions, FrameLayout::search(thread_state, probe)?))
    });
    found.map(|found| PYTHON.get_or_init(|| found)).is_some()
}

/// It must not leave its thread, or outlive the call that made it.
pub(super) struct OwnStack {
    functions: &'static Functions,
    layout: &'static FrameLayout,
    thread_state: usize,
}

/// `None` on a thread that is running no Python, such as autograd's.
#[inline]
pub(super) fn current() -> Option<OwnStack> {
    let (functions, layout) = PYTHON.get()?;
    // SAFETY: it only reads a thread-local.
    let thread_state = unsafe { (functions.thread_state)() };
    let stack = OwnStack { functions, layout, thread_state };
    (thread_state != 0 && stack.frames().next().is_some()).then_some(stack)
}

#[inline]
fn word(address: usize) -> Option<usize> {
    // SAFETY: this is called only for fields of this thread's state, its frames and their code objects, at offsets that
    // the search has confirmed.
    Some(unsafe { (address as *const usize).read() })
}

impl OwnStack {
    #[inline]
    fn frames(&self) -> impl Iterator<Item = KnownFrame> {
        self.layout.frames(self.thread_state, word)
    }

    /// Equal stacks have the same.
    #[inline]
    pub(super) fn fingerprint(&self) -> u64 {
        let mut hasher = FxHasher::default();
        for KnownFrame { code, offset } in self.frames() {
            hasher.write_usize(code.wrapping_add((offset as usize) << 40));
        }
        hasher.finish()
    }

    /// A line for each frame, outermost first, such as `load (data.py:12)`.
    pub(super) fn in_words(&self) -> String {
        let mut lines: Vec<_> =
            self.frames().filter_map(|frame| self.frame_in_words(frame)).take(MOST_NAMED_FRAMES).collect();
        lines.reverse();
        lines.join("\n")
    }

    /// `None` for a frame that only passes a call on, or is marey's own.
    fn frame_in_words(&self, KnownFrame { code, offset }: KnownFrame) -> Option<String> {
        let file = shorten_path(&self.text(word(code + self.layout.file)?));
        let name = self.text(word(code + self.layout.name)?);
        let calls_a_module = name.ends_with("_call_impl") || name.ends_with("_call_impl.<locals>.inner");
        if calls_a_module || file == "<shim>" || file.starts_with("marey/") {
            return None;
        }
        // SAFETY: the code object is alive, and the offset is that of its frame.
        let line = unsafe { (self.functions.line_at)(code, offset) };
        Some(format!("{name} ({file}:{})", line.max(0)).replace('\n', " "))
    }

    fn text(&self, object: usize) -> String {
        // SAFETY: the object is a string that a live code object holds, and each index is within its length.
        unsafe {
            let characters = 0..(self.functions.length_of_text)(object).min(MOST_CHARACTERS);
            let numbers = characters.map(|index| (self.functions.character_at)(object, index));
            numbers.map(|number| char::from_u32(number).unwrap_or(char::REPLACEMENT_CHARACTER)).collect()
        }
    }
}
