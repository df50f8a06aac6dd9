//! Walking Python's frames without the GIL, in a way whose crash costs the job nothing.
//!
//! faulthandler's signal handler is called as a plain function, which interrupts none of the job's threads. The call is
//! made in a process that shares the job's memory and may die alone.

use std::fs::File;
use std::io::{Read, Seek};
use std::ops::Range;
use std::os::fd::{AsRawFd, FromRawFd, RawFd};
use std::sync::atomic::AtomicI32;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use crate::base::descriptors::run_apart;
use crate::base::threads::lock;

const MAX_BYTES: u64 = 256 << 10;

pub(crate) struct Walker {
    signal: i32,
    handler: extern "C" fn(i32),
    /// faulthandler makes one walk at a time, and ignores a second call meanwhile.
    turn: Mutex<()>,
}

/// What the child process is given.
struct Walk<'a> {
    walker: &'a Walker,
    output: RawFd,
}

impl Walker {
    /// `None` unless the signal has a plain handler.
    pub(crate) fn for_signal(signal: i32) -> Option<Self> {
        // SAFETY: `sigaction` is plain data, and with no new action the call only reads. Any value but the two constants
        // is a function, and without SA_SIGINFO it takes one integer.
        unsafe {
            let mut action: libc::sigaction = std::mem::zeroed();
            let is_plain = libc::sigaction(signal, std::ptr::null(), &mut action) == 0
                && action.sa_flags & libc::SA_SIGINFO == 0
                && ![libc::SIG_DFL, libc::SIG_IGN].contains(&action.sa_sigaction);
            if !is_plain {
                return None;
            }
            let handler = std::mem::transmute::<usize, extern "C" fn(i32)>(action.sa_sigaction);
            Some(Self { signal, handler, turn: Mutex::new(()) })
        }
    }

    /// What the handler writes to standard error, as far as it gets in a second.
    pub(crate) fn dump(self: &Arc<Self>) -> String {
        let walker = self.clone();
        run_apart("marey-walk", move || walker.dump_here()).ok().flatten().unwrap_or_default()
    }

    fn dump_here(&self) -> Option<String> {
        let _turn = lock(&self.turn);
        let mut output = file_in_memory()?;
        let statics = zeroed_statics_around(self.handler as usize);
        let before: Vec<_> = statics.iter().map(|word| word.load(Relaxed)).collect();
        if !finishes_in_child(&Walk { walker: self, output: output.as_raw_fd() }) {
            clear_busy_flag(statics, &before);
        }
        let mut bytes = Vec::new();
        output.rewind().ok()?;
        output.take(MAX_BYTES).read_to_end(&mut bytes).ok()?;
        Some(String::from_utf8_lossy(&bytes).into_owned())
    }
}

fn file_in_memory() -> Option<File> {
    // SAFETY: the name ends with a zero, and a descriptor that was just made has no other owner.
    unsafe {
        let descriptor = libc::syscall(libc::SYS_memfd_create, c"marey-stacks".as_ptr(), libc::MFD_CLOEXEC);
        (descriptor >= 0).then(|| File::from_raw_fd(descriptor as RawFd))
    }
}

/// False if the walk crashed, or took more than a second.
fn finishes_in_child(walk: &Walk) -> bool {
    extern "C" fn leave(_: i32) {
        // SAFETY: `_exit` may be called from a signal handler, and ends only the child.
        unsafe { libc::_exit(1) }
    }
    extern "C" fn child(walk: *mut libc::c_void) -> i32 {
        // SAFETY: the pointer is to the parent's `Walk`, and the parent sleeps until the child is gone. The child has its
        // own descriptors, signal actions, mask and alarm. It leaves by `_exit`, since a core dump would end all who share
        // its memory.
        unsafe {
            let Walk { walker, output } = &*walk.cast::<Walk>();
            let mut mask: libc::sigset_t = std::mem::zeroed();
            libc::sigfillset(&mut mask);
            for signal in [libc::SIGSEGV, libc::SIGBUS, libc::SIGABRT, libc::SIGALRM] {
                libc::signal(signal, leave as *const () as usize);
                libc::sigdelset(&mut mask, signal);
            }
            libc::sigprocmask(libc::SIG_SETMASK, &mask, std::ptr::null_mut());
            libc::alarm(1);
            if libc::dup2(*output, libc::STDERR_FILENO) >= 0 {
                (walker.handler)(walker.signal);
            }
        }
        0
    }
    let mut stack = vec![0u128; 16 << 10];
    // With no exit signal, the job gets no SIGCHLD, and its own `wait` does not see the child.
    let flags = libc::CLONE_VM | libc::CLONE_VFORK;
    let mut status = 0;
    // SAFETY: this thread sleeps until the child has ended, so the stack and `walk` outlive it, and nothing else uses the
    // thread's local storage meanwhile.
    unsafe {
        let argument = std::ptr::from_ref(walk).cast_mut().cast();
        let pid = libc::clone(child, stack.as_mut_ptr_range().end.cast(), flags, argument);
        if pid > 0 {
            libc::waitpid(pid, &mut status, libc::__WCLONE);
        }
    }
    status == 0
}

