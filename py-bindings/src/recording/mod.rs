//! The collector, for the PyTorch glue.

mod blocks;
mod collectives;
mod events;
mod recorder;
mod words;

use pyo3::prelude::*;

pub(crate) fn register(module: &Bound<PyModule>) -> PyResult<()> {
    recorder::register(module)?;
    events::register(module)?;
    blocks::register(module)?;
    collectives::register(module)
}
