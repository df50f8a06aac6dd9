//! Python's stacks, for a job that stands still.
//!
//! Frames that change while they are walked give a wrong stack or a crash, so a thread first asks for the GIL, and holds
//! it during the walk. If it gets no turn, the walk is made without.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use crossbeam_channel::{Receiver, TryRecvError, bounded};
use marey_format::internal::Stack;

use super::walker::Walker;
use crate::base::paths::shorten_path;
use crate::base::threads::spawn;

/// Takes the GIL, calls its argument, and lets go.
type WithGil = fn(&dyn Fn());

pub struct StackSource {
    walker: Arc<Walker>,
    with_gil: WithGil,
    request: Option<Request>,
}

/// A thread that waits for the GIL, or has had it.
struct Request {
    has_gil: Arc<AtomicBool>,
    dump: Receiver<String>,
}

#[derive(Default)]
pub(crate) struct Answer {
    /// The training thread's is first.
    pub stacks: Vec<Stack>,
    pub is_gil_held: bool,
}

impl StackSource {
    /// faulthandler must have just been registered for `signal`, to write to standard error.
    pub fn new(signal: i32, with_gil: WithGil) -> Option<Self> {
        Some(Self { walker: Arc::new(Walker::for_signal(signal)?), with_gil, request: None })
    }

    pub(crate) fn ask(&mut self) {
        let is_still_waiting = self.request.as_ref().is_some_and(|request| !request.has_gil.load(Relaxed));
        if is_still_waiting {
            return;
        }
        let (sender, dump) = bounded(1);
        let has_gil = Arc::new(AtomicBool::new(false));
        self.request = Some(Request { has_gil: has_gil.clone(), dump });
        let (walker, with_gil) = (self.walker.clone(), self.with_gil);
        drop(spawn("marey-stacks", move || {
            with_gil(&|| {
                has_gil.store(true, Relaxed);
                drop(sender.send(walker.dump()));
            });
        }));
    }

    /// `None` while the answer may yet come. The thread is named as `threading.get_ident()` names it.
    pub(crate) fn answer(&mut self, is_overdue: bool, training_thread: u64) -> Option<Answer> {
        let request = self.request.as_ref()?;
        match request.dump.try_recv() {
            Ok(dump) => Some(Answer { stacks: parse(&dump, training_thread), is_gil_held: false }),
            Err(TryRecvError::Empty) if is_overdue && !request.has_gil.load(Relaxed) => {
                Some(Answer { stacks: parse(&self.walker.dump(), training_thread), is_gil_held: true })
            }
            Err(TryRecvError::Empty) => None,
            // The thread could not start, or Python is ending.
            Err(TryRecvError::Disconnected) => {
                self.request = None;
                Some(Answer::default())
            }
        }
    }
}

/// Reads faulthandler's text.
fn parse(dump: &str, training_thread: u64) -> Vec<Stack> {
    let mut stacks = Vec::<Stack>::new();
    for line in dump.lines() {
        if let Some(rest) = line.strip_prefix("Thread 0x").or_else(|| line.strip_prefix("Current thread 0x")) {
            let thread = rest.split(' ').next().and_then(|digits| u64::from_str_radix(digits, 16).ok());
            stacks.push(Stack { is_training: thread == Some(training_thread), frames: Vec::new() });
        } else if let (Some(frame), Some(stack)) = (parse_frame(line), stacks.last_mut()) {
            stack.frames.push(frame);
        }
    }
    stacks.retain(|stack| !stack.frames.is_empty());
    stacks.sort_by_key(|stack| !stack.is_training);
    stacks
}

/// From a line such as `  File "/home/ada/train.py", line 12 in load`.
fn parse_frame(line: &str) -> Option<String> {
    let (file, rest) = line.strip_prefix("  File \"")?.rsplit_once("\", line ")?;
    let (number, function) = rest.split_once(" in ")?;
    Some(format!("{} ({}:{number})", unescape(function), shorten_path(&unescape(file))))
}

/// faulthandler writes only ASCII, and other characters as `\xe9`, `\u4e2d` or `\U0001f600`.
fn unescape(text: &str) -> String {
    let mut pieces = text.split('\\');
    let mut result = pieces.next().unwrap_or_default().to_owned();
    for piece in pieces {
        let end = match piece.chars().next() {
            Some('x') => 3,
            Some('u') => 5,
            Some('U') => 9,
            _ => 0,
        };
        let code = piece.get(1..end).and_then(|digits| u32::from_str_radix(digits, 16).ok());
        if let Some(character) = code.and_then(char::from_u32) {
            result.push(character);
            result.push_str(&piece[end..]);
        } else {
            result.push('\\');
            result.push_str(piece);
        }
    }
    result
}
