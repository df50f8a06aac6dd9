//! CUPTI's lines on a tape: its raw buffers, with the strings that they point to.

use std::collections::BTreeMap;
use std::error::Error;
use std::num::ParseIntError;

use serde::{Deserialize, Serialize};

use super::clock::CuptiClock;
use super::decode::{Decoder, RawBuffer};
use crate::assemble::Assembler;

#[derive(Serialize, Deserialize)]
pub(super) enum Entry {
    Buffer { cupti_version: u32, hex: String, starts: Vec<u32>, clock: CuptiClock, strings: BTreeMap<u64, String> },
    DistrustGraphCorrelations,
    RestartCorrelations,
}

impl Entry {
    pub(super) fn buffer(cupti_version: u32, buffer: &RawBuffer, strings: BTreeMap<u64, String>) -> Self {
        let hex = to_hex(buffer.bytes);
        Self::Buffer { cupti_version, hex, starts: buffer.starts.to_vec(), clock: buffer.clock, strings }
    }
}

/// Stands in for CUPTI when a tape is replayed.
#[derive(Default)]
pub(crate) struct Player {
    decoder: Decoder,
}

impl Player {
    pub(crate) fn play(&mut self, line: &str, assembler: &mut Assembler) -> Result<(), Box<dyn Error>> {
        match serde_json::from_str(line)? {
            Entry::DistrustGraphCorrelations => assembler.distrust_graph_correlations(),
            Entry::RestartCorrelations => self.decoder.restart_correlations(),
            Entry::Buffer { hex, starts, clock, strings, .. } => {
                let buffer = RawBuffer { bytes: &from_hex(&hex)?, starts: &starts, clock };
                self.decoder.decode(&buffer, assembler, &mut |address, use_text| {
                    use_text(strings.get(&address).map_or(&[], String::as_bytes));
                });
            }
        }
        Ok(())
    }
}

fn to_hex(bytes: &[u8]) -> String {
    let digits = bytes.iter().flat_map(|byte| [byte >> 4, byte & 15]);
    digits.filter_map(|digit| char::from_digit(digit.into(), 16)).collect()
}

fn from_hex(hex: &str) -> Result<Vec<u8>, ParseIntError> {
    let pairs = (0..hex.len()).step_by(2).map(|start| hex.get(start..start + 2).unwrap_or_default());
    pairs.map(|pair| u8::from_str_radix(pair, 16)).collect()
}
