//! The data behind the report's pictures: what is matched with what, folded into what, and in which order.
//!
//! The page only draws it, and decides what depends on pixels. Each module imports only from those above it:
//!
//! | Module | Holds |
//! |---|---|
//! | `data` | The JSON that the page reads |
//! | `scene` | What all views look up about the job, and which ranks share a row |
//! | `subjects` | What each card of the verdict is about |
//! | `step` | One step, as the Marey graph and the execution flow show it |
//! | `overview` | The run as a whole |
//! | `report` | Which steps are drawn, and the packing of it all |
//!
//! This crate serves marey's page, and changes without notice.
#![forbid(unsafe_code)]

mod data;
mod overview;
mod report;
mod scene;
mod step;
mod subjects;

pub use report::{Report, ReportError, report};
