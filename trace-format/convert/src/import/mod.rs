//! From files, folders and patterns to one trace.

mod archive;
mod discover;
pub(crate) mod input;
mod plan;
mod progress;
mod tasks;

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use marey_format::internal::{Engine, Layout};
use walkdir::WalkDir;

use crate::stage::Stage;
use crate::{Error, flight_recorder, kineto, nsys, pipeline};
pub use discover::is_another_tools_trace;
use discover::{Found, discover};
pub(crate) use progress::Meter;
pub use progress::Progress;
pub use tasks::run_task;
use tasks::{Reading, Runner};

/// Of all of one process's groups. A few bytes can stand for a million members, so readers stop listing them past this.
pub(crate) const MAX_MEMBERS: usize = 4_000_000;

/// Where a folder holds several, the first of these is imported.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, serde::Serialize, serde::Deserialize)]
pub(crate) enum Format {
    Kineto,
    Pipeline,
    Nsys,
    FlightRecorder,
}

impl Format {
    const ALL: &[Self] = &[Self::Kineto, Self::Pipeline, Self::Nsys, Self::FlightRecorder];
    const EXPECTED: &str = "marey reads its own folders, torch.profiler's JSON, Nsight Systems' SQLite exports and \
                            Flight Recorder dumps";

    fn name(self) -> &'static str {
        match self {
            Self::Kineto => "kineto",
            Self::Pipeline => "pipeline",
            Self::Nsys => "nsys",
            Self::FlightRecorder => "flight_recorder",
        }
    }

    /// By the first bytes, decompressed. `None` if more of them may tell.
    fn recognises(self, path: &Path, head: &[u8]) -> Option<bool> {
        match self {
            Self::Kineto => kineto::recognises(head),
            Self::Pipeline => Some(pipeline::recognises(path, head)),
            Self::Nsys => nsys::recognises(path, head),
            Self::FlightRecorder => flight_recorder::recognises(head),
        }
    }

    /// Adds no capture if the file turns out to be something else. With [`Error::NotATrace`] it is skipped.
    fn read(self, path: &Path, stage: &mut Stage, progress: &Progress) -> Result<(), Error> {
        match self {
            Self::Kineto => input::read_ahead(path, progress, |bytes| kineto::read(path, bytes, stage)),
            Self::Pipeline => {
                let _turn = input::turn_at_memory();
                pipeline::read(path, stage, progress)
            }
            Self::Nsys => nsys::read(path, input::open(path, progress).map_err(Error::io(path))?, stage, progress),
            Self::FlightRecorder => {
                let mut bytes = input::HeldInMemory::new(input::open(path, progress).map_err(Error::io(path))?);
                flight_recorder::read(path, &mut bytes, stage)
            }
        }
    }
}

/// Writes the trace in `sources` into `folder`. After a failure that holds part of a trace, so give it a draft.
pub fn import(sources: &[PathBuf], folder: &Path, progress: &Progress) -> Result<(), Error> {
    import_on(None, sources, folder, progress)
}

/// The same, with each file read and written by an engine's task if there is one.
pub fn import_on(
    engine: Option<&dyn Engine>,
    sources: &[PathBuf],
    folder: &Path,
    progress: &Progress,
) -> Result<(), Error> {
    let runner = Runner { engine, progress };
    let (mut found, mut warnings) = discover(sources, progress)?;
    let scratch = folder.join(".scratch");
    fs::create_dir_all(&scratch).map_err(Error::io(folder))?;
    if found.len() > 1 {
        found.retain(|file| !nsys::is_exported_report(&file.path));
    }
    let mut stages = Vec::new();
    for &format in Format::ALL {
        let files: Vec<_> = found.iter().filter(|file| file.format == format).collect();
        if stages.is_empty() {
            stages = stage_all(&files, &scratch, &runner, &mut warnings)?;
        } else if let [first, ..] = files[..] {
            let (count, name) = (files.len(), &first.name);
            warnings
                .push(format!("{count} file(s) of another profiler, such as {name}, were skipped; give them alone"));
        }
    }
    if stages.is_empty() {
        let reason = warnings.pop().unwrap_or_else(|| Format::EXPECTED.to_owned());
        return Err(Error::NotATrace { path: sources.first().cloned().unwrap_or_default(), reason });
    }
    plan::assign(&mut stages, warnings)?;
    nsys::link_groups(stages.iter_mut().flat_map(|(_, stage)| &mut stage.captures));
    progress.check()?;
    let layout = Layout::new(folder);
    layout.create_folders()?;
    runner.write(stages.into_iter().map(|(file, stage)| (file.bytes, stage)).collect(), &layout)?;
    fs::remove_dir_all(&scratch).map_err(Error::io(folder))
}

