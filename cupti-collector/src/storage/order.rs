//! What the writer asks of the journal thread.

use arrow_array::RecordBatch;
use crossbeam_channel::Sender;
use marey_format::internal::{CaptureReason, Stall, TableSpec};

pub(crate) enum Order {
    Rows(&'static TableSpec, RecordBatch),
    /// All collectives that are unfinished now.
    Unfinished(RecordBatch),
    /// `None` when the job moves again.
    Stall(Option<Stall>),
    /// The model's graph, as JSON.
    Graph(String),
    /// All ranks are to be asked for a few full steps, unless they were lately.
    Capture(CaptureReason),
    /// Answered, by dropping the sender, once all earlier orders are on disk.
    Confirm(#[expect(dead_code, reason = "dropping it is the answer")] Sender<()>),
    Close(Closing),
}

pub(crate) struct Closing {
    pub unfinished_step: i64,
    /// Those since the journals were last written.
    pub last_rows: Vec<(&'static TableSpec, RecordBatch)>,
    /// Dropped once the trace is sealed.
    pub done: Sender<()>,
}

impl Order {
    /// The rows that the order holds in memory while it is queued.
    pub(super) fn batch(&self) -> Option<&RecordBatch> {
        match self {
            Self::Rows(_, batch) | Self::Unfinished(batch) => Some(batch),
            _ => None,
        }
    }
}
