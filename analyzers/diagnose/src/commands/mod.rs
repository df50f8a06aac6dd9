//! The commands that diagnose a job. Each reads traces, and gives a result that is both JSON and text.
//!
//! They put together what the modules below find, and hold no rule of their own.

mod analyze;
mod comparison;
mod critical_path;
mod single_events;
mod stragglers;
mod watch;
mod what_if;

pub use analyze::{Analysis, AnalyzeOptions, analyze, analyze_for_drawing, analyze_with};
pub use comparison::diff;
pub use critical_path::{CriticalPath, Segment, StepPath, critical_path};
pub use single_events::{CollectiveResult, Results, results};
pub use stragglers::{stragglers, stragglers_so_far};
pub use watch::{Event, Look, Watcher};
pub use what_if::{Changes, WhatIf, what_if};
