//! `marey._native`. It is private: the Python package around it is the interface.

mod analysis;
mod convert;
mod diff;
mod engine;
mod plan;
#[cfg(target_os = "linux")]
mod recording;
mod report;
mod results;
mod tables;

use std::path::PathBuf;

use pyo3::exceptions::PyException;
use pyo3::prelude::*;

pyo3::create_exception!(marey, Error, PyException, "Input that marey cannot use. The message says why.");

pub(crate) fn to_python(error: impl std::fmt::Display) -> PyErr {
    Error::new_err(marey_format::internal::printable(&error.to_string()))
}

/// Runs an analysis without the GIL.
pub(crate) fn analyse<T: Send>(py: Python, analysis: impl Send + FnOnce() -> PyResult<T>) -> PyResult<T> {
    py.detach(|| marey_diagnose::guarded(analysis).map_err(to_python)?)
}

/// The report, as JSON.
#[pyfunction]
fn check(py: Python, path: PathBuf, repair: bool) -> PyResult<String> {
    let run = if repair { marey_format::internal::repair } else { marey_format::internal::check };
    serde_json::to_string(&py.detach(|| run(&path)).map_err(to_python)?).map_err(to_python)
}

#[pymodule(name = "_native")]
fn native(module: &Bound<PyModule>) -> PyResult<()> {
    // A panic is caught where it crosses into Python or C, and reported from there.
    if std::env::var_os("MAREY_TRACEBACK").is_none() {
        std::panic::set_hook(Box::new(|_| {}));
    }
    module.add("VERSION", env!("CARGO_PKG_VERSION"))?;
    module.add("Error", module.py().get_type::<Error>())?;
    module.add_function(wrap_pyfunction!(check, module)?)?;
    module.add_function(wrap_pyfunction!(report::report, module)?)?;
    module.add_function(wrap_pyfunction!(engine::run_task, module)?)?;
    analysis::register(module)?;
    convert::register(module)?;
    diff::register(module)?;
    plan::register(module)?;
    results::register(module)?;
    tables::register(module)?;
    #[cfg(target_os = "linux")]
    recording::register(module)?;
    Ok(())
}
