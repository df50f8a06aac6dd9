//! From files, folders and patterns to one trace.
//!
//! `discover` finds the files, `tasks` has each read into a stage, `ranks` decides which rank and window each capture
//! is, and `tasks` then has each stage assembled. Nothing here knows what is inside any format.

mod archive;
mod copy;
mod discover;
mod iterations;
mod ranks;
mod tasks;

use std::fs;
use std::path::{Path, PathBuf};

use marey_format::internal::{Engine, HeldRows, Layout};

use crate::base::error::Error;
use crate::base::progress::Progress;
use crate::readers::{Format, nsys};
use crate::stage::Budget;
pub use copy::copy;
pub use discover::is_another_tools_trace;
use discover::{Found, discover};
pub use tasks::run_task;
use tasks::{Reading, Runner, Staged};

#[derive(Clone, Copy, Default)]
pub struct ImportOptions<'a> {
    /// Each file is then read and written by one of its tasks.
    pub engine: Option<&'a dyn Engine>,
    /// If there is no engine and the rows and texts take less than this, they are returned and no part is written.
    pub memory_bytes: u64,
}

/// Writes the trace in `sources` into `folder`. After a failure that holds part of a trace, so give it a draft.
pub fn import(sources: &[PathBuf], folder: &Path, progress: &Progress) -> Result<(), Error> {
    import_with(ImportOptions::default(), sources, folder, progress).map(drop)
}

/// As [`import`]. Returns the rows that the folder lacks.
pub fn import_with(
    ImportOptions { engine, memory_bytes }: ImportOptions,
    sources: &[PathBuf],
    folder: &Path,
    progress: &Progress,
) -> Result<HeldRows, Error> {
    let runner = Runner { engine, budget: Budget::of(memory_bytes), progress };
    let (mut found, mut warnings) = discover(sources, progress)?;
    let scratch = folder.join(".scratch");
    fs::create_dir_all(&scratch).map_err(Error::io(folder))?;
    if found.len() > 1 {
        found.retain(|file| !nsys::is_exported_report(&file.path));
        // JAX can write each trace a second time, under this name.
        let is_second_copy = |file: &Found| file.name.ends_with("perfetto_trace.json.gz");
        if !found.iter().all(is_second_copy) {
            found.retain(|file| !is_second_copy(file));
        }
    }

    // Only the first format that gives any events is imported.
    let mut staged = Vec::new();
    for &format in Format::ALL {
        let files: Vec<_> = found.iter().filter(|file| file.format == format).collect();
        if staged.is_empty() {
            staged = stage_all(&files, &scratch, &runner, &mut warnings)?;
        } else if let Some(first) = files.first() {
            warnings.push(format!(
                "{} file(s) of another profiler, such as {}, were skipped; give them alone",
                files.len(),
                first.name
            ));
        }
    }
    if staged.is_empty() {
        let reason = warnings.pop().unwrap_or_else(|| Format::EXPECTED.to_owned());
        return Err(Error::NotATrace { path: sources.first().cloned().unwrap_or_default(), reason });
    }

    ranks::assign(&mut staged, warnings)?;
    nsys::link_groups(staged.iter_mut().flat_map(|staged| &mut staged.stage.captures));
    progress.check()?;
    let layout = Layout::new(folder);
    layout.create_folders()?;
    let held = runner.write(staged, &layout)?;
    fs::remove_dir_all(&scratch).map_err(Error::io(folder))?;
    Ok(held)
}

/// Reads files of one format. Each that is left out gets a warning.
fn stage_all<'a>(
    files: &[&'a Found],
    scratch: &Path,
    runner: &Runner,
    warnings: &mut Vec<String>,
) -> Result<Vec<Staged<'a>>, Error> {
    let readings = files.iter().enumerate().map(|(index, file)| Reading {
        path: file.path.clone(),
        format: file.format,
        bytes: file.bytes,
        scratch: scratch.join(format!("{}-{index}", file.format.name())),
    });
    let mut staged = Vec::new();
    for (&file, outcome) in files.iter().zip(runner.read(readings.collect())?) {
        if outcome.stage.captures.is_empty() {
            let reason = outcome.why_skipped.as_deref().unwrap_or("it holds no events");
            warnings.push(format!("{} was skipped, because {reason}", file.name));
        } else {
            staged.push(Staged { file, stage: outcome.stage });
        }
    }
    // An export is often kept beside the files that it was made from.
    if !staged.iter().all(is_export) {
        for Staged { file, .. } in staged.extract_if(.., |staged| is_export(staged)) {
            warnings.push(format!("{} was skipped, because it is an export of marey's; give it alone", file.name));
        }
    }
    Ok(staged)
}

fn is_export(staged: &Staged) -> bool {
    staged.stage.captures.iter().any(|capture| capture.is_verbatim)
}
