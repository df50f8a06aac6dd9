//! How a recording is to be made.

use std::path::PathBuf;
use std::time::Duration;

use super::policy::Policy;

pub struct Options {
    pub first_step: i64,
    pub policy: Policy,
    /// How many records a thread's ring may grow to hold.
    pub ring_records: usize,
    /// The size at which the journals are sealed. This bounds the pause at the end of a recording.
    pub part_bytes: u64,
    /// The limit for all of this process's files together.
    pub max_bytes: Option<u64>,
    /// A local folder for the journals, if they are not to be written into the trace.
    pub spool: Option<PathBuf>,
    /// How long rows stay in the spool before they are sealed into the trace.
    pub spool_interval: Duration,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            first_step: 0,
            policy: Policy::default(),
            ring_records: 1 << 17,
            part_bytes: 32 << 20,
            max_bytes: None,
            spool: None,
            spool_interval: Duration::from_secs(600),
        }
    }
}
