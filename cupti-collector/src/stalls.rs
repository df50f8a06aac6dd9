//! Noticing that the job stands still, and getting Python's stacks without needing the GIL.
//!
//! Walking another thread's frames while it runs can crash. So a Python thread is asked first, and does it under the GIL.
//! If that gets no turn, faulthandler's signal handler is called as a plain function, which interrupts none of the job's
//! threads. Whoever has the GIL may still be changing frames, so that call is made in a process whose crash costs nothing.

use std::fs::File;
use std::io::{Seek, Write};

use marey_format::internal::{Nanos, Progress, RankTime, Stack, Stall};

/// Less than `marey hang` waits, so that the stacks are there when it gives a verdict.
const LEAST_PATIENCE: Nanos = Nanos::from_millis(3000);
const GIL_PATIENCE: Nanos = Nanos::from_millis(1500);
/// Stacks are taken again after twice as long each time, up to this.
const LONGEST_PAUSE: Nanos = Nanos::from_millis(60_000);
const MOST_BYTES: u64 = 256 << 10;
/// What the Python thread writes once it has begun, and once it is done.
const BEGUN: &str = "begun\n";
const DONE: &str = "done\n";

/// A signal, and the function that handles it.
type Handler = (i32, extern "C" fn(i32));

pub struct StackSource {
    /// A byte here wakes the Python thread.
    pub bell: File,
    /// Both ways write faulthandler's text here.
    pub dump: File,
    /// The signal that faulthandler was registered for, with `dump`, and the handler that it installed.
    handler: Option<Handler>,
    /// As `threading.get_ident()` gives them.
    training_thread: u64,
    own_thread: u64,
}

impl StackSource {
    /// faulthandler must have just been registered for `signal`, and Python must outlive the recording.
    pub fn new(bell: File, dump: File, signal: Option<i32>, [training_thread, own_thread]: [u64; 2]) -> Self {
        let handler = signal.and_then(|signal| {
            // SAFETY: `sigaction` is plain data, and with no new action the call only reads. Any value but the two
            // constants is a function, and without SA_SIGINFO it takes one integer.
            unsafe {
                let mut action: libc::sigaction = std::mem::zeroed();
                let is_plain = libc::sigaction(signal, std::ptr::null(), &mut action) == 0
                    && action.sa_flags & libc::SA_SIGINFO == 0
                    && ![libc::SIG_DFL, libc::SIG_IGN].contains(&action.sa_sigaction);
                is_plain.then(|| (signal, std::mem::transmute::<usize, extern "C" fn(i32)>(action.sa_sigaction)))
            }
        });
        Self { bell, dump, handler, training_thread, own_thread }
    }

    fn ask(&mut self) {
        drop(self.dump.set_len(0).and_then(|()| self.dump.rewind()).and_then(|()| self.bell.write_all(b"!")));
    }

    /// The stacks, and whether the GIL was held; `None` while the answer may yet come.
    fn answer(&mut self, is_overdue: bool) -> Option<(Vec<Stack>, bool)> {
        let text = self.text();
        if text.contains(DONE) || (is_overdue && text.contains(BEGUN)) {
            return Some((self.parse(&text), false));
        }
        is_overdue.then(|| {
            self.handler.inspect(|&handler| call_apart(handler));
            (self.parse(&self.text()), true)
        })
    }

    fn text(&self) -> String {
        use std::os::unix::fs::FileExt;
        let mut bytes = vec![0; self.dump.metadata().map_or(0, |file| file.len()).min(MOST_BYTES) as usize];
        drop(self.dump.read_exact_at(&mut bytes, 0));
        String::from_utf8_lossy(&bytes).into_owned()
    }

    fn parse(&self, text: &str) -> Vec<Stack> {
        let mut threads = Vec::<(Option<u64>, Vec<String>)>::new();
        for line in text.lines() {
            if let Some((_, rest)) = line.split_once("hread 0x").filter(|_| !line.starts_with(' ')) {
                threads.push((rest.split(' ').next().and_then(|id| u64::from_str_radix(id, 16).ok()), Vec::new()));
            } else if let Some((file, rest)) = line.strip_prefix("  File \"").and_then(|it| it.rsplit_once("\", line "))
                && let Some(((number, function), (_, frames))) = rest.split_once(" in ").zip(threads.last_mut())
            {
                frames.push(format!("{function} ({file}:{number})"));
            }
        }
        threads.retain(|(id, frames)| *id != Some(self.own_thread) && !frames.is_empty());
        let stacks =
            threads.into_iter().map(|(id, frames)| Stack { is_training: id == Some(self.training_thread), frames });
        let mut stacks: Vec<_> = stacks.collect();
        stacks.sort_by_key(|stack| !stack.is_training);
        stacks
    }
}

