//! How long rows may wait for the records that would complete them.

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Urgency {
    Normal,
    /// Somebody is about to read the trace.
    Hurried,
    /// Nothing more will come.
    Closing,
}
