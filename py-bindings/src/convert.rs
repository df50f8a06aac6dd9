//! Importing and exporting. They write into a draft, which Python makes, and then publishes or removes.

use std::path::PathBuf;
use std::sync::Arc;

use marey_convert::{Excerpt, Overlay, Progress};
use marey_diagnose::Selection;
use marey_format::internal::{Interrupt, Layout};
use marey_graph::Error as AnalysisError;
use pyo3::prelude::*;

use crate::analysis::{Ranks, Steps, Trace, selection};
use crate::interrupt::{interruptibly, interruptibly_with_ticks};
use crate::results::overlay;
use crate::to_python;

pub(crate) fn register(module: &Bound<PyModule>) -> PyResult<()> {
    module.add("TRACE_FOLDERS", Layout::folder_names())?;
    module.add_function(wrap_pyfunction!(check_export_name, module)?)?;
    module.add_function(wrap_pyfunction!(copy_trace, module)?)?;
    module.add_function(wrap_pyfunction!(export_trace, module)?)?;
    module.add_function(wrap_pyfunction!(import_trace, module)?)?;
    module.add_function(wrap_pyfunction!(is_another_tools_trace, module)?)?;
    module.add_function(wrap_pyfunction!(source_names, module)?)
}

#[pyfunction]
fn copy_trace(py: Python, source: PathBuf, folder: PathBuf) -> PyResult<()> {
    interruptibly(py, move || marey_convert::copy(&source, &folder, &Progress::default()).map_err(to_python))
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
    with_progress(py, report, move |progress| {
        marey_convert::import_on(engine.as_deref(), &sources, &folder, progress).map_err(to_python)
    })
}

#[pyfunction]
fn is_another_tools_trace(py: Python, path: PathBuf) -> PyResult<bool> {
    interruptibly(py, move || Ok(marey_convert::is_another_tools_trace(&path)))
}

/// The names of the files that a trace was imported from.
#[pyfunction]
fn source_names(trace: &Trace) -> Vec<String> {
    let sources = trace.0.processes().iter().filter_map(|process| process.source.as_ref());
    sources.map(|source| source.file.clone()).collect()
}

#[pyfunction]
fn check_export_name(path: PathBuf) -> PyResult<()> {
    marey_convert::check_export_name(&path).map_err(to_python)
}

/// The ranks that were written, and the warnings.
#[pyfunction]
fn export_trace(
    py: Python,
    trace: Py<Trace>,
    path: PathBuf,
    chosen: (Ranks, Steps),
    as_recorded: bool,
    report: Py<PyAny>,
) -> PyResult<(Vec<i32>, Vec<String>)> {
    let chosen = selection(chosen.0, chosen.1);
    with_progress(py, report, move |progress| {
        let trace = &trace.get().0;
        let narrowed = match chosen.narrow(trace) {
            Ok(narrowed) => narrowed,
            // The export refuses these itself, and names the file.
            Err(AnalysisError::NoSuchRank { .. } | AnalysisError::NoSuchStep { .. }) => trace.within(trace.steps()),
            Err(error) => return Err(to_python(error)),
        };
        // The JSON stays as recorded, so that it reads back exactly.
        let (overlay, analysis_warnings) = if !as_recorded && marey_convert::is_for_perfetto(&path) {
            analysis_of(trace, &chosen)?
        } else {
            Default::default()
        };
        let excerpt = Excerpt { ranks: chosen.ranks, steps: chosen.steps };
        let exported = marey_convert::export(&narrowed, &path, &excerpt, &overlay, progress).map_err(to_python)?;
        Ok((exported.ranks, [exported.warnings, analysis_warnings].concat()))
    })
}

/// What the analysis adds to an export, and its warnings. A trace with nothing to analyse can still be drawn.
fn analysis_of(trace: &marey_format::Trace, chosen: &Selection) -> PyResult<(Overlay, Vec<String>)> {
    let outcome = marey_diagnose::guarded(|| marey_diagnose::results(trace, chosen.steps.clone()));
    match outcome.map_err(to_python)? {
        Ok(results) => Ok((overlay(&results), results.warnings)),
        Err(marey_diagnose::Error::Graph(reason @ (AnalysisError::Empty | AnalysisError::NoSuchStep { .. }))) => {
            let warning = format!("the file has no aligned clocks and no critical path, because {reason}");
            Ok((Overlay::default(), vec![warning]))
        }
        Err(error) => Err(to_python(error)),
    }
}

fn with_progress<T: Send + 'static>(
    py: Python,
    report: Py<PyAny>,
    work: impl FnOnce(&Progress) -> PyResult<T> + Send + 'static,
) -> PyResult<T> {
    let interrupt = Interrupt::default();
    let progress = Arc::new(Progress::stopped_by(interrupt.clone()));
    let watched = Arc::clone(&progress);
    let show = move |py: Python| report.call1(py, (watched.fraction(),)).map(drop);
    interruptibly_with_ticks(py, interrupt, show, move || work(&progress))
}
