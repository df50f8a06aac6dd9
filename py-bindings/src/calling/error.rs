//! The one exception that marey raises.

use pyo3::exceptions::PyException;
use pyo3::prelude::*;

pyo3::create_exception!(marey, Error, PyException, "Input that marey cannot use. The message says why.");

pub(crate) fn to_python(error: impl std::fmt::Display) -> PyErr {
    Error::new_err(printable(&error.to_string()))
}

/// Text with its control characters spelled out, as it is in messages.
#[pyfunction]
pub(super) fn printable(text: &str) -> String {
    marey_format::internal::printable(text)
}
