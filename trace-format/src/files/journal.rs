//! Batches out of one journal, whatever state the file is in.

use std::fs::File;
use std::path::Path;

use arrow_buffer::Buffer;
use arrow_ipc::reader::StreamDecoder;

use super::checksums::journal::{Messages, Next};
use super::decoding::{Sink, contain_panic, refuse_newer};
use crate::base::error::Error;
use crate::base::interrupt::stop_if_interrupted;

/// How a journal ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Tail {
    Whole,
    /// The writer died inside its last batch, which is lost.
    Torn,
}

pub(crate) fn read_journal(path: &Path, sink: &mut Sink) -> Result<Tail, Error> {
    let mut messages = File::open(path).and_then(Messages::new).map_err(Error::io(path))?;
    let mut decoder = StreamDecoder::new();
    contain_panic(path, || {
        loop {
            stop_if_interrupted();
            let mut bytes = match messages.next().map_err(Error::io(path))? {
                Next::Message(message) => Buffer::from_vec(message),
                Next::End => return Ok(Tail::Whole),
                Next::Torn => return Ok(Tail::Torn),
                Next::Damaged(reason) => return Err(Error::damaged(path, reason)),
            };
            while !bytes.is_empty() {
                match decoder.decode(&mut bytes) {
                    Ok(Some(batch)) => {
                        refuse_newer(&batch.schema(), path)?;
                        sink(batch)?;
                    }
                    Ok(None) => {}
                    Err(error) => return Err(Error::damaged(path, error)),
                }
            }
        }
    })
}