/// faulthandler sets a static flag to 1 during a walk, and prints nothing while it is set. A walk that died would so
/// silence the job's own faulthandler for good. The flag has no symbol, but it is among the words that went from 0 to 1,
/// so if only one did, that is the flag.
fn clear_busy_flag(statics: &[AtomicI32], before: &[i32]) {
    let was_zero = statics.iter().zip(before).filter(|(_, before)| **before == 0);
    let mut candidates: Vec<_> = was_zero.map(|(word, _)| word).collect();
    // Words that the job has changed meanwhile tend to change again, and the flag does not.
    for _ in 0..100 {
        candidates.retain(|word| word.load(Relaxed) == 1);
        match candidates[..] {
            [] => return,
            [flag] => return flag.store(0, Relaxed),
            _ => std::thread::sleep(Duration::from_millis(5)),
        }
    }
}

/// The `.bss` of the program or library that holds this code.
fn zeroed_statics_around(code: usize) -> &'static [AtomicI32] {
    struct Search {
        code: usize,
        found: Range<usize>,
    }
    unsafe extern "C" fn visit(object: *mut libc::dl_phdr_info, _: usize, search: *mut libc::c_void) -> i32 {
        // SAFETY: the loader describes one object for the length of this call, and passes on the pointer given below.
        let (base, headers, search) = unsafe {
            let headers = std::slice::from_raw_parts((*object).dlpi_phdr, (*object).dlpi_phnum.into());
            ((*object).dlpi_addr as usize, headers, &mut *search.cast::<Search>())
        };
        let mut holds_code = false;
        let mut zeroed = 0..0;
        for segment in headers.iter().filter(|header| header.p_type == libc::PT_LOAD) {
            let start = base.wrapping_add(segment.p_vaddr as usize);
            let end = start + segment.p_memsz as usize;
            holds_code |= (start..end).contains(&search.code);
            if segment.p_flags & libc::PF_W != 0 && segment.p_memsz > segment.p_filesz {
                zeroed = start + segment.p_filesz as usize..end;
            }
        }
        if holds_code {
            search.found = zeroed;
        }
        holds_code.into()
    }
    let mut search = Search { code, found: 0..0 };
    // SAFETY: `visit` is given the kind of pointer that it expects.
    unsafe { libc::dl_iterate_phdr(Some(visit), (&raw mut search).cast()) };
    let start = search.found.start.next_multiple_of(size_of::<i32>());
    if start >= search.found.end {
        return &[];
    }
    // SAFETY: the range is aligned, writable, and mapped for as long as Python is loaded, which is for good. Other
    // threads write to it, so it is seen only as atomics.
    unsafe { std::slice::from_raw_parts(start as *const AtomicI32, (search.found.end - start) / size_of::<i32>()) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_walk_that_crashes_or_hangs_costs_only_itself_and_keeps_what_it_wrote() {
        extern "C" fn walk(signal: i32) {
            // SAFETY: the first call is given a text with its length, and the others touch no memory.
            unsafe {
                libc::write(libc::STDERR_FILENO, b"begun".as_ptr().cast(), 5);
                if signal != 0 {
                    libc::kill(libc::getpid(), signal);
                }
                libc::pause();
            }
        }
        for signal in [libc::SIGSEGV, libc::SIGBUS, 0] {
            let walker = Walker { signal, handler: walk, turn: Mutex::new(()) };
            let mut output = file_in_memory().unwrap();
            assert!(!finishes_in_child(&Walk { walker: &walker, output: output.as_raw_fd() }));
            output.rewind().unwrap();
            assert_eq!(std::io::read_to_string(output).unwrap(), "begun");
        }
    }
}
