//! A recording, and its steps.

use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use marey_collector::internal::{self as collector, DeviceMemory, GpuOptions, Options, Policy};
use marey_format::internal::Group;
use pyo3::prelude::*;
use pyo3::types::PyBytes;

use super::words::{access, level, word_for};
use crate::calling::to_python;

pub(super) fn register(module: &Bound<PyModule>) -> PyResult<()> {
    module.add_class::<Recorder>()?;
    module.add_function(wrap_pyfunction!(probe_cupti, module)?)?;
    module.add_function(wrap_pyfunction!(probe_events, module)?)?;
    Ok(())
}

/// The attributes of Python's settings that the recorder needs.
#[derive(FromPyObject)]
struct Settings {
    folder: PathBuf,
    detail: String,
    steps: (i64, Option<i64>),
    full_every: i64,
    full_budget_bytes: u64,
    max_size_bytes: Option<u64>,
    spool: Option<PathBuf>,
    spool_seconds: u32,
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
    fn new(py: Python, settings: Settings, first_step: i64, ring_records: Option<usize>) -> PyResult<Self> {
        let Settings { folder, detail, steps: (first, end), full_every, full_budget_bytes, max_size_bytes, .. } =
            settings;
        let defaults = Options::default();
        let ring_records = ring_records.map_or(defaults.ring_records, |records| records.clamp(1 << 8, 1 << 24));
        let policy =
            Policy { level: level(&detail)?, steps: first..end.unwrap_or(i64::MAX), full_every, full_budget_bytes };
        let options = Options {
            first_step,
            policy,
            ring_records,
            max_bytes: max_size_bytes,
            spool: settings.spool,
            spool_interval: std::time::Duration::from_secs(settings.spool_seconds.into()),
            ..defaults
        };
        let recorder = py.detach(|| marey_collector::Recorder::start_with(&folder, &options)).map_err(to_python)?;
        Ok(Self(Mutex::new(Some(Arc::new(recorder)))))
    }

    fn detail(&self) -> PyResult<&'static str> {
        Ok(word_for(self.open()?.detail()))
    }

    /// Returns the next step's detail.
    fn mark(
        &self,
        py: Python,
        ends_step: bool,
        next_step: i64,
        memory: Option<(i64, i64, i64)>,
    ) -> PyResult<&'static str> {
        let memory = memory.map(|(allocated, peak, reserved)| DeviceMemory { allocated, peak, reserved });
        let recorder = self.open()?;
        let mark = || recorder.mark(ends_step, next_step, memory);
        Ok(word_for(if recorder.has_gpu() { py.detach(mark) } else { mark() }))
    }

    /// Returns the CUPTI that NVTX may be told to report to.
    fn attach_gpu(
        &self,
        py: Python,
        callers: Vec<String>,
        cupti: &str,
        hang_seconds: f64,
        always_detaches: bool,
    ) -> PyResult<Option<PathBuf>> {
        let (recorder, access) = (self.open()?, access(cupti)?);
        let hang_timeout = Duration::try_from_secs_f64(hang_seconds).map_err(to_python)?;
        py.detach(|| recorder.attach_gpu(GpuOptions { callers, hang_timeout, always_detaches }, access))
            .map_err(to_python)
    }

    fn wants_kernels(&self, py: Python) -> PyResult<bool> {
        self.open().map(|recorder| py.detach(|| recorder.wants_kernels()))
    }

    fn set_cupti_access(&self, py: Python, cupti: &str) -> PyResult<()> {
        let (recorder, access) = (self.open()?, access(cupti)?);
        py.detach(|| recorder.set_cupti_access(access));
        Ok(())
    }

    /// Returns whether the capture's calls are traced.
    fn begin_graph_capture(&self, py: Python) -> PyResult<bool> {
        self.open().map(|recorder| py.detach(|| recorder.begin_graph_capture()))
    }

    fn end_graph_capture(&self, py: Python) -> PyResult<()> {
        self.open().map(|recorder| py.detach(|| recorder.end_graph_capture()))
    }

    fn flush_gpu(&self, py: Python) -> PyResult<()> {
        self.open().map(|recorder| py.detach(|| recorder.flush_gpu()))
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

    fn warn(&self, warning: &str) -> PyResult<()> {
        self.open()?.warn(warning);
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

    fn take_python_stacks(&self) -> PyResult<()> {
        let with_gil = |read: &dyn Fn()| _ = Python::try_attach(|_| read());
        self.open()?.take_python_stacks(with_gil);
        Ok(())
    }

    fn latest_figures(&self) -> Vec<(&'static str, f64)> {
        self.open().map(|recorder| recorder.latest_figures()).unwrap_or_default()
    }

    fn add_workers(&self, pids: Vec<i32>) -> PyResult<()> {
        self.open()?.add_workers(&pids);
        Ok(())
    }

    fn watch_allocators(&self, py: Python, has_cuda: bool) -> PyResult<()> {
        self.open().map(|recorder| py.detach(|| recorder.watch_allocators(has_cuda)))
    }

    fn is_listing_due(&self, is_at_end: bool) -> PyResult<bool> {
        Ok(self.open()?.is_listing_due(is_at_end))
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

/// CUPTI's version, and whether it is detached after its steps. It initialises CUDA.
#[pyfunction]
fn probe_cupti(py: Python) -> PyResult<(String, bool)> {
    py.detach(collector::probe_cupti).map_err(to_python)
}

/// It initialises CUDA.
#[pyfunction]
fn probe_events(py: Python) -> PyResult<()> {
    py.detach(collector::probe_events).map_err(to_python)
}
