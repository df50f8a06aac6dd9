//! An engine that Python provides, and a worker's side of its tasks.

use std::panic::AssertUnwindSafe;
use std::sync::Arc;

use marey_format::internal::{Engine, TaskKind};
use pyo3::exceptions::PyException;
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;
use pyo3::types::PyBytes;

use super::error::to_python;
use super::interrupt::on_calling_thread;

/// A function from a kind and a list of tasks to the list of their outcomes.
#[derive(Debug)]
struct Function(AssertUnwindSafe<Arc<Py<PyAny>>>);

pub(crate) fn engine_from(function: Option<Py<PyAny>>) -> Option<Arc<dyn Engine>> {
    function.map(|function| Arc::new(Function(AssertUnwindSafe(Arc::new(function)))) as _)
}

impl Engine for Function {
    fn run(&self, kind: TaskKind, tasks: Vec<Vec<u8>>) -> Result<Vec<Vec<u8>>, String> {
        let function = Arc::clone(&self.0);
        // A cluster that is started here lives only as long as the thread that starts it.
        let outcomes = on_calling_thread(move |py| {
            let tasks: Vec<_> = tasks.into_iter().map(|task| PyBytes::new(py, &task)).collect();
            let outcomes = function.call1(py, (matches!(kind, TaskKind::Import), tasks));
            match outcomes.and_then(|list| list.extract::<Vec<PyBackedBytes>>(py)) {
                Ok(outcomes) => Ok(Ok(outcomes.into_iter().map(|outcome| outcome.to_vec()).collect())),
                Err(error) if error.is_instance_of::<PyException>(py) => Ok(Err(error.value(py).to_string())),
                Err(interrupt) => Err(interrupt),
            }
        });
        outcomes.unwrap_or_else(|| Err("interrupted".to_owned()))
    }
}

#[pyfunction]
pub(super) fn run_task<'py>(py: Python<'py>, is_import: bool, task: &[u8]) -> PyResult<Bound<'py, PyBytes>> {
    let outcome = py.detach(|| match is_import {
        true => marey_convert::run_task(task).map_err(to_python),
        false => marey_graph::run_task(task).map_err(to_python),
    });
    Ok(PyBytes::new(py, &outcome?))
}
