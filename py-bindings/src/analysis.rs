//! The analyses of a finished trace. Each result crosses as its JSON and its text.

use std::path::PathBuf;

use marey_diagnose::{AnalyzeOptions, Break, Changes, Side};
use pyo3::prelude::*;

use crate::calling::{JsonAndText, Ranks, Steps, as_json, interruptibly, present, selection, to_python};
use crate::trace::{Trace, opened};

pub(crate) fn register(module: &Bound<PyModule>) -> PyResult<()> {
    module.add("BOTTLENECK_ENTRIES", marey_diagnose::BOTTLENECK_ENTRIES)?;
    module.add("STRAGGLER_ENTRIES", marey_diagnose::STRAGGLER_ENTRIES)?;
    module.add_class::<CriticalPath>()?;
    module.add_function(wrap_pyfunction!(analyze, module)?)?;
    module.add_function(wrap_pyfunction!(diff, module)?)?;
    module.add_function(wrap_pyfunction!(hang, module)?)?;
    module.add_function(wrap_pyfunction!(memory, module)?)?;
    module.add_function(wrap_pyfunction!(report, module)?)?;
    module.add_function(wrap_pyfunction!(stragglers, module)?)?;
    module.add_function(wrap_pyfunction!(summary, module)?)?;
    module.add_function(wrap_pyfunction!(what_if, module)?)
}

#[pyfunction]
fn analyze(
    py: Python,
    trace: Py<Trace>,
    ranks: Ranks,
    steps: Steps,
    shows_all: bool,
    tokens: Option<f64>,
) -> PyResult<JsonAndText> {
    let options = AnalyzeOptions { shows_all, tokens };
    present(py, move || marey_diagnose::analyze_with(&trace.get().0, &selection(ranks, steps), options))
}

#[pyfunction]
fn summary(py: Python, trace: Py<Trace>, ranks: Ranks, steps: Steps) -> PyResult<JsonAndText> {
    present(py, move || marey_diagnose::summary(&trace.get().0, &selection(ranks, steps)))
}

#[pyfunction]
fn memory(py: Python, trace: Py<Trace>, ranks: Ranks, steps: Steps) -> PyResult<JsonAndText> {
    present(py, move || marey_diagnose::memory(&trace.get().0, &selection(ranks, steps)))
}

#[pyfunction]
fn stragglers(py: Python, trace: Py<Trace>, ranks: Ranks, steps: Steps) -> PyResult<JsonAndText> {
    present(py, move || marey_diagnose::stragglers(&trace.get().0, &selection(ranks, steps)))
}

/// Python's `Changes`, whose values are checked already.
#[derive(FromPyObject)]
struct AskedChanges {
    fixed_ranks: Vec<i32>,
    fixed_kinds: Vec<String>,
    scales: Vec<(String, f64)>,
    removed: Vec<String>,
    transfer_speed: Option<f64>,
}

#[pyfunction]
fn what_if(py: Python, trace: Py<Trace>, ranks: Ranks, steps: Steps, changes: AskedChanges) -> PyResult<JsonAndText> {
    let AskedChanges { fixed_ranks, fixed_kinds, scales, removed, transfer_speed } = changes;
    let is_removed = |word: &str| removed.iter().any(|removed| removed == word);
    let changes = Changes {
        fixed_ranks,
        fixed_kinds,
        scales,
        without_data_loading: is_removed("data_loading"),
        without_gc: is_removed("gc"),
        without_synchronisation: is_removed("synchronisation"),
        without_breaks: Break::ALL.into_iter().filter(|kind| is_removed(kind.word())).collect(),
        transfer_speed,
    };
    present(py, move || marey_diagnose::what_if(&trace.get().0, &selection(ranks, steps), &changes))
}

/// Its JSON may take far longer to make than its text, so that waits until it is asked for.
#[pyclass(frozen, module = "marey._native")]
struct CriticalPath(marey_diagnose::CriticalPath);

#[pymethods]
impl CriticalPath {
    #[new]
    fn new(py: Python, trace: Py<Trace>, ranks: Ranks, steps: Steps) -> PyResult<Self> {
        interruptibly(py, move || {
            marey_diagnose::critical_path(&trace.get().0, &selection(ranks, steps)).map(Self).map_err(to_python)
        })
    }

    fn json(path: Py<Self>, py: Python) -> PyResult<String> {
        interruptibly(py, move || as_json(&path.get().0))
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

#[pyfunction]
fn diff(
    py: Python,
    before: Vec<Py<Trace>>,
    after: Vec<Py<Trace>>,
    ranks: Ranks,
    before_steps: Steps,
    after_steps: Steps,
    fail_over: Option<f64>,
) -> PyResult<JsonAndText> {
    present(py, move || {
        marey_diagnose::diff(
            Side { traces: &opened(&before), selection: &selection(ranks.clone(), before_steps) },
            Side { traces: &opened(&after), selection: &selection(ranks, after_steps) },
            fail_over,
        )
    })
}

/// The overview, each step with its number, the warnings, and what was left out.
type ReportParts = (Vec<u8>, Vec<(i64, Vec<u8>)>, Vec<String>, Vec<String>);

/// What Python puts into a report's page.
#[pyfunction]
fn report(py: Python, trace: Py<Trace>, ranks: Ranks, steps: Steps) -> PyResult<ReportParts> {
    interruptibly(py, move || {
        let report = marey_views::report(&trace.get().0, &selection(ranks, steps)).map_err(to_python)?;
        Ok((report.overview, report.steps, report.warnings, report.left_out))
    })
}
