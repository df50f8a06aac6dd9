//! Other tools' formats, into and out of marey's. Every dialect ends here.
//!
//! An import has three stages. A reader turns each file into rows, and `stage` spills them to disk. `import` then
//! decides which rank and window each file is. Last, `assemble` sweeps the rows in order, gives them their steps,
//! modules and launches, and writes the parts. No stage holds a file's rows in memory.
//!
//! This crate serves marey's command line and Python API, and changes without notice.
#![forbid(unsafe_code)]

mod assemble;
mod communication;
mod cost_graph;
mod error;
mod export;
mod flight_recorder;
mod import;
mod json;
mod kineto;
mod nsys;
mod pipeline;
mod sheet;
mod stage;

pub use cost_graph::read_cost_graph;
pub use error::Error;
pub use export::{ClockMap, CollectiveId, ExtraFlow, ExtraSlice, ExtraTrack, Overlay};
pub use export::{Excerpt, Exported, check_export_name, export, is_for_perfetto};
pub use import::{Progress, copy, import, import_on, is_another_tools_trace, run_task};
pub use sheet::{Field, Sheet, read_sheet};