/// Calls it in a process that shares this one's memory and files, and waits a second at most.
fn call_apart(mut handler: Handler) {
    extern "C" fn leave(_: i32) {
        // SAFETY: `_exit` may be called from a signal handler, and ends only the child.
        unsafe { libc::_exit(1) }
    }
    extern "C" fn child(handler: *mut libc::c_void) -> i32 {
        // SAFETY: the pointer is to the parent's `Handler`, and the parent sleeps until the child is gone. The child has its
        // own signal actions, mask and alarm. It leaves by `_exit`, since a core dump would end all who share its memory.
        unsafe {
            let mut mask: libc::sigset_t = std::mem::zeroed();
            libc::sigfillset(&mut mask);
            for signal in [libc::SIGSEGV, libc::SIGBUS, libc::SIGABRT, libc::SIGALRM] {
                libc::signal(signal, leave as *const () as usize);
                libc::sigdelset(&mut mask, signal);
            }
            libc::sigprocmask(libc::SIG_SETMASK, &mask, std::ptr::null_mut());
            libc::alarm(1);
            let (signal, handler) = *handler.cast::<Handler>();
            handler(signal);
        }
        0
    }
    let mut stack = vec![0u128; 16 << 10];
    // With no exit signal, the job gets no SIGCHLD, and its own `wait` does not see the child.
    let flags = libc::CLONE_VM | libc::CLONE_VFORK | libc::CLONE_FILES;
    // SAFETY: this thread sleeps until the child has ended, so the stack and `handler` outlive it, and nothing else uses the
    // thread's local storage meanwhile.
    unsafe {
        let pid = libc::clone(child, stack.as_mut_ptr_range().end.cast(), flags, (&raw mut handler).cast());
        if pid > 0 {
            libc::waitpid(pid, std::ptr::null_mut(), libc::__WCLONE);
        }
    }
}

pub(crate) enum News {
    Stalled(Stall),
    Resumed,
}

#[derive(Default)]
pub(crate) struct StallWatch {
    pub source: Option<StackSource>,
    asked: Option<RankTime>,
    /// When the job last moved, and when that was last reported.
    reported: Option<(RankTime, RankTime)>,
}

impl StallWatch {
    /// Never waits.
    pub(crate) fn check(&mut self, now: RankTime, moved: RankTime, progress: Progress) -> Option<News> {
        if self.reported.take_if(|(since, _)| *since != moved).is_some() {
            self.asked = None;
            return Some(News::Resumed);
        }
        let usual = progress.step_ns.unwrap_or_default();
        let due = match self.reported {
            Some((_, at)) => at + (at - moved).min(LONGEST_PAUSE),
            None => moved + LEAST_PATIENCE.max(usual + usual),
        };
        if now < due {
            self.asked = None;
            return None;
        }
        let (stacks, is_gil_held) = match (&mut self.source, self.asked) {
            (None, _) => Default::default(),
            (Some(source), Some(asked)) => source.answer(now - asked >= GIL_PATIENCE)?,
            (Some(source), None) => {
                source.ask();
                self.asked = Some(now);
                return None;
            }
        };
        (self.asked, self.reported) = (None, Some((moved, now)));
        Some(News::Stalled(Stall { since_ns: moved, is_gil_held, stacks }))
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicI32, Ordering::SeqCst};

    use super::call_apart;

    #[test]
    fn a_walk_that_crashes_or_hangs_costs_only_itself() {
        static SEEN: AtomicI32 = AtomicI32::new(0);
        extern "C" fn walk(signal: i32) {
            SEEN.fetch_add(1, SeqCst);
            // SAFETY: neither call touches memory.
            unsafe {
                if signal != 0 {
                    libc::kill(libc::getpid(), signal);
                }
                libc::pause();
            }
            SEEN.fetch_add(100, SeqCst);
        }
        for signal in [libc::SIGSEGV, libc::SIGBUS, 0] {
            call_apart((signal, walk));
        }
        assert_eq!(SEEN.load(SeqCst), 3);
    }
}
