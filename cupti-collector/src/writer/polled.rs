//! How the writer deals with anything that reports events other than through a ring.

use std::sync::Arc;

use marey_format::internal::Tables;

use super::tape::Tape;
use crate::assemble::Assembler;
use crate::session::Session;
use crate::storage::Storage;

/// Something that the writer asks for events, such as CUPTI's buffers.
///
/// Every method runs on the writer's thread and must not block, or the rings overflow. A source that has to wait for a
/// device or for the GIL does so on a thread of its own.
///
/// The writer works in rounds, about 50 a second. In each it polls all sources, drains the rings, and then has the
/// sources deliver. So the host's side of whatever a source delivers, such as the step and the operator around a
/// launch, has reached the assembler before it.
pub(crate) trait Source: Send {
    /// A recording has one source of each name. A later one takes the place of an earlier one, which is stopped.
    fn name(&self) -> &'static str;

    /// Called once, before anything else.
    fn start(&mut self, _sink: &mut Sink) {}

    /// Sets aside what is ready now. Whatever becomes ready later must wait for the next round.
    fn poll(&mut self, _session: &Session) {}

    /// Hands over what [`Self::poll`] has set aside.
    fn deliver(&mut self, _sink: &mut Sink) {}

    /// Is shown each batch of rows, before it goes to the journals.
    fn inspect(&mut self, _rows: &Tables, _session: &Session) {}

    /// Called two or three times a second, just after the rows so far have been sent to the journals.
    fn after_journal(&mut self, _sink: &mut Sink) {}

    /// Somebody is about to read the trace, so the next poll should hold nothing back.
    fn flush(&mut self) {}

    /// The next round is the source's last.
    fn stop(&mut self) {}
}

/// Where a source's events go.
pub(crate) struct Sink {
    pub session: Arc<Session>,
    pub assembler: Assembler,
    pub storage: Storage,
    /// Set if a tape is being made. A source writes its raw input there, if it is to be replayed.
    pub tape: Option<Tape>,
}
