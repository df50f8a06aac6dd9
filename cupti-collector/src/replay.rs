//! Playing a tape back through the decoder and the assembler. That is how a real GPU's buffers are tested without one.

use std::error::Error;

use marey_format::internal::Tables;

use crate::assemble::Assembler;
use crate::sources::cupti;
use crate::writer::tape::Entry;

/// The rows that a tape gives, and the kinds of loss and the warnings that came with them.
pub fn replay_tape(tape: &str) -> Result<(Tables, Vec<String>), Box<dyn Error>> {
    let mut assembler = Assembler::default();
    assembler.expect_device_work();
    let mut cupti = cupti::Player::default();
    for line in tape.lines() {
        match serde_json::from_str(line) {
            Ok(Entry::Labels(texts)) => assembler.learn_labels(&texts),
            Ok(Entry::Host(thread, record)) => assembler.host(thread, &[record]),
            Ok(Entry::Settle(now, urgency)) => assembler.settle(now, urgency),
            // A line that is not the writer's is a source's.
            Err(_) => cupti.play(line, &mut assembler)?,
        }
    }
    let output = assembler.output;
    let troubles = output.losses.into_keys().chain(output.warnings).map(str::to_owned).collect();
    Ok((output.tables, troubles))
}
