//! How other threads reach the writer.

use crossbeam_channel::{Receiver, Sender, bounded};

use super::polled::Source;

#[derive(Clone)]
pub(crate) struct WriterHandle(pub(super) Sender<Command>);

pub(super) enum Command {
    Add(Box<dyn Source>),
    Flush(Sender<()>),
    Close(Sender<()>),
}

impl WriterHandle {
    /// The source is dropped if the recording has ended.
    pub(crate) fn add_source(&self, source: impl Source + 'static) {
        drop(self.0.send(Command::Add(Box::new(source))));
    }

    /// The channel that is returned disconnects once all that has happened is in the journals. `None` if the writer is
    /// gone.
    pub(crate) fn flush(&self) -> Option<Receiver<()>> {
        let (done, flushed) = bounded(0);
        self.0.send(Command::Flush(done)).ok()?;
        Some(flushed)
    }

    /// Ends the writer. The channel that is returned disconnects once the trace is sealed.
    pub(crate) fn close(&self) -> Receiver<()> {
        let (done, closed) = bounded(0);
        drop(self.0.send(Command::Close(done)));
        closed
    }
}
