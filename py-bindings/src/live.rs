//! Calls about a job that is still running.

use std::path::PathBuf;
use std::sync::{Mutex, PoisonError};

use marey_format::Trace;
use marey_format::internal::{CaptureRequest, RankTime, WarningKind, Warnings, decode_excerpt};
use pyo3::prelude::*;

use crate::calling::{JsonAndText, as_json, interruptibly, present, to_python};

pub(crate) fn register(module: &Bound<PyModule>) -> PyResult<()> {
    module.add_class::<Watcher>()?;
    module.add_function(wrap_pyfunction!(capture, module)?)?;
    module.add_function(wrap_pyfunction!(stragglers_of_excerpts, module)?)
}

#[pyclass(frozen, module = "marey._native")]
struct Watcher {
    folder: PathBuf,
    attempt: Option<usize>,
    watcher: Mutex<marey_diagnose::Watcher>,
}

#[pymethods]
impl Watcher {
    /// It follows the attempt asked for, else the latest that is recording, else the latest.
    #[new]
    fn new(folder: PathBuf, attempt: Option<usize>) -> Self {
        Self { folder, attempt, watcher: Mutex::default() }
    }

    /// Whether the job is recording, the events since the last look and any gauges, as JSON.
    fn look(this: Py<Self>, py: Python, with_gauges: bool) -> PyResult<String> {
        interruptibly(py, move || {
            let Self { folder, attempt, watcher } = this.get();
            let opened = Trace::open_attempt(folder, attempt.unwrap_or(0)).map_err(to_python)?;
            let current = if attempt.is_none() { opened.current_run() } else { None };
            // A look that is interrupted stops before it has changed what the watcher remembers.
            let mut watcher = watcher.lock().unwrap_or_else(PoisonError::into_inner);
            let look = watcher.look(&current.unwrap_or(opened), RankTime::wall_clock(), with_gauges);
            as_json(&look.map_err(to_python)?)
        })
    }
}

/// The first step, the end, and the time until then in nanoseconds and in words.
#[pyfunction]
fn capture(py: Python, folder: PathBuf, count: i64) -> PyResult<(i64, i64, i64, String)> {
    let (request, wait) =
        interruptibly(py, move || CaptureRequest::issue(&folder, count, RankTime::wall_clock()).map_err(to_python))?;
    Ok((request.first_step, request.end_step, wait.0, marey_text::time(wait)))
}

/// The verdict on a running job, from the histories that its ranks sent.
#[pyfunction]
fn stragglers_of_excerpts(py: Python, excerpts: Vec<Vec<u8>>, missing_ranks: Vec<i32>) -> PyResult<JsonAndText> {
    present(py, move || {
        let mut recordings = Vec::new();
        let mut warnings = Warnings::default();
        for excerpt in excerpts {
            match decode_excerpt(excerpt) {
                Ok(recording) => recordings.push(recording),
                Err(error) => warnings.add(WarningKind::DamagedFile, error.to_string()),
            }
        }
        Ok::<_, marey_diagnose::Error>(marey_diagnose::stragglers_so_far(recordings, &missing_ranks, warnings))
    })
}
