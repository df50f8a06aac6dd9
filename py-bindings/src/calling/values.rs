//! The forms in which selections, results and tables cross.

use std::fmt::Display;

use arrow_array::ffi_stream::FFI_ArrowArrayStream;
use arrow_array::{RecordBatch, RecordBatchIterator};
use marey_graph::Selection;
use pyo3::prelude::*;
use pyo3::types::PyCapsule;
use serde::Serialize;

use super::error::to_python;
use super::interrupt::interruptibly;

pub(crate) type Ranks = Option<Vec<i32>>;
/// The first step, and the first that is left out.
pub(crate) type Steps = Option<(i64, i64)>;
pub(crate) type JsonAndText = (String, String);

pub(crate) fn selection(ranks: Ranks, steps: Steps) -> Selection {
    Selection { ranks: ranks.map(FromIterator::from_iter), steps: steps.map(|(first, end)| first..end) }
}

pub(crate) fn as_json(value: &impl Serialize) -> PyResult<String> {
    serde_json::to_string(value).map_err(to_python)
}

/// Runs an analysis [`interruptibly`], and gives both forms of its result.
pub(crate) fn present<R: Serialize + Display + 'static, E: Display + 'static>(
    py: Python,
    analysis: impl FnOnce() -> Result<R, E> + Send + 'static,
) -> PyResult<JsonAndText> {
    interruptibly(py, || {
        let result = analysis().map_err(to_python)?;
        Ok((as_json(&result)?, result.to_string()))
    })
}

/// A table that any Arrow library can take, through the C stream interface.
#[pyclass(frozen, module = "marey._native")]
pub(crate) struct Batches(pub(crate) Vec<RecordBatch>);

#[pymethods]
impl Batches {
    #[pyo3(signature = (requested_schema=None))]
    fn __arrow_c_stream__<'py>(
        &self,
        py: Python<'py>,
        requested_schema: Option<Bound<'py, PyAny>>,
    ) -> PyResult<Bound<'py, PyCapsule>> {
        // The interface lets a producer keep its own schema, and the consumer then casts.
        drop(requested_schema);
        let schema = self.0.first().ok_or_else(|| to_python("the trace has no process"))?.schema();
        let reader = RecordBatchIterator::new(self.0.clone().into_iter().map(Ok), schema);
        PyCapsule::new_with_value(py, FFI_ArrowArrayStream::new(Box::new(reader)), c"arrow_array_stream")
    }
}
