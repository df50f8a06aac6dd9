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

// Each of these imports only from those before it:
// base, tables, files, description, write, read, folder, and then the files at the top.
mod base;
mod capture_request;
mod check;
mod description;
mod events;
mod excerpt;
mod files;
mod folder;
mod read;
mod repair;
mod tables;
mod trace;
mod write;

pub use base::error::Error;
pub use base::version::FORMAT_VERSION;
#[doc(hidden)]
pub use description::stored;
pub use events::{Event, Events};
pub use trace::Trace;

/// What marey's own crates share. It changes without notice.
#[doc(hidden)]
pub mod internal {
    pub use crate::base::error::printable;
    pub use crate::base::interrupt::{Interrupt, stop_if_interrupted};
    pub use crate::base::pattern::matches;
    pub use crate::base::time::{Nanos, RankTime};
    pub use crate::base::warning::{Severity, Warning, WarningKind, Warnings};
    pub use crate::capture_request::{CaptureReason, CaptureRequest};
    pub use crate::check::{CheckReport, check};
    pub use crate::description::cost_graph::{CostEdge, CostGraph, CostNode};
    pub use crate::description::gaps::name_ranks;
    pub use crate::description::memory::{FailedAllocation, HostMemory};
    pub use crate::description::model_graph::{GraphOperator, GraphParameter, GraphTensor, ModelGraph, ModuleCall};
    pub use crate::description::os_process::OsProcess;
    pub use crate::description::process::{
        Device, Group, HEARTBEAT, Process, Progress, Retired, Source, Spool, Stack, Stall,
    };
    pub use crate::excerpt::{decode_excerpt, encode_excerpt};
    pub use crate::files::layout::Layout;
    pub use crate::files::remote::RemoteFolder;
    pub use crate::read::engine::{Engine, TaskKind, Ticket};
    pub use crate::read::held::HeldRows;
    pub use crate::read::reader::{Recording, read_last_steps};
    pub use crate::repair::repair;
    pub use crate::tables::column::Column;
    pub use crate::tables::declare::{ColumnSpec, Table, TableSpec};
    pub use crate::tables::kernel_class::{is_communication_kernel, is_polled_by_host, operation_named};
    pub use crate::tables::names::{NameId, Names, words};
    pub use crate::tables::packed::Packed;
    pub use crate::tables::schema::*;
    pub use crate::tables::step_summary::{KINDS as SUMMARISED_KINDS, StepSummary, interrupts_training};
    pub use crate::write::append::{FullJournal, Journals};
    pub use crate::write::seal::{SealStage, Sealed, seal, seal_observed, write_whole_part};
}
