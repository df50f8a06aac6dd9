//! Other tools' formats, into and out of marey's. Every dialect ends here.
//!
//! An import has three stages. A reader turns each file into rows, and `stage` sorts them. `import` then
//! decides which rank and window each file is. Last, `assemble` sweeps the rows in order, gives them their steps,
//! modules and launches, and writes the parts. Rows stay in memory only within a budget, and only if the trace is not
//! to be saved.
//!
//! This crate serves marey's command line and Python API, and changes without notice.
#![forbid(unsafe_code)]

// Each of these imports only from those before it:
// base, json, stage, round_trip, readers, assemble, and then import, export and planner_inputs.
mod assemble;
mod base;
mod export;
mod import;
mod json;
mod planner_inputs;
mod readers;
mod round_trip;
mod stage;

pub use base::error::Error;
pub use base::progress::Progress;
pub use export::{ClockMap, CollectiveId, ExtraFlow, ExtraSlice, ExtraTrack, Overlay};
pub use export::{Excerpt, Exported, check_export_name, export, is_for_perfetto};
pub use import::{ImportOptions, copy, import, import_with, is_another_tools_trace, run_task};
pub use planner_inputs::cost_graph::read_cost_graph;
pub use planner_inputs::sheet::{Field, Sheet, read_sheet};
