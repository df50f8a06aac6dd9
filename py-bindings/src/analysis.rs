//! Opening a trace and analysing it, with the GIL released. Each result crosses as its JSON and its text.

use std::fmt::Display;
use std::path::PathBuf;

use arrow_array::ffi_stream::FFI_ArrowArrayStream;
use arrow_array::{RecordBatch, RecordBatchIterator};
use marey_diagnose::{Break, Selection};
use marey_format::internal::{CaptureRequest, RankTime, WarningKind, Warnings, decode_excerpt};
use pyo3::prelude::*;
use pyo3::types::PyCapsule;
use serde::Serialize;

use crate::interrupt::interruptibly;
use crate::{analyse, to_python};

pub(crate) type Ranks = Option<Vec<i32>>;
pub(crate) type Steps = Option<(i64, i64)>;
type Changes = (Vec<i32>, Vec<(String, f64)>, [bool; 7], Option<f64>);
pub(crate) type JsonAndText = (String, String);

pub(crate) fn register(module: &Bound<PyModule>) -> PyResult<()> {
    module.add_class::<Trace>()?;
    module.add_class::<Batches>()?;
    module.add_function(wrap_pyfunction!(hang, module)?)?;
    module.add_function(wrap_pyfunction!(glance, module)?)?;
    module.add_function(wrap_pyfunction!(capture, module)?)?;
    module.add_function(wrap_pyfunction!(time_in_words, module)?)?;
    module.add_class::<CriticalPath>()?;
    module.add_function(wrap_pyfunction!(stragglers_of_excerpts, module)?)
}

#[pyclass(frozen, module = "marey._native")]
pub(crate) struct Trace(pub marey_format::Trace);

#[pymethods]
impl Trace {
    #[new]
    fn new(py: Python, folder: PathBuf, attempt: Option<usize>, engine: Option<Py<PyAny>>) -> PyResult<Self> {
        let opened = interruptibly(py, move || match attempt {
            Some(attempt) => marey_format::Trace::open_attempt(folder, attempt).map_err(to_python),
            None => marey_format::Trace::open(folder).map_err(to_python),
        })?;
        Ok(Self(opened.on(crate::engine::of(engine))))
    }

    fn ranks(&self) -> Vec<i32> {
        self.0.ranks()
    }

    fn warnings(&self) -> Vec<String> {
        self.0.warnings().to_vec()
    }

    /// The rows, and the damage met while reading them.
    fn table(trace: Py<Self>, py: Python, name: String) -> PyResult<(Batches, Vec<String>)> {
        let (batches, damage) = interruptibly(py, move || trace.get().0.batches(&name).map_err(to_python))?;
        Ok((Batches(batches), damage.texts()))
    }

    fn analyze(trace: Py<Self>, py: Python, ranks: Ranks, steps: Steps) -> PyResult<JsonAndText> {
        present(py, move || marey_diagnose::analyze(&trace.get().0, &selection(ranks, steps)))
    }

    fn summary(trace: Py<Self>, py: Python, ranks: Ranks, steps: Steps) -> PyResult<JsonAndText> {
        present(py, move || marey_diagnose::summary(&trace.get().0, &selection(ranks, steps)))
    }

    /// Its JSON may take far longer to make than its text, so that waits until it is asked for.
    fn critical_path(trace: Py<Self>, py: Python, ranks: Ranks, steps: Steps) -> PyResult<CriticalPath> {
        analyse(py, move || marey_diagnose::critical_path(&trace.get().0, &selection(ranks, steps)).map_err(to_python))
            .map(CriticalPath)
    }

    fn stragglers(trace: Py<Self>, py: Python, ranks: Ranks, steps: Steps) -> PyResult<JsonAndText> {
        present(py, move || marey_diagnose::stragglers(&trace.get().0, &selection(ranks, steps)))
    }

