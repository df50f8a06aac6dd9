//! Gets processes out of a trace: which to read, on which machine, and whose detail to keep in memory.
//!
//! Each process is read and reduced on its own. Nothing here relates one process to another.

mod passes;
mod process;
mod remote;
mod selection;

pub(crate) use passes::{load_processes, load_with_extracts, reduce_edited};
pub use process::JobProcess;
pub(crate) use process::{Loaded, Processes};
pub use remote::run_task;
pub use selection::{FEWEST_FULL_STEPS, Selection};
pub(crate) use selection::{KEPT_ROWS, LONGEST_WARM_UP};
