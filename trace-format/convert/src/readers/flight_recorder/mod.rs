//! Dumps of PyTorch's Flight Recorder: one rank's last communications, as a pickle or as JSON.

mod entries;
mod groups;
mod rows;

use std::io::Read;
use std::path::Path;

use marey_format::internal::Nanos;
use marey_format::stored::ONLY_FOR_HANG;

use super::plain_data::{Fault, json, pickle};
use crate::base::error::Error;
use crate::stage::Stage;

/// A dump of the default 2,000 entries takes about 1 MiB.
const MAX_BYTES: u64 = 256 << 20;
const EMPTY: &str = "its dump lists no communication: none was unfinished, or the Flight Recorder was off";
const NO_ENDS: &str = "its dump says of some communications only that they were called, so it cannot show one that \
                       all ranks called and none finished";

pub(crate) fn recognises(head: &[u8]) -> Option<bool> {
    let has = |key: &str| memchr::memmem::find(head, key.as_bytes()).is_some();
    match head.trim_ascii_start() {
        [0x80, 2..=5, ..] if has("segment_type") => Some(false),
        [0x80, 2..=5, ..] => Some(has("pg_config") || has("profiling_name") || (has("version") && has("entries"))),
        [b'{' | b'[', ..] => (has("\"pg_status\"") || has("\"profiling_name\"")).then_some(true),
        _ => Some(false),
    }
}

pub(crate) fn read(path: &Path, source: impl Read, stage: &mut Stage) -> Result<(), Error> {
    // Part of a dump is worse than none, since its rank would seem to have stopped early.
    let skip = |fault: Fault| Error::NotATrace { path: path.to_owned(), reason: fault.to_string() };
    let mut bytes = Vec::new();
    source.take(MAX_BYTES + 1).read_to_end(&mut bytes).map_err(|error| skip(Fault::Damaged(error.to_string())))?;
    if bytes.len() as u64 > MAX_BYTES {
        return Err(skip(Fault::Limit("it is over 256 MiB")));
    }
    let document =
        if bytes.first() == Some(&0x80) { pickle::parse(&bytes[..]) } else { json::parse(&bytes) }.map_err(skip)?;
    let dump = document.root();
    // The first versions wrote only the list.
    let listed = if dump.is_list() { dump } else { dump.get("entries") };
    if !listed.is_list() && !dump.get("pg_config").is_map() && !dump.get("pg_status").is_map() {
        return Err(skip(Fault::Foreign("neither the entries nor the groups of a Flight Recorder dump")));
    }
    let (entries, unreadable) = entries::read(listed, dump.get("pg_status"));
    let id = stage.add_capture();
    let capture = stage.capture(id);
    groups::describe(dump, &entries, &path.file_name().unwrap_or_default().to_string_lossy(), capture);
    capture.base = Some(Nanos(0));
    capture.count("entries_of_its_dump_were_left_out_because_they_were_damaged", unreadable);
    capture.warn(ONLY_FOR_HANG);
    if entries.is_empty() {
        capture.warn(EMPTY);
    }
    if entries.iter().any(|entry| entry.progress.state == entries::State::Retired && entry.backend != "gloo") {
        capture.warn(NO_ENDS);
    }
    rows::stage(&entries, stage, id);
    document.check_allowance().inspect_err(|_| stage.captures.clear()).map_err(skip)
}
