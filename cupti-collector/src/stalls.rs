//! Noticing that the job stands still, and getting Python's stacks without needing the GIL.
//!
//! Walking another thread's frames while it runs can crash. So a Python thread is asked first, and does it under the GIL.
//! If that gets no turn, the GIL is stuck and no frame can change: then faulthandler's signal handler is called from here,
//! as a plain function, which interrupts none of the job's threads.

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

pub struct StackSource {
    /// A byte here wakes the Python thread.
    pub bell: File,
    /// Both ways write faulthandler's text here.
    pub dump: File,
    /// The signal that faulthandler was registered for, with `dump`, and the handler that it installed.
    handler: Option<(i32, extern "C" fn(i32))>,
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
            self.handler.inspect(|(signal, handler)| handler(*signal));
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
