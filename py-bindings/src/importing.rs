//! Importing and copying traces. They write into a draft, which Python makes, and then publishes or removes.

use std::path::PathBuf;

use marey_convert::{ImportOptions, Progress};
use marey_format::internal::Layout;
use pyo3::prelude::*;

use crate::allocator::ReturnsMemory;
use crate::calling::{engine_from, interruptibly, to_python, with_progress};
use crate::trace::HeldRows;

pub(crate) fn register(module: &Bound<PyModule>) -> PyResult<()> {
    module.add("TRACE_FOLDERS", Layout::folder_names())?;
    module.add_class::<HeldRows>()?;
    module.add_function(wrap_pyfunction!(copy_trace, module)?)?;
    module.add_function(wrap_pyfunction!(import_trace, module)?)?;
    module.add_function(wrap_pyfunction!(is_another_tools_trace, module)?)
}

#[pyfunction]
fn copy_trace(py: Python, source: PathBuf, folder: PathBuf) -> PyResult<()> {
    interruptibly(py, move || marey_convert::copy(&source, &folder, &Progress::default()).map_err(to_python))
}

#[pyfunction]
fn import_trace(
    py: Python,
    sources: Vec<PathBuf>,
    folder: PathBuf,
    report: Py<PyAny>,
    engine: Option<Py<PyAny>>,
    memory_bytes: u64,
) -> PyResult<HeldRows> {
    let engine = engine_from(engine);
    with_progress(py, report, move |progress| {
        let options = ImportOptions { engine: engine.as_deref(), memory_bytes };
        let rows = marey_convert::import_with(options, &sources, &folder, progress).map_err(to_python)?;
        Ok(HeldRows(rows, ReturnsMemory))
    })
}

#[pyfunction]
fn is_another_tools_trace(py: Python, path: PathBuf) -> PyResult<bool> {
    interruptibly(py, move || Ok(marey_convert::is_another_tools_trace(&path)))
}
