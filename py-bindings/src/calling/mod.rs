//! How a call crosses from Python and back: its errors, its threads, and the forms of its arguments and results.
//!
//! Nothing here knows any one command.

mod engine;
mod error;
mod interrupt;
mod values;

use pyo3::prelude::*;

pub(crate) use engine::engine_from;
pub(crate) use error::to_python;
pub(crate) use interrupt::{interruptibly, with_progress};
pub(crate) use values::{Batches, JsonAndText, Ranks, Steps, as_json, present, selection};

pub(crate) fn register(module: &Bound<PyModule>) -> PyResult<()> {
    module.add("Error", module.py().get_type::<error::Error>())?;
    module.add_class::<Batches>()?;
    module.add_function(wrap_pyfunction!(error::printable, module)?)?;
    module.add_function(wrap_pyfunction!(engine::run_task, module)?)
}
