//! The one list of what a stretch of time can be, on a critical path, in a picture or for a kernel.

use serde::Serialize;

/// The names are those in the JSON. Where two kinds take equally long, results list them in this order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum TimeKind {
    Compute,
    /// A collective moves its bytes.
    Transfer,
    /// A collective whose other members were not found, so it may be waiting or transfer.
    Unmatched,
    /// A copy or a memset.
    Memory,
    /// From asking for a kernel or a collective until it starts. Pictures count this as `Host`.
    Launch,
    /// The host runs code that computes nothing itself.
    Host,
    DataLoading,
    Gc,
    Untraced,
    /// The host stands still, and waits for nothing. A critical path counts this as `Host`.
    Stall,
    /// A rank waits for other ranks. This is never on a critical path.
    Waiting,
    /// The host of a device waits, mostly for that device. This is never on a critical path.
    Blocked,
}

impl TimeKind {
    pub fn in_words(self) -> &'static str {
        match self {
            Self::Compute => "compute",
            Self::Transfer => "transfer",
            Self::Unmatched => "waiting or transfer",
            Self::Memory => "memory",
            Self::Launch => "launch",
            Self::Host => "host",
            Self::DataLoading => "data loading",
            Self::Gc => "gc",
            Self::Untraced => "untraced",
            Self::Stall => "stall",
            Self::Waiting => "waiting",
            Self::Blocked => "blocked",
        }
    }

    /// Whether the host has broken off its work, though it waits for neither a device nor a rank.
    pub fn is_pause(self) -> bool {
        matches!(self, Self::DataLoading | Self::Gc | Self::Stall)
    }
}
