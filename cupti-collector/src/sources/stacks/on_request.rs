//! The stacks of all Python's threads, for a job that stands still.
//!
//! A thread first asks for the GIL, and holds it while the stacks are read, so that they cannot change meanwhile. If it
//! gets no turn, that tells something too, and they are read without.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use crossbeam_channel::{Receiver, TryRecvError, bounded};
use marey_format::internal::Stack;

use super::interpreter::{Interpreter, ThreadStack, frame_in_words};
use crate::base::descriptors::run_apart;
use crate::base::threads::spawn;

const MOST_FRAMES: usize = 100;
const MOST_THREADS: usize = 100;
const TRIES: usize = 5;

/// Takes the GIL, calls its argument, and lets go.
pub type WithGil = fn(&dyn Fn());

pub(crate) struct StackSource {
    with_gil: WithGil,
    request: Option<Request>,
}

/// A thread that waits for the GIL, or has had it.
struct Request {
    has_gil: Arc<AtomicBool>,
    stacks: Receiver<Vec<ThreadStack>>,
}

#[derive(Default)]
pub(crate) struct Answer {
    /// The training thread's is first.
    pub stacks: Vec<Stack>,
    pub is_gil_held: bool,
}

impl StackSource {
    pub(crate) fn new(with_gil: WithGil) -> Self {
        Self { with_gil, request: None }
    }

    pub(crate) fn ask(&mut self) {
        let is_still_waiting = self.request.as_ref().is_some_and(|request| !request.has_gil.load(Relaxed));
        if is_still_waiting {
            return;
        }
        let (sender, stacks) = bounded(1);
        let has_gil = Arc::new(AtomicBool::new(false));
        self.request = Some(Request { has_gil: has_gil.clone(), stacks });
        let with_gil = self.with_gil;
        drop(spawn("marey-stacks", move || {
            with_gil(&|| {
                has_gil.store(true, Relaxed);
                drop(sender.send(read_own_stacks()));
            });
        }));
    }

    /// `None` while the answer may yet come. The thread is named as `threading.get_ident()` names it.
    pub(crate) fn answer(&mut self, is_overdue: bool, training_thread: u64) -> Option<Answer> {
        let request = self.request.as_ref()?;
        match request.stacks.try_recv() {
            Ok(stacks) => Some(Answer { stacks: in_words(stacks, training_thread), is_gil_held: false }),
            Err(TryRecvError::Empty) if is_overdue && !request.has_gil.load(Relaxed) => {
                Some(Answer { stacks: in_words(read_own_stacks(), training_thread), is_gil_held: true })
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

/// Empty if this Python cannot be read, which the sampler has warned of.
fn read_own_stacks() -> Vec<ThreadStack> {
    let read = || {
        let mut interpreter = Interpreter::take_own().ok()?;
        let stacks = (0..TRIES).find_map(|_| interpreter.stacks());
        interpreter.put_back();
        stacks
    };
    run_apart("marey-walk", read).ok().flatten().unwrap_or_default()
}

fn in_words(mut threads: Vec<ThreadStack>, training_thread: u64) -> Vec<Stack> {
    threads.retain(|stack| !stack.frames.is_empty());
    threads.sort_by_key(|stack| stack.thread != training_thread);
    let in_words = |stack: &ThreadStack| Stack {
        is_training: stack.thread == training_thread,
        frames: stack.frames.iter().take(MOST_FRAMES).map(frame_in_words).collect(),
    };
    threads.iter().take(MOST_THREADS).map(in_words).collect()
}
