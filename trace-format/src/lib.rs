//! Reads marey traces: folders of Parquet tables, specified in `docs/format.md`.
//!
//! ```no_run
//! let trace = marey_format::Trace::open("runs/a")?;
//! for span in trace.events("spans")?.rows {
//!     println!("rank {}: {:?} took {:?} ns", span.rank, span.name, span.duration_ns);
//! }
//! # Ok::<(), marey_format::Error>(())
//! ```
#![forbid(unsafe_code)]

mod attempt;
mod cell;
mod check;
mod column;
mod cost_graph;
mod engine;
mod error;
mod events;
mod excerpt;
mod files;
mod folder;
mod gaps;
mod interrupt;
mod journal;
mod kernel_class;
mod layout;
mod model_graph;
mod names;
mod packed;
mod pattern;
mod process;
mod read;
mod request;
mod schema;
mod seal;
mod step_summary;
#[doc(hidden)]
pub mod stored;
mod table;
mod time;
mod trace;
mod warning;

pub use error::Error;
pub use events::{Event, Events};
pub use trace::Trace;

/// The newest version of the format that this release reads, and the one it writes.
pub const FORMAT_VERSION: u32 = 1;

/// What marey's own crates share. It changes without notice.
#[doc(hidden)]
pub mod internal {
    pub use crate::check::{CheckReport, check, repair};
    pub use crate::column::Column;
    pub use crate::cost_graph::{CostEdge, CostGraph, CostNode};
    pub use crate::engine::{Engine, TaskKind, Ticket};
    pub use crate::error::printable;
    pub use crate::excerpt::{decode_excerpt, encode_excerpt};
    pub use crate::gaps::name_ranks;
    pub use crate::interrupt::{Interrupt, stop_if_interrupted};
    pub use crate::journal::{FullJournal, Journals};
    pub use crate::kernel_class::{is_communication_kernel, is_polled_by_host, operation_named};
    pub use crate::layout::Layout;
    pub use crate::model_graph::{GraphOperator, GraphParameter, GraphTensor, ModelGraph, ModuleCall};
    pub use crate::names::{NameId, Names, words};
    pub use crate::packed::Packed;
    pub use crate::pattern::matches;
    pub use crate::process::{
        Device, Group, HEARTBEAT, OsProcess, Process, Progress, Retired, Source, Spool, Stack, Stall,
    };
    pub use crate::read::{Recording, read_last_steps};
    pub use crate::request::CaptureRequest;
    pub use crate::schema::*;
    pub use crate::seal::{SealStage, seal, seal_observed, write_whole_part};
    pub use crate::step_summary::{KINDS as SUMMARISED_KINDS, StepSummary, interrupts_training};
    pub use crate::table::{ColumnSpec, Table, TableSpec};
    pub use crate::time::{Nanos, RankTime};
    pub use crate::warning::{Severity, Warning, WarningKind, Warnings};
}
