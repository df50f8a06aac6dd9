//! Nsight Systems' SQLite exports. Each process that has work on a GPU is a capture.

mod context;
mod database;
mod device;
mod host;
mod nccl;
mod payload;
mod processes;
mod strings;
mod syncs;

use std::fs::{self, File};
use std::io::{Read, Write};
use std::path::Path;

use marey_format::stored;

use crate::base::error::Error;
use crate::base::progress::Progress;
use crate::stage::Stage;
use context::Export;
use database::Database;
pub(crate) use nccl::link_groups;
use processes::Processes;
use strings::Strings;

const SQLITE: &[u8] = b"SQLite format 3\0";
const REPORT: &[u8] = b"NVIDIA Tegra Profiler Report";
/// A compressed export may unpack to this much, and this many times its size. Real ones grow about tenfold.
const FREE_UNPACKED_BYTES: u64 = 64 << 20;
const MAX_GROWTH: u64 = 200;

pub(crate) fn recognises(path: &Path, head: &[u8]) -> Option<bool> {
    if !head.starts_with(SQLITE) {
        return Some(head.starts_with(REPORT) || is_named_as_report(path));
    }
    ["StringIds", "CUPTI_ACTIVITY"]
        .iter()
        .any(|name| memchr::memmem::find(head, name.as_bytes()).is_some())
        .then_some(true)
}

/// `nsys stats` leaves each export beside its report, which then needs no mention.
pub(crate) fn is_exported_report(path: &Path) -> bool {
    is_named_as_report(path) && path.with_extension("sqlite").is_file()
}

fn is_named_as_report(path: &Path) -> bool {
    path.extension().is_some_and(|ending| ending == "nsys-rep" || ending == "qdrep")
}

/// `bytes` are those of the file, decompressed.
pub(crate) fn read(path: &Path, mut bytes: impl Read, stage: &mut Stage, progress: &Progress) -> Result<(), Error> {
    let skip = |reason: String| Error::NotATrace { path: path.to_owned(), reason };
    let head = head_of(&mut bytes).map_err(Error::io(path))?;
    if !head.starts_with(SQLITE) {
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        return Err(skip(format!(
            "only Nsight Systems reads its reports; run `nsys export --type sqlite --include-blobs=true {name}` and \
             give marey the .sqlite file"
        )));
    }
    let size = fs::metadata(path).map_err(Error::io(path))?.len();
    let is_plain = File::open(path).and_then(head_of).map_err(Error::io(path))?.starts_with(SQLITE);
    let unpacked = stage.scratch.join("export.sqlite");
    let is_whole = is_plain || unpack(path, size, head.as_slice().chain(bytes), &unpacked, progress)?;

    let database = Database::open(if is_plain { path } else { &unpacked }, progress).map_err(skip)?;
    let mut export = Export {
        processes: Processes::find(&database, &device::TABLES, stage),
        strings: Strings::new(&database),
        stage,
    };
    device::read(&database, &mut export);
    let events = syncs::read(&database, &mut export);
    host::read(&database, &mut export, &events);
    export.processes.describe(&database, export.stage);
    drop(export);

    let damage = database.close();
    progress.check()?;
    if stage.captures.is_empty() {
        return Err(skip(match damage.is_empty() && is_whole {
            true => "it holds no work on a GPU; record with `nsys profile --trace=cuda,nvtx`".to_owned(),
            false => "it is damaged or cut short, and no work on a GPU is left in it; export it again".to_owned(),
        }));
    }
    for capture in &mut stage.captures {
        if !damage.is_empty() {
            let text = format!("its export is damaged or cut short, so rows of {} are missing", damage.join(", "));
            capture.process.damage.push(text);
        } else if !is_whole {
            capture.warn(stored::EXPORT_CORRUPT);
        }
    }
    if is_plain {
        progress.advance(size);
    } else {
        fs::remove_file(&unpacked).map_err(Error::io(&unpacked))?;
    }
    Ok(())
}

fn head_of(bytes: impl Read) -> std::io::Result<Vec<u8>> {
    let mut head = Vec::new();
    bytes.take(SQLITE.len() as u64).read_to_end(&mut head).map(|_| head)
}

/// SQLite needs a file to seek in. False if the stream broke off.
fn unpack(path: &Path, size: u64, mut bytes: impl Read, target: &Path, progress: &Progress) -> Result<bool, Error> {
    let mut file = File::create(target).map_err(Error::io(target))?;
    let mut block = vec![0; 1 << 16];
    let mut written = 0;
    loop {
        let count = match bytes.read(&mut block) {
            Ok(0) => return Ok(true),
            Ok(count) => count,
            Err(_) => return Ok(false),
        };
        written += count as u64;
        if written > FREE_UNPACKED_BYTES + MAX_GROWTH.saturating_mul(size) {
            let reason = format!("it unpacks to over {MAX_GROWTH} times its size, which is the limit; unpack it first");
            return Err(Error::refused(path, reason));
        }
        file.write_all(&block[..count]).map_err(Error::io(target))?;
        progress.check()?;
    }
}
