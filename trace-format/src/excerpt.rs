//! A recording as one compressed message, for ranks that share no file system.
//!
//! The message is a run of length-prefixed frames: the process's name, its JSON, then each table as Parquet.

use std::path::Path;

use bytes::{Buf, Bytes};

use crate::base::error::Error;
use crate::description::process::Process;
use crate::files::part::{Wanted, read_parquet};
use crate::read::reader::Recording;
use crate::tables::declare::{Table, TableVisitor};
use crate::tables::names::Names;
use crate::tables::schema::{TABLES, Tables};
use crate::write::encode::encode;

fn origin() -> &'static Path {
    Path::new("a rank's history")
}

pub fn encode_excerpt(recording: &Recording) -> Result<Vec<u8>, Error> {
    let Recording { process, tables, damage } = recording;
    // An excerpt is complete in itself, whatever its process goes on to record.
    let mut described = Process { closed: true, ..process.clone() };
    described.note_damage(damage);
    let json = serde_json::to_vec(&described).map_err(|error| Error::damaged(origin(), error))?;
    let mut frames = vec![process.name.clone().into_bytes(), json];
    for table in TABLES {
        let mut frame = Vec::new();
        let batch = tables.batch(table.name, process.rank, &process.name);
        encode(&mut frame, table, origin(), |sink| batch.map_or(Ok(()), sink))?;
        frames.push(frame);
    }
    Ok(frames.iter().flat_map(|frame| [&(frame.len() as u64).to_le_bytes()[..], frame].concat()).collect())
}

pub fn decode_excerpt(message: Vec<u8>) -> Result<Recording, Error> {
    let mut decoder = Decoder { rest: message.into(), outcome: Ok(()) };
    let name = decoder.frame()?;
    let process = Process::parse(&String::from_utf8_lossy(&name), &decoder.frame()?, origin())?;
    let mut tables = Tables::default();
    tables.visit(&mut decoder);
    decoder.outcome.map(|()| Recording { process, tables, damage: Vec::new() })
}

struct Decoder {
    rest: Bytes,
    outcome: Result<(), Error>,
}

impl Decoder {
    fn frame(&mut self) -> Result<Bytes, Error> {
        let length = self.rest.try_get_u64_le().ok().filter(|&length| length <= self.rest.len() as u64);
        length
            .map(|length| self.rest.split_to(length as usize))
            .ok_or_else(|| Error::damaged(origin(), "it is cut short"))
    }
}

impl TableVisitor for Decoder {
    fn visit<T: Table>(&mut self, table: &mut T, names: &mut Names) {
        if self.outcome.is_ok() {
            let sink = &mut |batch| table.append(&batch, names).map(drop).map_err(|why| Error::damaged(origin(), why));
            self.outcome =
                self.frame().and_then(|frame| read_parquet(frame, origin(), &Wanted::default(), sink).map(drop));
        }
    }
}
