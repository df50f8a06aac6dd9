//! The parts of a report, for Python to put into its page.

use pyo3::prelude::*;

use crate::analysis::{Ranks, Steps, Trace, selection};
use crate::to_python;

/// The overview, each step with its number, the warnings, and what was left out.
type Parts = (Vec<u8>, Vec<(i64, Vec<u8>)>, Vec<String>, Vec<String>);

#[pyfunction]
pub(crate) fn report(py: Python, trace: Py<Trace>, ranks: Ranks, steps: Steps) -> PyResult<Parts> {
    let report =
        crate::analyse(py, move || marey_views::report(&trace.get().0, &selection(ranks, steps)).map_err(to_python))?;
    Ok((report.overview, report.steps, report.warnings, report.left_out))
}
