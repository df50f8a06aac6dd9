//! How a recording is to be made.

use std::path::PathBuf;

use crate::events::host::Detail;

pub struct Options {
    pub first_step: i64,
    pub first_detail: Detail,
    /// How many records each thread's ring holds.
    pub ring_records: usize,
    /// The size at which the journals are sealed. This bounds the pause at the end of a recording.
    pub part_bytes: u64,
    /// The limit for all of this process's files together.
    pub max_bytes: Option<u64>,
    /// A local folder for the journals, if they are not to be written into the trace.
    pub spool: Option<PathBuf>,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            first_step: 0,
            first_detail: Detail::Full,
            ring_records: 1 << 17,
            part_bytes: 32 << 20,
            max_bytes: None,
            spool: None,
        }
    }
}
