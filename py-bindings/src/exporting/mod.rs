//! Exports, which join what the analyzers find with what the converter writes. Those two do not know each other.

mod overlay;
mod result_tables;

use std::path::PathBuf;

use marey_convert::{Excerpt, Overlay};
use marey_graph::{Error as GraphError, Selection};
use pyo3::prelude::*;

use crate::calling::{Batches, Ranks, Steps, interruptibly, selection, to_python, with_progress};
use crate::trace::Trace;

pub(crate) fn register(module: &Bound<PyModule>) -> PyResult<()> {
    module.add_function(wrap_pyfunction!(check_export_name, module)?)?;
    module.add_function(wrap_pyfunction!(export_trace, module)?)?;
    module.add_function(wrap_pyfunction!(result_table, module)?)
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
            Err(GraphError::NoSuchRank { .. } | GraphError::NoSuchStep { .. }) => trace.within(trace.steps()),
            Err(error) => return Err(to_python(error)),
        };
        // The JSON stays as recorded, so that it reads back exactly.
        let is_analysed = !as_recorded && marey_convert::is_for_perfetto(&path);
        let (overlay, analysis_warnings) = if is_analysed { analyse(trace, &chosen)? } else { Default::default() };
        let excerpt = Excerpt { ranks: chosen.ranks, steps: chosen.steps };
        let exported = marey_convert::export(&narrowed, &path, &excerpt, &overlay, progress).map_err(to_python)?;
        Ok((exported.ranks, [exported.warnings, analysis_warnings].concat()))
    })
}

/// What the analysis adds to an export, and its warnings. A trace with nothing to analyse can still be drawn.
fn analyse(trace: &marey_format::Trace, chosen: &Selection) -> PyResult<(Overlay, Vec<String>)> {
    match marey_diagnose::results(trace, chosen.steps.clone()) {
        Ok(results) => Ok((overlay::overlay(&results), results.warnings)),
        Err(marey_diagnose::Error::Graph(reason @ (GraphError::Empty | GraphError::NoSuchStep { .. }))) => {
            let warning = format!("the file has no aligned clocks and no critical path, because {reason}");
            Ok((Overlay::default(), vec![warning]))
        }
        Err(error) => Err(to_python(error)),
    }
}

/// The collectives, or else the path's segments, and the analysis's warnings.
#[pyfunction]
fn result_table(
    py: Python,
    trace: Py<Trace>,
    of_collectives: bool,
    ranks: Ranks,
    steps: Steps,
) -> PyResult<(Batches, Vec<String>)> {
    interruptibly(py, move || {
        let trace = &trace.get().0;
        let chosen = selection(ranks, steps);
        // This refuses a rank that the trace lacks.
        chosen.processes(trace).map_err(to_python)?;
        let results = marey_diagnose::results(trace, chosen.steps.clone()).map_err(to_python)?;
        let table = if of_collectives { result_tables::collectives } else { result_tables::segments };
        let batch = table(&results, &chosen).map_err(to_python)?;
        Ok((Batches(vec![batch]), results.warnings))
    })
}
