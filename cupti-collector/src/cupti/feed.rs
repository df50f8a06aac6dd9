//! The writer's end of CUPTI: completed buffers in, activities out.

use std::ffi::CStr;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};

use crossbeam_queue::ArrayQueue;
use cupti_sys::Cupti;
use marey_format::internal::DeviceSample;

use super::buffers::{Completed, POOL};
use super::{Activity, CuptiClock, Decoder, RawBuffer};
use crate::assemble::Assembler;
use crate::clock::Clock;
use crate::session::Session;
use crate::tape::Tape;

/// What the writer and the monitor's threads tell each other.
pub(super) struct Link {
    /// A bit for each device that has run work.
    pub used_devices: AtomicU64,
    /// How many calls and pieces of device work have been decoded.
    pub records: AtomicU64,
    /// From now on, CUPTI may give a graph's work the wrong correlation id.
    pub may_mislabel_graphs: AtomicBool,
    pub samples: ArrayQueue<DeviceSample>,
}

pub(crate) struct Feed {
    cupti: &'static Cupti,
    link: Arc<Link>,
    clock: Clock,
    first_reading: CuptiClock,
    decoder: Decoder,
    starts: Vec<u32>,
}

pub(crate) struct Delivery(Vec<Completed>);

impl Feed {
    pub(super) fn new(cupti: &'static Cupti, clock: Clock) -> (Self, Arc<Link>) {
        POOL.cupti.get_or_init(|| cupti);
        POOL.discarded.store(0, Relaxed);
        POOL.foreign.store(0, Relaxed);
        let link = Arc::new(Link {
            used_devices: AtomicU64::new(0),
            records: AtomicU64::new(0),
            may_mislabel_graphs: AtomicBool::new(false),
            samples: ArrayQueue::new(1024),
        });
        let (first_reading, decoder) = (CuptiClock::read(clock), Decoder::default());
        (Self { cupti, link: link.clone(), clock, first_reading, decoder, starts: Vec::new() }, link)
    }

    pub(crate) fn take(&mut self, session: &Session) -> Delivery {
        session.count_loss("gpu_records_dropped_because_the_writer_was_behind", POOL.discarded.swap(0, Relaxed));
        session.count_loss(
            "gpu_records_dropped_because_they_came_in_a_buffer_of_another_tool",
            POOL.foreign.swap(0, Relaxed),
        );
        Delivery((0..POOL.completed.len()).filter_map(|_| POOL.completed.pop()).collect())
    }

    pub(crate) fn decode(&mut self, delivery: Delivery, assembler: &mut Assembler, mut tape: Option<&mut Tape>) {
        while let Some(sample) = self.link.samples.pop() {
            assembler.device(Activity::Sample(sample));
        }
        if self.link.may_mislabel_graphs.swap(false, Relaxed) {
            assembler.distrust_graph_correlations();
            if let Some(tape) = &mut tape {
                tape.distrust_graph_correlations();
            }
        }
        for buffer in delivery.0 {
            self.starts.clear();
            // SAFETY: CUPTI completed this buffer.
            if !unsafe { self.cupti.find_records(buffer.bytes(), |start| self.starts.push(start)) } {
                assembler.output.lose("gpu_buffers_could_not_be_read_to_their_end", 1);
            }
            let clock = CuptiClock::read(self.clock).paced_by(&self.first_reading);
            let raw = RawBuffer { bytes: buffer.bytes(), starts: &self.starts, clock };
            let mut strings = tape.as_ref().map(|_| std::collections::BTreeMap::new());
            self.decoder.decode(&raw, assembler, &mut |address, use_text| {
                // SAFETY: the decoder passes only the non-null name fields of CUPTI's records, which point to C
                // strings that CUPTI keeps.
                let text = unsafe { CStr::from_ptr(address as *const _) };
                if let Some(strings) = &mut strings {
                    strings.entry(address).or_insert_with(|| text.to_string_lossy().into_owned());
                }
                use_text(text.to_bytes());
            });
            if let (Some(tape), Some(strings)) = (&mut tape, strings) {
                tape.buffer(self.cupti.version, &raw, strings);
            }
            buffer.recycle();
        }
        self.link.records.store(self.decoder.records, Relaxed);
        self.link.used_devices.store(self.decoder.used_devices, Relaxed);
    }
}