    fn what_if(trace: Py<Self>, py: Python, ranks: Ranks, steps: Steps, changes: Changes) -> PyResult<JsonAndText> {
        let (fixed_ranks, scales, removed, transfer_speed) = changes;
        // In the order of `_REMOVABLE` in Python.
        let [without_data_loading, without_gc, without_synchronisation, breaks @ ..] = removed;
        let kinds = [Break::Recompilation, Break::Compilation, Break::Checkpoint, Break::Evaluation];
        let changes = marey_diagnose::Changes {
            fixed_ranks,
            scales,
            without_data_loading,
            without_gc,
            without_synchronisation,
            without_breaks: kinds
                .into_iter()
                .zip(breaks)
                .filter_map(|(kind, is_asked)| is_asked.then_some(kind))
                .collect(),
            transfer_speed,
        };
        present(py, move || marey_diagnose::what_if(&trace.get().0, &selection(ranks, steps), &changes))
    }
}

#[pyclass(frozen, module = "marey._native")]
struct CriticalPath(marey_diagnose::CriticalPath);

#[pymethods]
impl CriticalPath {
    fn json(path: Py<Self>, py: Python) -> PyResult<String> {
        interruptibly(py, move || serde_json::to_string(&path.get().0).map_err(to_python))
    }

    fn text(&self) -> String {
        self.0.to_string()
    }

    fn warnings(&self) -> Vec<String> {
        self.0.warnings.texts()
    }
}

/// It opens the folder itself, since it chooses its own attempt, and the job may have gone on.
#[pyfunction]
fn hang(py: Python, folder: PathBuf, attempt: Option<usize>) -> PyResult<JsonAndText> {
    present(py, move || marey_diagnose::hang_in(&folder, attempt))
}

/// Of the attempt asked for, else the latest that is recording, else the latest; as JSON.
#[pyfunction]
fn glance(py: Python, folder: PathBuf, attempt: Option<usize>) -> PyResult<String> {
    analyse(py, move || {
        let trace = marey_format::Trace::open_attempt(folder, attempt.unwrap_or(0)).map_err(to_python)?;
        let latest = if attempt.is_none() { trace.current_run() } else { None };
        let found = marey_diagnose::glance(latest.as_ref().unwrap_or(&trace), RankTime::wall_clock());
        serde_json::to_string(&found.map_err(to_python)?).map_err(to_python)
    })
}

/// The first step, the end, and the nanoseconds until then.
#[pyfunction]
fn capture(py: Python, folder: PathBuf, count: i64) -> PyResult<(i64, i64, i64)> {
    let (request, wait) =
        interruptibly(py, move || CaptureRequest::issue(&folder, count, RankTime::wall_clock()).map_err(to_python))?;
    Ok((request.first_step, request.end_step, wait.0))
}

#[pyfunction]
fn time_in_words(nanoseconds: i64) -> String {
    marey_text::time(marey_format::internal::Nanos(nanoseconds))
}

/// The verdict on a running job, from the histories that its ranks sent.
#[pyfunction]
fn stragglers_of_excerpts(py: Python, excerpts: Vec<Vec<u8>>, missing_ranks: Vec<i32>) -> PyResult<JsonAndText> {
    present(py, move || {
        let (mut recordings, mut warnings) = (Vec::new(), Warnings::default());
        for excerpt in excerpts {
            match decode_excerpt(excerpt) {
                Ok(recording) => recordings.push(recording),
                Err(error) => warnings.add(WarningKind::DamagedFile, error.to_string()),
            }
        }
        Ok::<_, marey_diagnose::Error>(marey_diagnose::stragglers_so_far(recordings, &missing_ranks, warnings))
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

pub(crate) fn selection(ranks: Ranks, steps: Steps) -> Selection {
    Selection { ranks: ranks.map(FromIterator::from_iter), steps: steps.map(|(first, end)| first..end) }
}

pub(crate) fn present<R: Serialize + Display + 'static, E: Display + 'static>(
    py: Python,
    analysis: impl FnOnce() -> Result<R, E> + Send + 'static,
) -> PyResult<JsonAndText> {
    analyse(py, || {
        let result = analysis().map_err(to_python)?;
        Ok((serde_json::to_string(&result).map_err(to_python)?, result.to_string()))
    })
}
