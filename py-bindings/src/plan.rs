//! The planners. A request crosses as JSON, and a result as its JSON and its text.

use std::path::PathBuf;

use marey_convert::{Field, Sheet};
use marey_plan::{Config, Measurement};
use pyo3::prelude::*;
use serde::de::DeserializeOwned;

use crate::calling::{JsonAndText, Steps, as_json, interruptibly, present, selection, to_python};
use crate::trace::{Trace, opened};

pub(crate) fn register(module: &Bound<PyModule>) -> PyResult<()> {
    module.add_function(wrap_pyfunction!(read_sheet, module)?)?;
    module.add_function(wrap_pyfunction!(read_records, module)?)?;
    module.add_function(wrap_pyfunction!(unit_factor, module)?)?;
    module.add_function(wrap_pyfunction!(predict, module)?)?;
    module.add_function(wrap_pyfunction!(predict_from_table, module)?)?;
    module.add_function(wrap_pyfunction!(layouts, module)?)?;
    module.add_function(wrap_pyfunction!(elastic, module)?)?;
    module.add_class::<Placer>()?;
    module.add_function(wrap_pyfunction!(colocate, module)?)?;
    module.add_function(wrap_pyfunction!(built_in_gpus, module)?)
}

fn parse<T: DeserializeOwned>(request: &str) -> PyResult<T> {
    serde_json::from_str(request).map_err(|error| to_python(format!("the arguments cannot be used: {error}")))
}

#[pyfunction]
fn read_sheet(py: Python, path: PathBuf, schema: &str) -> PyResult<String> {
    let schema = parse(schema)?;
    interruptibly(py, move || as_json(&marey_convert::read_sheet(&path, &schema).map_err(to_python)?))
}

#[pyfunction]
fn read_records(py: Python, name: String, records: &str, schema: &str) -> PyResult<String> {
    let schema = parse(schema)?;
    let records: Vec<_> = parse(records)?;
    interruptibly(py, move || as_json(&Sheet::from_records(&name, &records, &schema).map_err(to_python)?))
}

#[pyfunction]
fn unit_factor(kind: &str, unit: &str) -> PyResult<Option<f64>> {
    let field: Field = serde_json::from_value(serde_json::json!({"kind": kind})).map_err(to_python)?;
    Ok(field.kind.unit_factor(unit))
}

#[pyfunction]
fn predict(py: Python, traces: Vec<Py<Trace>>, steps: Steps, request: &str) -> PyResult<JsonAndText> {
    let request = parse(request)?;
    present(py, move || marey_plan::predict(&opened(&traces), &selection(None, steps), &request))
}

#[pyfunction]
fn predict_from_table(py: Python, request: &str) -> PyResult<JsonAndText> {
    let (rows, configs, warnings): (Vec<Measurement>, Vec<Config>, _) = parse(request)?;
    present(py, move || marey_plan::predict_from_table(&rows, &configs, warnings))
}

#[pyfunction]
fn layouts(py: Python, trace: Py<Trace>, steps: Steps, request: &str) -> PyResult<JsonAndText> {
    let request = parse(request)?;
    present(py, move || marey_plan::layouts(&trace.get().0, &selection(None, steps), &request))
}

#[pyfunction]
fn elastic(py: Python, traces: Vec<Py<Trace>>, steps: Steps, request: &str) -> PyResult<JsonAndText> {
    let request = parse(request)?;
    present(py, move || marey_plan::elastic(&opened(&traces), &selection(None, steps), &request))
}

#[pyfunction]
fn colocate(py: Python, traces: Vec<Py<Trace>>, steps: Steps, request: &str) -> PyResult<JsonAndText> {
    let request = parse(request)?;
    present(py, move || marey_plan::colocate(&opened(&traces), &selection(None, steps), &request))
}

#[pyclass(frozen, module = "marey._native")]
struct Placer(marey_plan::Placer);

#[pymethods]
impl Placer {
    #[staticmethod]
    fn from_trace(py: Python, trace: Py<Trace>, steps: Steps, request: &str) -> PyResult<Self> {
        let request = parse(request)?;
        interruptibly(py, move || {
            marey_plan::Placer::from_trace(&trace.get().0, &selection(None, steps), &request)
                .map(Self)
                .map_err(to_python)
        })
    }

    #[staticmethod]
    fn from_file(py: Python, path: PathBuf, request: &str) -> PyResult<Self> {
        let request = parse(request)?;
        interruptibly(py, move || {
            let graph = marey_convert::read_cost_graph(&path).map_err(to_python)?;
            marey_plan::Placer::from_costs(&graph, &request)
                .map(Self)
                .map_err(|error| to_python(format!("{}: {error}", path.display())))
        })
    }

    fn search(placer: Py<Self>, py: Python, seed: u64) -> PyResult<Vec<usize>> {
        interruptibly(py, move || Ok(placer.get().0.search(seed)))
    }

    fn features(&self) -> PyResult<String> {
        as_json(&self.0.features())
    }

    fn rate(placer: Py<Self>, py: Python, assignments: Vec<Vec<usize>>) -> PyResult<Vec<(f64, bool, Vec<i64>)>> {
        interruptibly(py, move || placer.get().0.rate(&assignments).map_err(to_python))
    }

    fn finish(placer: Py<Self>, py: Python, assignment: Vec<usize>, method: String) -> PyResult<JsonAndText> {
        present(py, move || placer.get().0.finish(assignment, &method))
    }
}

#[pyfunction]
fn built_in_gpus() -> PyResult<String> {
    as_json(&marey_plan::built_in_gpus())
}
