//! A copy of all that the writer is given, as JSON lines. `MAREY_TAPE=folder` turns it on.
//!
//! Sources add lines of their own with their raw input, so a tape made on a GPU replays without one.

use std::fs::File;
use std::io::{self, Write};
use std::path::Path;
use std::sync::Arc;
use std::thread::JoinHandle;

use crossbeam_channel::{Receiver, Sender, bounded};
use marey_format::internal::RankTime;
use serde::{Deserialize, Serialize};

use crate::assemble::Urgency;
use crate::base::descriptors::spawn_apart;
use crate::events::host::Record;
use crate::session::Session;

pub(crate) struct Tape {
    /// The lines of the current round.
    lines: Vec<u8>,
    to_file: Sender<Vec<u8>>,
    thread: JoinHandle<()>,
}

/// The writer's own lines.
#[derive(Serialize, Deserialize)]
pub(crate) enum Entry {
    Labels(Vec<String>),
    /// A thread, and a record from its ring.
    Host(i64, Record),
    Settle(RankTime, Urgency),
}

impl Tape {
    pub(super) fn from_environment(session: Arc<Session>) -> Option<Self> {
        let folder = std::env::var_os("MAREY_TAPE")?;
        let path = Path::new(&folder).join(format!("{}.jsonl", session.process_name()));
        let (to_file, inbox) = bounded(1);
        let thread = spawn_apart("marey-tape", move || {
            if let Err(error) = write_file(&path, &inbox) {
                session.warn(&format!("MAREY_TAPE is ignored: {}: {error}", path.display()));
            }
        });
        Some(Self { lines: Vec::new(), to_file, thread: thread.ok()? })
    }

    pub(crate) fn write(&mut self, entry: &impl Serialize) {
        // Plain data always serialises, and memory always takes it.
        drop(serde_json::to_writer(&mut self.lines, entry));
        self.lines.push(b'\n');
    }

    pub(super) fn send_to_file(&mut self) {
        drop(self.to_file.send(std::mem::take(&mut self.lines)));
    }

    /// Waits until all that has been sent is in the file.
    pub(super) fn finish(self) {
        drop(self.to_file);
        drop(self.thread.join());
    }
}

fn write_file(path: &Path, inbox: &Receiver<Vec<u8>>) -> io::Result<()> {
    let mut file = File::create(path)?;
    for lines in inbox {
        file.write_all(&lines)?;
    }
    Ok(())
}
