//! Importing, on another thread, so that this one can show progress and hear Ctrl-C.

use std::path::PathBuf;
use std::sync::mpsc::{RecvTimeoutError, channel};
use std::time::Duration;

use marey_convert::Progress;
use pyo3::prelude::*;

use crate::to_python;

const REPORT_INTERVAL: Duration = Duration::from_millis(100);

pub(crate) fn register(module: &Bound<PyModule>) -> PyResult<()> {
    module.add_function(wrap_pyfunction!(copy_trace, module)?)?;
    module.add_function(wrap_pyfunction!(import_trace, module)?)
}

#[pyfunction]
fn copy_trace(py: Python, source: PathBuf, folder: PathBuf) -> PyResult<()> {
    py.detach(|| marey_convert::copy(&source, &folder)).map_err(to_python)
}

/// `report` is called with the fraction that is done.
#[pyfunction]
fn import_trace(py: Python, sources: Vec<PathBuf>, folder: PathBuf, report: Py<PyAny>) -> PyResult<()> {
    let (progress, (running, finished)) = (&Progress::default(), channel::<()>());
    py.detach(move || {
        std::thread::scope(|scope| {
            let import = scope.spawn(move || {
                let _running = running;
                marey_convert::import(&sources, &folder, progress)
            });
            let mut heard = Ok(());
            while heard.is_ok() && finished.recv_timeout(REPORT_INTERVAL) == Err(RecvTimeoutError::Timeout) {
                heard = Python::attach(|py| py.check_signals().and(report.call1(py, (progress.fraction(),))).map(drop));
            }
            if heard.is_err() {
                progress.cancel();
            }
            let outcome = import.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic));
            heard.and(outcome.map_err(to_python))
        })
    })
}
