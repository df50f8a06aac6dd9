//! The collector, for the PyTorch glue.

use std::path::PathBuf;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use marey_collector::internal::{
    self as collector, Carrier, CollectiveCall, Detail, GraphPhase, LoaderWorkers, Mark, Options, Probe, Scope,
};
use marey_format::internal::{Group, RankTime};
use pyo3::prelude::*;
use pyo3::types::PyBytes;

use crate::calling::to_python;

pub(crate) fn register(module: &Bound<PyModule>) -> PyResult<()> {
    module.add_class::<Recorder>()?;
    module.add_function(wrap_pyfunction!(self_test, module)?)?;
    module.add_function(wrap_pyfunction!(set_operator_detail, module)?)?;
    module.add_function(wrap_pyfunction!(begin_span, module)?)?;
    module.add_function(wrap_pyfunction!(end_span, module)?)?;
    module.add_function(wrap_pyfunction!(now, module)?)?;
    module.add_function(wrap_pyfunction!(span_since, module)?)?;
    module.add_function(wrap_pyfunction!(observe_collection, module)?)?;
    module.add_function(wrap_pyfunction!(launch_collective, module)?)?;
    module.add_function(wrap_pyfunction!(collective_returned, module)?)?;
    module.add_function(wrap_pyfunction!(graph_event, module)?)?;
    module.add_class::<Gpu>()?;
    module.add_class::<Workers>()?;
    module.add_function(wrap_pyfunction!(probe_cupti, module)?)?;
    module.add_function(wrap_pyfunction!(plugin_communicators, module)?)?;
    Ok(())
}

fn choose<T: Copy>(word: &str, choices: &[(&str, T)]) -> PyResult<T> {
    let chosen = choices.iter().find(|(name, _)| *name == word);
    chosen.map(|&(_, value)| value).ok_or_else(|| to_python(format!("unknown choice `{word}`")))
}

fn detail(word: &str) -> PyResult<Detail> {
    choose(word, &[("off", Detail::Off), ("light", Detail::Light), ("full", Detail::Full)])
}

fn scope(kind: &str) -> PyResult<Scope> {
    use Scope::*;
    let kinds = [
        ("module", Module),
        ("annotation", Annotation),
        ("data_loading", DataLoading),
        ("compilation", Compilation),
        ("recompilation", Recompilation),
        ("checkpoint", Checkpoint),
        ("evaluation", Evaluation),
    ];
    choose(kind, &kinds)
}

/// The lock is held only to copy the `Arc`, so a thread that flushes holds up no other.
#[pyclass(frozen, module = "marey._native")]
struct Recorder(Mutex<Option<Arc<marey_collector::Recorder>>>);

impl Recorder {
    fn slot(&self) -> MutexGuard<'_, Option<Arc<marey_collector::Recorder>>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn open(&self) -> PyResult<Arc<marey_collector::Recorder>> {
        self.slot().clone().ok_or_else(|| to_python("the recording has ended"))
    }
}

#[pymethods]
impl Recorder {
    #[new]
    fn new(
        py: Python,
        folder: PathBuf,
        first_step: i64,
        first_detail: &str,
        ring_records: Option<usize>,
        max_bytes: Option<u64>,
        spool: Option<PathBuf>,
    ) -> PyResult<Self> {
        let defaults = Options::default();
        let ring_records = ring_records.map_or(defaults.ring_records, |records| records.clamp(1 << 8, 1 << 24));
        let options =
            Options { first_step, first_detail: detail(first_detail)?, ring_records, max_bytes, spool, ..defaults };
        let recorder = py.detach(|| marey_collector::Recorder::start_with(&folder, &options)).map_err(to_python)?;
        Ok(Self(Mutex::new(Some(Arc::new(recorder)))))
    }

    /// Returns the size of this process's files.
    fn mark(&self, ends_step: bool, next_step: i64, next_detail: &str, memory: Option<(i64, i64)>) -> PyResult<u64> {
        let recorder = self.open()?;
        recorder.mark(Mark { ends_step, next_step, next_detail: detail(next_detail)?, memory });
        Ok(recorder.bytes_on_disk())
    }

    fn set_rank(&self, rank: i32, world_size: i32, rendezvous: Option<String>) -> PyResult<()> {
        self.open()?.describe(|it| (it.rank, it.world_size, it.rendezvous) = (rank, Some(world_size), rendezvous));
        Ok(())
    }

    fn set_store_id(&self, store_id: String) -> PyResult<()> {
        self.open()?.describe(|process| process.store_id = Some(store_id));
        Ok(())
    }

    fn set_lineage(&self, series: String, ancestors: Vec<String>) -> PyResult<()> {
        self.open()?.describe(|process| {
            process.series = Some(series);
            process.ancestors = ancestors;
        });
        Ok(())
    }

    fn set_batch_size(&self, batch_size: Option<i64>) -> PyResult<()> {
        self.open()?.describe(|process| process.batch_size = batch_size);
        Ok(())
    }

    fn set_resumed(&self) -> PyResult<()> {
        self.open()?.describe(|process| process.resumed = true);
        Ok(())
    }

