//! Importing and exporting, on another thread, so that this one can show progress and hear Ctrl-C.

use std::path::PathBuf;
use std::sync::mpsc::{RecvTimeoutError, channel};
use std::time::Duration;

use marey_convert::{Excerpt, Progress};
use marey_diagnose::Selection;
use pyo3::prelude::*;

use crate::analysis::{Ranks, Steps, Trace, selection};
use crate::results::overlay;
use crate::to_python;

const REPORT_INTERVAL: Duration = Duration::from_millis(100);

pub(crate) fn register(module: &Bound<PyModule>) -> PyResult<()> {
    module.add_function(wrap_pyfunction!(check_export_name, module)?)?;
    module.add_function(wrap_pyfunction!(copy_trace, module)?)?;
    module.add_function(wrap_pyfunction!(export_trace, module)?)?;
    module.add_function(wrap_pyfunction!(import_trace, module)?)
}

#[pyfunction]
fn copy_trace(py: Python, source: PathBuf, folder: PathBuf) -> PyResult<()> {
    py.detach(|| marey_convert::copy(&source, &folder)).map_err(to_python)
}

/// `report` is called with the fraction that is done.
#[pyfunction]
fn import_trace(
    py: Python,
    sources: Vec<PathBuf>,
    folder: PathBuf,
    report: Py<PyAny>,
    engine: Option<Py<PyAny>>,
) -> PyResult<()> {
    let engine = crate::engine::of(engine);
    watch(py, report, |progress| marey_convert::import_on(engine.as_deref(), &sources, &folder, progress))
}

#[pyfunction]
fn check_export_name(path: PathBuf) -> PyResult<()> {
    marey_convert::check_export_name(&path).map_err(to_python)
}

/// The ranks that were written, and the warnings.
#[pyfunction]
fn export_trace(
    py: Python,
    trace: &Trace,
    path: PathBuf,
    chosen: (Ranks, Steps),
    as_recorded: bool,
    report: Py<PyAny>,
) -> PyResult<(Vec<i32>, Vec<String>)> {
    let chosen = selection(chosen.0, chosen.1);
    // The export has its own words for a selection that holds nothing.
    let narrowed = py.detach(|| chosen.narrow(&trace.0).ok());
    let Selection { ranks, steps } = chosen;
    // The JSON stays as recorded, so that it reads back exactly. A trace with nothing to analyse can still be drawn.
    let is_analysed = !as_recorded && marey_convert::is_for_perfetto(&path);
    let results = crate::analyse(py, || {
        Ok(is_analysed.then(|| marey_diagnose::results(&trace.0, steps.clone()).ok()).flatten())
    })?;
    let (overlay, warnings) = results.map(|results| (overlay(&results), results.warnings)).unwrap_or_default();
    let excerpt = Excerpt { ranks, steps };
    let export = |progress: &Progress| {
        marey_convert::export(narrowed.as_ref().unwrap_or(&trace.0), &path, &excerpt, &overlay, progress)
    };
    watch(py, report, export).map(|exported| (exported.ranks, [exported.warnings, warnings].concat()))
}

fn watch<T: Send>(
    py: Python,
    report: Py<PyAny>,
    work: impl Send + FnOnce(&Progress) -> Result<T, marey_convert::Error>,
) -> PyResult<T> {
    let (progress, (running, finished)) = (&Progress::default(), channel::<()>());
    py.detach(move || {
        std::thread::scope(|scope| {
            let worker = scope.spawn(move || {
                let _running = running;
                work(progress)
            });
            let mut heard = Ok(());
            while heard.is_ok() && finished.recv_timeout(REPORT_INTERVAL) == Err(RecvTimeoutError::Timeout) {
                heard = Python::attach(|py| py.check_signals().and(report.call1(py, (progress.fraction(),))).map(drop));
            }
            if heard.is_err() {
                progress.cancel();
            }
            let outcome = worker.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic));
            heard.and(outcome.map_err(to_python))
        })
    })
}
