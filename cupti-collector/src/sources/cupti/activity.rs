//! The writer's end of CUPTI: completed buffers in, activities out.

use std::collections::BTreeMap;
use std::ffi::CStr;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::buffers::{Completed, POOL};
use super::clock::CuptiClock;
use super::control::Control;
use super::decode::{Decoder, RawBuffer};
use super::tape::Entry;
use crate::session::Session;
use crate::writer::{Sink, Source};

/// Flushing and stopping CUPTI may block, so they are left to the monitor's thread, which the job asks beforehand.
pub(super) struct CuptiSource {
    control: Arc<Control>,
    first_reading: CuptiClock,
    decoder: Decoder,
    polled: Vec<Completed>,
    /// Where each record of the current buffer begins.
    starts: Vec<u32>,
}

impl Source for CuptiSource {
    fn name(&self) -> &'static str {
        "cupti"
    }

    fn start(&mut self, sink: &mut Sink) {
        sink.assembler.expect_device_work();
    }

    fn poll(&mut self, session: &Session) {
        session.count_loss("gpu_records_dropped_because_the_writer_was_behind", POOL.discarded.swap(0, Relaxed));
        session.count_loss(
            "gpu_records_dropped_because_they_came_in_a_buffer_of_another_tool",
            POOL.foreign.swap(0, Relaxed),
        );
        for _ in 0..POOL.completed.len() {
            self.polled.extend(POOL.completed.pop());
        }
    }

    fn deliver(&mut self, sink: &mut Sink) {
        if self.control.has_restarted.swap(false, Relaxed) {
            self.decoder.restart_correlations();
            if let Some(tape) = &mut sink.tape {
                tape.write(&Entry::RestartCorrelations);
            }
        }
        if self.control.may_mislabel_graphs.swap(false, Relaxed) {
            sink.assembler.distrust_graph_correlations();
            if let Some(tape) = &mut sink.tape {
                tape.write(&Entry::DistrustGraphCorrelations);
            }
        }
        for buffer in std::mem::take(&mut self.polled) {
            self.decode(&buffer, sink);
            buffer.recycle();
        }
        self.control.decoded_records.store(self.decoder.records, Relaxed);
        sink.session.used_devices.fetch_or(self.decoder.used_devices, Relaxed);
    }
}

impl CuptiSource {
    pub(super) fn new(control: Arc<Control>) -> Self {
        let first_reading = CuptiClock::read(control.session.clock);
        Self { control, first_reading, decoder: Decoder::default(), polled: Vec::new(), starts: Vec::new() }
    }

    fn decode(&mut self, buffer: &Completed, sink: &mut Sink) {
        let cupti = &self.control.libraries.cupti;
        self.starts.clear();
        // SAFETY: CUPTI completed this buffer.
        let is_whole = unsafe { cupti.find_records(buffer.bytes(), |start| self.starts.push(start)) };
        if !is_whole {
            sink.assembler.output.lose("gpu_buffers_could_not_be_read_to_their_end", 1);
        }
        let clock = CuptiClock::read(sink.session.clock).paced_by(&self.first_reading);
        let raw = RawBuffer { bytes: buffer.bytes(), starts: &self.starts, clock };
        let is_taped = sink.tape.is_some();
        let mut taped_strings = BTreeMap::new();
        self.decoder.decode(&raw, &mut sink.assembler, &mut |address, use_text| {
            // SAFETY: the decoder passes only the non-null name fields of CUPTI's records, which point to C strings
            // that CUPTI keeps.
            let text = unsafe { CStr::from_ptr(address as *const _) };
            if is_taped {
                taped_strings.entry(address).or_insert_with(|| text.to_string_lossy().into_owned());
            }
            use_text(text.to_bytes());
        });
        if let Some(tape) = &mut sink.tape {
            tape.write(&Entry::buffer(cupti.version, &raw, taped_strings));
        }
    }
}
