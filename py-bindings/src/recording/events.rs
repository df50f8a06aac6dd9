//! Operators, spans and graphs. Each function does nothing while nothing is recording.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use marey_collector::internal::{self as collector, GraphPhase, Probe, Scope};
use marey_format::internal::RankTime;
use pyo3::prelude::*;

use super::words::{choose, detail, scope};
use crate::calling::to_python;

pub(super) fn register(module: &Bound<PyModule>) -> PyResult<()> {
    module.add_function(wrap_pyfunction!(self_test, module)?)?;
    module.add_function(wrap_pyfunction!(set_operator_detail, module)?)?;
    module.add_function(wrap_pyfunction!(begin_span, module)?)?;
    module.add_function(wrap_pyfunction!(end_span, module)?)?;
    module.add_function(wrap_pyfunction!(now, module)?)?;
    module.add_function(wrap_pyfunction!(span_since, module)?)?;
    module.add_function(wrap_pyfunction!(observe_collection, module)?)?;
    module.add_function(wrap_pyfunction!(graph_event, module)?)?;
    module.add_function(wrap_pyfunction!(note_hidden_waiting, module)?)?;
    Ok(())
}

/// Calls `multiply`, and returns whether shapes, sequence numbers, handles and scalar arguments can be read.
#[pyfunction]
fn self_test(sequence: i64, tensors: [usize; 2], multiply: &Bound<PyAny>) -> PyResult<[bool; 4]> {
    let test = collector::SelfTest::begin(Probe { sequence, tensors }).map_err(to_python)?;
    multiply.call0()?;
    let found = test.finish().map_err(to_python)?;
    Ok([found.shapes, found.sequence_numbers, found.handles, found.arguments])
}

#[pyfunction]
fn set_operator_detail(level: &str) -> PyResult<()> {
    detail(level).map(collector::set_operator_detail)
}

#[pyfunction]
fn begin_span(name: &Bound<pyo3::types::PyString>, kind: &str) -> PyResult<u64> {
    Ok(collector::begin(&name.to_string_lossy(), scope(kind)?))
}

#[pyfunction]
fn end_span(key: u64, kind: &str) -> PyResult<()> {
    scope(kind).map(|scope| collector::end(key, scope))
}

#[pyfunction]
fn now() -> Option<i64> {
    collector::now().map(|time| time.0)
}

#[pyfunction]
fn span_since(start: i64, name: &str, kind: &str) -> PyResult<()> {
    scope(kind).map(|scope| collector::span_since(RankTime(start), name, scope))
}

/// For `gc.callbacks`. Collections never overlap.
#[pyfunction]
fn observe_collection(phase: &str, info: &Bound<PyAny>) -> PyResult<()> {
    static KEY: AtomicU64 = AtomicU64::new(0);
    if phase == "start" {
        let generation: usize = info.get_item(pyo3::intern!(info.py(), "generation"))?.extract()?;
        let name = ["gc generation 0", "gc generation 1", "gc generation 2"][generation.min(2)];
        KEY.store(collector::begin(name, Scope::Gc), Relaxed);
    } else {
        collector::end(KEY.load(Relaxed), Scope::Gc);
    }
    Ok(())
}

#[pyfunction]
fn graph_event(graph: u64, phase: &str) -> PyResult<()> {
    use GraphPhase::*;
    let phases = [
        ("replaying", Replaying),
        ("began", CaptureBegan),
        ("began_untraced", UntracedCaptureBegan),
        ("ending", CaptureEnding),
        ("destroyed", Destroyed),
    ];
    choose(phase, &phases).map(|phase| collector::graph_event(graph, phase))
}

#[pyfunction]
fn note_hidden_waiting() {
    collector::note_hidden_waiting();
}
