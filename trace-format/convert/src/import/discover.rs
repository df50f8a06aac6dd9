//! Which files the user means, and what each one is by its content.

use std::collections::HashSet;
use std::io::Read;
use std::path::{Path, PathBuf};

use rayon::prelude::*;
use walkdir::WalkDir;

use super::archive;
use crate::base::error::Error;
use crate::base::input;
use crate::base::progress::Progress;
use crate::readers::Format;
use crate::round_trip::manifest;

const MAX_DEPTH: usize = 4;
const MAX_FILES: usize = 1 << 20;
/// How much of a file is looked at first, and at most.
const HEAD_BYTES: [u64; 2] = [1 << 14, 1 << 22];

pub(super) struct Found {
    pub path: PathBuf,
    /// Its path from the folder that was given, for messages.
    pub name: String,
    pub format: Format,
    pub bytes: u64,
}

/// What a file's first bytes say of it.
enum Content {
    Trace { format: Format, is_own_export: bool },
    Archive { reason: String },
    Other,
}

/// Whether a file is one that marey imports, and could not write again.
pub fn is_another_tools_trace(path: &Path) -> bool {
    matches!(identify(path), Ok(Content::Trace { is_own_export: false, .. }))
}

/// The files in their natural order, and warnings about those that may have been traces.
pub(super) fn discover(sources: &[PathBuf], progress: &Progress) -> Result<(Vec<Found>, Vec<String>), Error> {
    let mut files = Vec::new();
    // Folders that hold one of marey's own traces.
    let mut recorded = Vec::new();
    for source in sources {
        for path in expand(source)? {
            list(&path, &mut files, &mut recorded, progress)?;
        }
    }
    let mut seen = HashSet::new();
    files.retain(|(path, _)| seen.insert(path.canonicalize().unwrap_or_else(|_| path.clone())));
    files.sort_by_cached_key(|(path, _)| natural_order(&path.to_string_lossy()));

    let identified: Vec<_> = files.par_iter().map(|(path, _)| identify(path)).collect();
    progress.check()?;
    let mut found = Vec::new();
    let mut warnings = Vec::new();
    for ((path, name), identity) in files.into_iter().zip(identified) {
        match identity {
            Ok(Content::Trace { format, .. }) => {
                found.push(Found { bytes: path.metadata().map_or(0, |file| file.len()), path, name, format })
            }
            Err(reason) | Ok(Content::Archive { reason }) if sources == [path.clone()] => {
                return Err(Error::NotATrace { path, reason });
            }
            // A rank that died while it wrote leaves such a file.
            Err(reason) if looks_like_a_trace(&name) => warnings.push(format!("{name} was skipped, because {reason}")),
            Ok(Content::Archive { reason }) if archive::is_named_as_one(&name) || looks_like_a_trace(&name) => {
                warnings.push(format!("{name} was skipped, because {reason}"));
            }
            Ok(_) | Err(_) => {}
        }
    }
    match recorded.first() {
        Some(trace) if found.is_empty() => {
            let reason = format!("give one of marey's own traces by itself, such as {}", trace.display());
            Err(Error::NotATrace { path: sources[0].clone(), reason })
        }
        _ => Ok((found, warnings)),
    }
}

/// A name that exists is never a pattern, whatever brackets it has.
fn expand(source: &Path) -> Result<Vec<PathBuf>, Error> {
    let missing = |reason: &str| Error::NotATrace { path: source.to_owned(), reason: reason.to_owned() };
    if source.try_exists().map_err(Error::io(source))? {
        return Ok(vec![source.to_owned()]);
    }
    let pattern = source.to_str().filter(|text| text.contains(['*', '?', '['])).ok_or(missing("it does not exist"))?;
    let options = glob::MatchOptions { require_literal_leading_dot: true, ..glob::MatchOptions::new() };
    let matches: Vec<_> = glob::glob_with(pattern, options).into_iter().flatten().flatten().collect();
    if matches.is_empty() { Err(missing("it does not exist, and matches no file")) } else { Ok(matches) }
}

/// Adds each file below `root`, with its name for messages.
fn list(
    root: &Path,
    files: &mut Vec<(PathBuf, String)>,
    recorded: &mut Vec<PathBuf>,
    progress: &Progress,
) -> Result<(), Error> {
    if !root.is_dir() && !root.is_file() {
        return Err(Error::refused(root, "it is a pipe or a device; save its bytes to a file first"));
    }
    let is_wanted = |entry: &walkdir::DirEntry| {
        let is_recorded = entry.file_type().is_dir() && entry.path().join("processes").is_dir();
        if is_recorded {
            recorded.push(entry.path().to_owned());
        }
        !is_recorded && (entry.depth() == 0 || !entry.file_name().as_encoded_bytes().starts_with(b"."))
    };
    for entry in WalkDir::new(root).follow_links(true).max_depth(MAX_DEPTH).into_iter().filter_entry(is_wanted) {
        progress.check()?;
        let path = match entry {
            Ok(entry) if entry.file_type().is_file() => entry.into_path(),
            Err(error) if error.depth() == 0 => return Err(Error::io(root)(error.into())),
            // A broken link is then reported like a file that cannot be read.
            Err(error) if error.loop_ancestor().is_none() => error.path().unwrap_or(root).to_owned(),
            _ => continue,
        };
        let inside = path.strip_prefix(root).ok().filter(|inside| !inside.as_os_str().is_empty());
        let name = inside.map_or(path.file_name().unwrap_or_default(), Path::as_os_str).to_string_lossy().into_owned();
        files.push((path, name));
        if files.len() > MAX_FILES {
            return Err(Error::refused(root, format!("it holds over {MAX_FILES} files, which is the limit")));
        }
    }
    Ok(())
}

/// The error says why the file is of no use.
fn identify(path: &Path) -> Result<Content, String> {
    let progress = Progress::default();
    let mut head = Vec::new();
    let unreadable = |error| format!("it cannot be read ({error})");
    let mut bytes = input::open(path, &progress).map_err(unreadable)?;
    for length in HEAD_BYTES {
        let outcome = (&mut bytes).take(length - head.len() as u64).read_to_end(&mut head);
        if let Some(reason) = archive::refusal(&head) {
            return Ok(Content::Archive { reason });
        }
        let verdicts: Vec<_> = Format::ALL.iter().map(|format| format.recognises(path, &head)).collect();
        if let Some(at) = verdicts.iter().position(|&verdict| verdict == Some(true)) {
            let own_key = format!("\"{}\"", manifest::KEY);
            let is_own_export = memchr::memmem::find(&head, own_key.as_bytes()).is_some();
            return Ok(Content::Trace { format: Format::ALL[at], is_own_export });
        }
        outcome.map_err(unreadable)?;
        if head.trim_ascii().len() <= 1 || head.iter().all(|&byte| byte == 0) {
            return Err("it is empty".to_owned());
        }
        if !verdicts.contains(&None) {
            break;
        }
    }
    Ok(Content::Other)
}

fn looks_like_a_trace(name: &str) -> bool {
    [".json", "trace", "dump", ".sqlite", ".nsys-rep"].iter().any(|word| name.to_ascii_lowercase().contains(word))
}

/// `rank2` comes before `rank10`.
fn natural_order(name: &str) -> Vec<(usize, Vec<u8>)> {
    let pieces = name.as_bytes().chunk_by(|a, b| a.is_ascii_digit() == b.is_ascii_digit());
    pieces.map(|piece| (if piece[0].is_ascii_digit() { piece.len() } else { 0 }, piece.to_vec())).collect()
}
