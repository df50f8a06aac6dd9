//! One reader for each tool's format. A reader puts one file's rows into a stage, in any order, and knows nothing of
//! other files or of how rows are written. To add one, add its module and a variant of [`Format`].
//!
//! Readers do not import each other. What several need is in `communication`, `plain_data` and `torch_labels`.

mod communication;
mod flight_recorder;
mod kineto;
pub(crate) mod nsys;
mod pipeline;
mod plain_data;
mod rocprof;
mod snapshot;
mod torch_labels;

use std::path::Path;

use crate::base::error::Error;
use crate::base::input;
use crate::base::progress::Progress;
use crate::stage::Stage;

/// Where a folder holds several, the first of these is imported.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, serde::Serialize, serde::Deserialize)]
pub(crate) enum Format {
    Kineto,
    Pipeline,
    Nsys,
    Rocprof,
    FlightRecorder,
    Snapshot,
}

impl Format {
    pub(crate) const ALL: &[Self] =
        &[Self::Kineto, Self::Pipeline, Self::Nsys, Self::Rocprof, Self::FlightRecorder, Self::Snapshot];
    pub(crate) const EXPECTED: &str = "marey reads its own folders, the JSON of torch.profiler, JAX and rocprofv3, \
                            Nsight Systems' SQLite exports, \
                            Flight Recorder dumps and PyTorch's memory snapshots";

    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Kineto => "kineto",
            Self::Pipeline => "pipeline",
            Self::Nsys => "nsys",
            Self::Rocprof => "rocprof",
            Self::FlightRecorder => "flight_recorder",
            Self::Snapshot => marey_format::stored::MEMORY_SNAPSHOT,
        }
    }

    /// Whether a file is of this format, by its first bytes, decompressed. `None` if more of them may tell.
    pub(crate) fn recognises(self, path: &Path, head: &[u8]) -> Option<bool> {
        match self {
            Self::Kineto => kineto::recognises(head),
            Self::Pipeline => Some(pipeline::recognises(path, head)),
            Self::Nsys => nsys::recognises(path, head),
            Self::Rocprof => Some(rocprof::recognises(head)),
            Self::FlightRecorder => flight_recorder::recognises(head),
            Self::Snapshot => Some(snapshot::recognises(head)),
        }
    }

    /// Adds no capture if the file turns out to be something else. With [`Error::NotATrace`] it is skipped.
    /// `threads` is this file's share of them.
    pub(crate) fn read(self, path: &Path, stage: &mut Stage, threads: usize, progress: &Progress) -> Result<(), Error> {
        match self {
            Self::Kineto => kineto::read(path, input::open(path, progress).map_err(Error::io(path))?, stage, threads),
            Self::Pipeline => {
                let _turn = input::turn_at_memory();
                pipeline::read(path, stage, progress)
            }
            Self::Nsys => nsys::read(path, input::open(path, progress).map_err(Error::io(path))?, stage, progress),
            Self::Rocprof => {
                let mut bytes = input::HeldInMemory::new(input::open(path, progress).map_err(Error::io(path))?);
                rocprof::read(path, &mut bytes, stage)
            }
            Self::FlightRecorder => {
                let mut bytes = input::HeldInMemory::new(input::open(path, progress).map_err(Error::io(path))?);
                flight_recorder::read(path, &mut bytes, stage)
            }
            Self::Snapshot => {
                let mut bytes = input::HeldInMemory::new(input::open(path, progress).map_err(Error::io(path))?);
                snapshot::read(path, &mut bytes, stage)
            }
        }
    }
}
