//! An opened trace, and its rows.

use std::path::PathBuf;

use pyo3::prelude::*;

use crate::allocator::ReturnsMemory;
use crate::calling::{Batches, as_json, engine_from, interruptibly, to_python};

pub(crate) fn register(module: &Bound<PyModule>) -> PyResult<()> {
    module.add_class::<Trace>()?;
    module.add_class::<RemoteFolder>()?;
    module.add("STORED_TABLES", marey_format::internal::TABLES.iter().map(|table| table.name).collect::<Vec<_>>())?;
    module.add_function(wrap_pyfunction!(check, module)?)
}

#[pyclass(frozen, module = "marey._native")]
pub(crate) struct Trace(pub marey_format::Trace, ReturnsMemory);

pub(crate) fn opened(traces: &[Py<Trace>]) -> Vec<&marey_format::Trace> {
    traces.iter().map(|trace| &trace.get().0).collect()
}

#[pymethods]
impl Trace {
    #[new]
    #[pyo3(signature = (folder, attempt, engine, held = None))]
    fn new(
        py: Python,
        folder: PathBuf,
        attempt: Option<usize>,
        engine: Option<Py<PyAny>>,
        held: Option<&HeldRows>,
    ) -> PyResult<Self> {
        let held = held.map(|held| held.0.clone()).unwrap_or_default();
        let open = move || marey_format::Trace::open_holding(&folder, attempt, held).map_err(to_python);
        let opened = interruptibly(py, open)?;
        Ok(Self(opened.on(engine_from(engine)), ReturnsMemory))
    }

    fn ranks(&self) -> Vec<i32> {
        self.0.ranks()
    }

    fn warnings(&self) -> Vec<String> {
        self.0.warnings().to_vec()
    }

    /// The names of the files that it was imported from.
    fn source_names(&self) -> Vec<String> {
        let sources = self.0.processes().iter().filter_map(|process| process.source.as_ref());
        sources.map(|source| source.file.clone()).collect()
    }

    /// The rows, and the damage met while reading them.
    fn table(trace: Py<Self>, py: Python, name: String) -> PyResult<(Batches, Vec<String>)> {
        let (batches, damage) = interruptibly(py, move || trace.get().0.batches(&name).map_err(to_python))?;
        Ok((Batches(batches), damage.texts()))
    }
}

/// The rows that an import kept in memory, and did not write to its folder.
#[pyclass(frozen, module = "marey._native")]
pub(crate) struct HeldRows(pub marey_format::internal::HeldRows, pub ReturnsMemory);

#[pymethods]
impl HeldRows {
    fn write(&self, py: Python, folder: PathBuf) -> PyResult<()> {
        let rows = self.0.clone();
        interruptibly(py, move || rows.write(&folder).map_err(to_python))
    }
}

/// While this lives, `fetch` is given the path, start and end of each piece of a part in `folder` before it is read.
#[pyclass(frozen, module = "marey._native")]
struct RemoteFolder {
    _registration: marey_format::internal::RemoteFolder,
}

#[pymethods]
impl RemoteFolder {
    #[new]
    fn new(folder: PathBuf, fetch: Py<PyAny>) -> Self {
        let call = move |pieces: Vec<(PathBuf, std::ops::Range<u64>)>| {
            let pieces: Vec<_> = pieces.into_iter().map(|(part, bytes)| (part, bytes.start, bytes.end)).collect();
            let call = |py: Python| fetch.call1(py, (pieces,)).map(drop).map_err(|error| error.value(py).to_string());
            Python::try_attach(call).unwrap_or_else(|| Err("Python is exiting".to_owned()))
        };
        Self { _registration: marey_format::internal::RemoteFolder::new(folder, call) }
    }
}

/// The report, as JSON.
#[pyfunction]
fn check(py: Python, path: PathBuf, repair: bool) -> PyResult<String> {
    let run = if repair { marey_format::internal::repair } else { marey_format::internal::check };
    interruptibly(py, move || as_json(&run(&path).map_err(to_python)?))
}
