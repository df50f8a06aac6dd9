//! Comparing two traces.

use pyo3::prelude::*;

use crate::analysis::{Ranks, Steps, Trace, selection};
use crate::to_python;

pub(crate) fn register(module: &Bound<PyModule>) -> PyResult<()> {
    module.add_function(wrap_pyfunction!(diff, module)?)
}

/// The result's JSON and its text.
#[pyfunction]
fn diff(
    py: Python,
    before: Vec<Py<Trace>>,
    after: Vec<Py<Trace>>,
    ranks: Ranks,
    before_steps: Steps,
    after_steps: Steps,
    fail_over: Option<f64>,
) -> PyResult<(String, String)> {
    crate::analyse(py, move || {
        let [before, after] = [&before, &after].map(|runs| runs.iter().map(|run| &run.get().0).collect::<Vec<_>>());
        let (first, second) = (selection(ranks.clone(), before_steps), selection(ranks, after_steps));
        let result = marey_diagnose::diff((&before, &first), (&after, &second), fail_over).map_err(to_python)?;
        Ok((serde_json::to_string(&result).map_err(to_python)?, result.to_string()))
    })
}
