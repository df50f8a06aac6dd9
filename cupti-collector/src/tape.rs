//! A copy of all that the writer is given, raw CUPTI buffers included, as JSON lines.
//!
//! `MAREY_TAPE=folder` turns it on. A tape made on a GPU replays through the decoder and the assembler without one.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Write;
use std::path::Path;
use std::sync::Arc;
use std::thread::JoinHandle;

use crossbeam_channel::{Sender, bounded};
use marey_format::internal::RankTime;
use serde::{Deserialize, Serialize};

use crate::assemble::Patience;
use crate::cupti::{CuptiClock, RawBuffer};
use crate::descriptors::spawn_apart;
use crate::record::Record;
use crate::session::Session;

#[derive(Serialize, Deserialize)]
enum Entry {
    Labels(Vec<String>),
    Host(i64, Record),
    Buffer { cupti_version: u32, hex: String, starts: Vec<u32>, clock: CuptiClock, strings: BTreeMap<u64, String> },
    Settle(RankTime, Patience),
    DistrustGraphCorrelations,
}

pub(crate) struct Tape {
    lines: Vec<u8>,
    to_file: Sender<Vec<u8>>,
    thread: JoinHandle<()>,
}

impl Tape {
    pub(crate) fn from_environment(session: Arc<Session>) -> Option<Self> {
        let path = Path::new(&std::env::var_os("MAREY_TAPE")?).join(format!("{}.jsonl", session.identity().1));
        let (to_file, inbox) = bounded::<Vec<u8>>(1);
        let thread = spawn_apart("marey-tape", move || {
            let write = |mut file: File| inbox.iter().try_for_each(|lines| file.write_all(&lines));
            if let Err(error) = File::create(&path).and_then(write) {
                session.warn(&format!("MAREY_TAPE is ignored: {}: {error}", path.display()));
            }
        });
        Some(Self { lines: Vec::new(), to_file, thread: thread.ok()? })
    }

    pub(crate) fn labels(&mut self, texts: &[String]) {
        if !texts.is_empty() {
            self.write(&Entry::Labels(texts.to_vec()));
        }
    }

    pub(crate) fn record(&mut self, thread: i64, record: &Record) {
        self.write(&Entry::Host(thread, *record));
    }

    pub(crate) fn buffer(&mut self, cupti_version: u32, buffer: &RawBuffer, strings: BTreeMap<u64, String>) {
        let hex = buffer
            .bytes
            .iter()
            .flat_map(|byte| [byte >> 4, byte & 15])
            .filter_map(|digit| char::from_digit(digit.into(), 16));
        self.write(&Entry::Buffer {
            cupti_version,
            hex: hex.collect(),
            starts: buffer.starts.to_vec(),
            clock: buffer.clock,
            strings,
        });
    }

    pub(crate) fn distrust_graph_correlations(&mut self) {
        self.write(&Entry::DistrustGraphCorrelations);
    }

    pub(crate) fn settle(&mut self, now: RankTime, patience: Patience) {
        self.write(&Entry::Settle(now, patience));
        drop(self.to_file.send(std::mem::take(&mut self.lines)));
    }

    fn write(&mut self, entry: &Entry) {
        drop(serde_json::to_writer(&mut self.lines, entry));
        self.lines.push(b'\n');
    }

    /// Waits until all that has been settled is in the file.
    pub(crate) fn finish(self) {
        drop(self.to_file);
        drop(self.thread.join());
    }
}

/// The rows that a tape gives, and the kinds of loss and the warnings that came with them.
pub fn replay_tape(tape: &str) -> Result<(marey_format::internal::Tables, Vec<String>), Box<dyn std::error::Error>> {
    let (mut assembler, mut decoder) = (crate::assemble::Assembler::default(), crate::cupti::Decoder::default());
    assembler.expect_device_work();
    for line in tape.lines() {
        match serde_json::from_str(line)? {
            Entry::Labels(texts) => assembler.learn_labels(&texts),
            Entry::Host(thread, record) => assembler.host(thread, &record),
            Entry::DistrustGraphCorrelations => assembler.distrust_graph_correlations(),
            Entry::Settle(now, patience) => assembler.settle(now, patience),
            Entry::Buffer { hex, starts, clock, strings, .. } => {
                let byte = |at: usize| u8::from_str_radix(hex.get(at..at + 2).unwrap_or_default(), 16);
                let bytes = (0..hex.len()).step_by(2).map(byte).collect::<Result<Vec<_>, _>>()?;
                decoder.decode(
                    &RawBuffer { bytes: &bytes, starts: &starts, clock },
                    &mut assembler,
                    &mut |address, use_text| {
                        use_text(strings.get(&address).map_or(&[], String::as_bytes));
                    },
                );
            }
        }
    }
    let output = assembler.output;
    Ok((output.tables, output.losses.into_keys().chain(output.warnings).map(str::to_owned).collect()))
}
