//! The thread that makes the calls into CUPTI that may block, so that a hung GPU stops nothing else.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use crossbeam_channel::{Receiver, RecvTimeoutError, Sender, unbounded};
use marey_format::stored::CUPTI_TAKEN_OVER;

use super::buffers::POOL;
use super::control::Control;
use crate::base::error::Error;
use crate::base::threads::spawn;

const FLUSH_INTERVAL: Duration = Duration::from_millis(250);
/// How long work that is still queued on the GPU is given to finish at the end.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(5);

/// Each is answered by dropping its sender.
pub(super) enum Request {
    Flush(Sender<()>),
    Release(Sender<()>),
}

pub(super) fn start(control: Arc<Control>, hang_timeout: Duration) -> Result<Sender<Request>, Error> {
    let (requests, inbox) = unbounded();
    spawn("marey-cupti", move || flush_regularly(&control, &inbox, hang_timeout))?;
    Ok(requests)
}

fn flush_regularly(control: &Control, inbox: &Receiver<Request>, hang_timeout: Duration) {
    let mut hang = HangWatch::new(control);
    let mut takeover = TakeoverWatch::new(control);
    loop {
        match inbox.recv_timeout(FLUSH_INTERVAL) {
            Ok(Request::Flush(_done)) if control.is_held() => {
                flush(control, false);
                takeover.check(control, hang_timeout);
            }
            Ok(Request::Release(_done)) if control.is_held() => release(control, &mut takeover),
            Err(RecvTimeoutError::Timeout) if control.is_recording() || (control.is_held() && POOL.is_lending()) => {
                flush(control, hang.has_just_hung(control, hang_timeout));
                takeover.check(control, hang_timeout);
            }
            Err(RecvTimeoutError::Disconnected) => return,
            Ok(_) | Err(RecvTimeoutError::Timeout) => {
                // CUPTI is off, lent or given up, so its silence means nothing.
                hang = HangWatch::new(control);
                takeover = TakeoverWatch::new(control);
            }
        }
    }
}

fn flush(control: &Control, forced: bool) {
    let cupti = &control.libraries.cupti;
    // A flush that fails brings no buffers, which the watches below notice.
    drop(cupti.flush(forced));
    control.session.count_loss("gpu_records_dropped_by_cupti", cupti.dropped_records() as u64);
}

/// Waits for queued work by watching buffers come back. Synchronising the device could hang, or break a capture.
fn release(control: &Control, takeover: &mut TakeoverWatch) {
    let began = Instant::now();
    flush(control, false);
    while POOL.is_lending() && began.elapsed() < DRAIN_TIMEOUT {
        std::thread::sleep(Duration::from_millis(2));
        flush(control, false);
    }
    if began.elapsed() >= DRAIN_TIMEOUT {
        control.keep_attached();
    }
    takeover.check(control, Duration::ZERO);
    if control.is_held() {
        control.stop_recording();
        flush(control, true);
        control.give_back();
    }
}

/// Notices when neither steps nor records come any more. Buffers are no sign of life: each flush makes CUPTI report
/// that flush.
struct HangWatch {
    fences: u64,
    records: u64,
    since: Instant,
    was_forced: bool,
}

impl HangWatch {
    fn new(control: &Control) -> Self {
        Self {
            fences: control.fences.load(Relaxed),
            records: control.decoded_records.load(Relaxed),
            since: Instant::now(),
            was_forced: false,
        }
    }

    /// True only once for each hang.
    fn has_just_hung(&mut self, control: &Control, hang_timeout: Duration) -> bool {
        let now = Self::new(control);
        if (now.fences, now.records) != (self.fences, self.records) {
            *self = now;
        }
        self.since.elapsed() > hang_timeout && !std::mem::replace(&mut self.was_forced, true)
    }
}

/// Notices when another client has registered buffer callbacks over ours, of which CUPTI says nothing. Each fence
/// leaves a record, so after a fence a forced flush brings a buffer back unless they all go elsewhere.
struct TakeoverWatch {
    returned: u64,
    /// When a buffer was last seen to have come back, and the fences made until then.
    since: Instant,
    fences: u64,
}

impl TakeoverWatch {
    fn new(control: &Control) -> Self {
        Self { returned: POOL.returned.load(Relaxed), since: Instant::now(), fences: control.fences.load(Relaxed) }
    }

    fn check(&mut self, control: &Control, timeout: Duration) {
        // A fence is counted after its call, so the record of one may have come back already.
        let is_owed = control.fences.load(Relaxed) - self.fences > 1 && self.since.elapsed() >= timeout;
        let has_returned = || POOL.returned.load(Relaxed) != self.returned;
        if is_owed && !has_returned() {
            flush(control, true);
        }
        if has_returned() {
            *self = Self::new(control);
        } else if is_owed {
            control.session.warn(CUPTI_TAKEN_OVER);
            control.stand_aside();
            // Our buffers have gone to the other client, and no later recording should wait for them.
            POOL.lent.store(0, Relaxed);
        }
    }
}