/// Copies a trace that is in marey's format already into an empty folder. Nothing becomes more public than it was.
pub fn copy(source: &Path, folder: &Path, progress: &Progress) -> Result<(), Error> {
    // The folder may lie inside the source.
    let real_folder = folder.canonicalize().map_err(Error::io(folder))?;
    let is_own_copy = |entry: &walkdir::DirEntry| {
        entry.file_type().is_dir() && entry.path().canonicalize().is_ok_and(|path| path == real_folder)
    };
    for entry in WalkDir::new(source).follow_links(true).into_iter().filter_entry(|entry| !is_own_copy(entry)) {
        progress.check()?;
        let entry = entry.map_err(|error| Error::io(source)(error.into()))?;
        let copy = folder.join(entry.path().strip_prefix(source).unwrap_or(Path::new("")));
        if entry.file_type().is_file() {
            fs::copy(entry.path(), &copy).map_err(Error::io(entry.path()))?;
        } else if entry.file_type().is_dir() {
            if entry.depth() > 0 {
                fs::create_dir(&copy).map_err(Error::io(&copy))?;
            }
            keep_private(entry.path(), &copy).map_err(Error::io(&copy))?;
        }
    }
    Ok(())
}

/// Takes from a folder's copy the rights that the group and others did not have in the original.
fn keep_private(original: &Path, copy: &Path) -> std::io::Result<()> {
    let withheld = 0o077 & !original.metadata()?.permissions().mode();
    let mode = copy.metadata()?.permissions().mode();
    if mode & withheld != 0 {
        fs::set_permissions(copy, Permissions::from_mode(mode & !withheld))?;
    }
    Ok(())
}

fn stage_all<'a>(
    files: &[&'a Found],
    scratch: &Path,
    runner: &Runner,
    warnings: &mut Vec<String>,
) -> Result<Vec<(&'a Found, Stage)>, Error> {
    let reading = |(index, file): (usize, &&Found)| Reading {
        path: file.path.clone(),
        format: file.format,
        bytes: file.bytes,
        scratch: scratch.join(format!("{}-{index}", file.format.name())),
    };
    let read = runner.read(files.iter().enumerate().map(reading).collect())?;
    let mut stages: Vec<_> = files.iter().zip(read).map(|(&file, (stage, skipped))| (file, stage, skipped)).collect();
    for (file, _, reason) in stages.extract_if(.., |(_, stage, _)| stage.captures.is_empty()) {
        let reason = reason.as_deref().unwrap_or("it holds no events");
        warnings.push(format!("{} was skipped, because {reason}", file.name));
    }
    let mut stages: Vec<_> = stages.into_iter().map(|(file, stage, _)| (file, stage)).collect();
    // An export is often kept beside the files that it was made from.
    let is_export = |stage: &Stage| stage.captures.iter().any(|capture| capture.is_verbatim);
    if !stages.iter().all(|(_, stage)| is_export(stage)) {
        for (file, _) in stages.extract_if(.., |(_, stage)| is_export(stage)) {
            warnings.push(format!("{} was skipped, because it is an export of marey's; give it alone", file.name));
        }
    }
    Ok(stages)
}