    fn add_group(&self, name: String, ranks: Vec<i32>, backend: String, description: Option<String>) -> PyResult<()> {
        let description = description.as_deref().map(collector::shorten_paths_in);
        let group = Group { ranks: ranks.into(), backend: Some(backend), description };
        self.open()?.describe(|process| process.groups.insert(name, group));
        Ok(())
    }

    fn add_version(&self, name: String, version: String) -> PyResult<()> {
        self.open()?.describe(|process| process.versions.insert(name, version));
        Ok(())
    }

    fn warn(&self, warning: &str, aloud: bool) -> PyResult<()> {
        self.open()?.warn(warning, aloud);
        Ok(())
    }

    fn history<'py>(&self, py: Python<'py>, steps: usize) -> PyResult<Bound<'py, PyBytes>> {
        let read = self.open()?.history_reader(steps);
        Ok(PyBytes::new(py, &py.detach(read).map_err(to_python)?))
    }

    fn set_source_folders(&self, folders: Vec<PathBuf>) -> PyResult<()> {
        self.open()?.set_source_folders(&folders);
        Ok(())
    }

    fn save_graph(&self, json: String) -> PyResult<()> {
        self.open()?.save_graph(json);
        Ok(())
    }

    fn is_requested(&self, step: i64) -> PyResult<bool> {
        Ok(self.open()?.requested_steps().is_some_and(|steps| steps.contains(&step)))
    }

    fn take_python_stacks(&self) -> PyResult<Workers> {
        let with_gil = |read: &dyn Fn()| _ = Python::try_attach(|_| read());
        Ok(Workers(self.open()?.take_python_stacks(with_gil)))
    }

    fn has_failed(&self) -> PyResult<bool> {
        Ok(self.open()?.has_failed())
    }

    /// A failure has been warned of already.
    fn close(&self, py: Python, discard: bool) {
        let recorder = self.slot().take();
        if let Some(recorder) = recorder.as_ref().filter(|_| discard) {
            recorder.discard_at_end();
        }
        py.detach(|| drop(recorder));
    }
}

/// Takes the workers of data loaders, whose stacks are sampled while the job waits for them.
#[pyclass(frozen, module = "marey._native")]
struct Workers(LoaderWorkers);

#[pymethods]
impl Workers {
    fn add(&self, pid: i32) {
        self.0.add(pid);
    }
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

/// The payload is its bytes, negative if unknown, and their type.
#[pyfunction]
fn launch_collective(
    op: &str,
    group: &str,
    payload: (i64, Bound<pyo3::types::PyString>),
    peer: Option<i32>,
    tag: i32,
    carrier: &str,
    is_batched: bool,
) -> PyResult<()> {
    let (bytes, dtype) = (payload.0, payload.1.to_str()?);
    use Carrier::*;
    let carriers = [("gloo", Gloo), ("device", Device), ("captured", Captured), ("call", Call), ("unseen", Unseen)];
    collector::launch_collective(&CollectiveCall {
        op,
        group,
        dtype,
        bytes,
        peer,
        tag,
        is_batched,
        carrier: choose(carrier, &carriers)?,
    });
    Ok(())
}

#[pyfunction]
fn collective_returned(failed: bool) {
    collector::collective_returned(failed);
}

#[pyfunction]
fn graph_event(graph: u64, phase: &str) -> PyResult<()> {
    use GraphPhase::*;
    let phases =
        [("replaying", Replaying), ("began", CaptureBegan), ("ending", CaptureEnding), ("destroyed", Destroyed)];
    choose(phase, &phases).map(|phase| collector::graph_event(graph, phase))
}

#[pyclass(frozen, module = "marey._native")]
struct Gpu(collector::Gpu);

#[pymethods]
impl Gpu {
    #[new]
    fn new(py: Python, recorder: &Recorder, kineto_has_run: bool, hang_seconds: f64) -> PyResult<Self> {
        let (recorder, hang) =
            (recorder.open()?, std::time::Duration::try_from_secs_f64(hang_seconds).map_err(to_python)?);
        py.detach(|| recorder.attach_gpu(kineto_has_run, hang)).map(Self).map_err(to_python)
    }

    /// To be called just after each mark.
    fn set_detail(&self, py: Python, level: &str) -> PyResult<()> {
        let level = detail(level)?;
        py.detach(|| self.0.set_detail(level));
        Ok(())
    }

    fn watch_communication(&self, py: Python) {
        py.detach(|| self.0.watch_communication());
    }

    fn flush(&self, py: Python) {
        py.detach(|| self.0.flush());
    }

    fn release(&self, py: Python) {
        py.detach(|| self.0.release());
    }

    fn resume(&self, py: Python) -> PyResult<()> {
        py.detach(|| self.0.resume()).map_err(to_python)
    }

    fn library_path(&self) -> Option<PathBuf> {
        self.0.library_path()
    }
}

/// CUPTI's version. It initialises CUDA.
#[pyfunction]
fn probe_cupti(py: Python) -> PyResult<String> {
    py.detach(collector::probe_cupti).map_err(to_python)
}

#[pyfunction]
fn plugin_communicators() -> u64 {
    collector::plugin_communicators()
}
