//! `marey._native`. It is private: the Python package around it is the interface.

mod analysis;
mod convert;
mod diff;
mod engine;
mod interrupt;
mod plan;
#[cfg(target_os = "linux")]
mod recording;
mod report;
mod results;
mod tables;

use std::path::PathBuf;

use pyo3::exceptions::PyException;
use pyo3::prelude::*;

use crate::interrupt::interruptibly;

pyo3::create_exception!(marey, Error, PyException, "Input that marey cannot use. The message says why.");

pub(crate) fn to_python(error: impl std::fmt::Display) -> PyErr {
    Error::new_err(marey_format::internal::printable(&error.to_string()))
}

/// Runs an analysis without the GIL, and so that Ctrl-C stops it.
pub(crate) fn analyse<T: Send + 'static>(
    py: Python,
    analysis: impl FnOnce() -> PyResult<T> + Send + 'static,
) -> PyResult<T> {
    interruptibly(py, || marey_diagnose::guarded(analysis).map_err(to_python)?)
}

/// Text with its control characters spelled out, as it is in messages.
#[pyfunction]
fn printable(text: &str) -> String {
    marey_format::internal::printable(text)
}

/// The report, as JSON.
#[pyfunction]
fn check(py: Python, path: PathBuf, repair: bool) -> PyResult<String> {
    let run = if repair { marey_format::internal::repair } else { marey_format::internal::check };
    interruptibly(py, move || serde_json::to_string(&run(&path).map_err(to_python)?).map_err(to_python))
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
    module.add_function(wrap_pyfunction!(printable, module)?)?;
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
