//! Where each file of a trace lies.

use std::collections::{BTreeMap, HashMap};
use std::fs;
use std::io;
use std::path::{Path, PathBuf};

use super::replace::replace_file;
use crate::base::error::Error;
use crate::tables::schema::TABLES;

/// The journal of collectives that have begun. It has the schema of `collectives`, and no parts.
pub(crate) const STARTS: &str = "collective_starts";

#[derive(Clone, Debug)]
pub struct Layout {
    pub root: PathBuf,
    /// Where journals go, if not into the trace.
    pub spool: Option<PathBuf>,
}

/// The files that may hold one part. Where the sealed one exists, it supersedes the journal.
#[derive(Clone, Debug, Default, serde::Serialize, serde::Deserialize)]
pub(crate) struct PartFiles {
    pub sealed: Option<PathBuf>,
    pub journal: Option<PathBuf>,
}

/// One process's files, by table and part number.
pub(crate) type ProcessFiles = HashMap<&'static str, BTreeMap<u32, PartFiles>>;

impl Layout {
    pub fn new(root: impl Into<PathBuf>) -> Self {
        Self { root: root.into(), spool: None }
    }

    pub fn without_spool(&self) -> Self {
        Self::new(&self.root)
    }

    fn journals(&self) -> PathBuf {
        self.spool.clone().unwrap_or_else(|| self.root.join("journals"))
    }

    /// Puts a copy of each of a process's spooled journals into the trace.
    pub fn copy_from_spool(&self, process: &str) -> Result<Vec<PathBuf>, Error> {
        let prefix = format!("{process}-");
        let mut copies = Vec::new();
        for (stem, path) in files_ending(&self.journals(), ".arrows")? {
            if !stem.starts_with(&prefix) {
                continue;
            }
            let copy = self.root.join("journals").join(format!("{stem}.arrows"));
            match replace_file(&copy, &copy.with_extension("copy"), |draft| fs::copy(&path, draft).map(drop)) {
                Ok(()) => copies.push(copy),
                // The journal has been sealed since the listing.
                Err(error) if error.kind() == io::ErrorKind::NotFound && !path.exists() => {}
                Err(error) => return Err(Error::io(&copy)(error)),
            }
        }
        Ok(copies)
    }

    /// Writes the graph of a process's model.
    pub fn save_graph(&self, process: &str, json: &str) -> io::Result<()> {
        let path = self.graph(process);
        fs::create_dir_all(self.root.join("graphs"))?;
        replace_file(&path, &path.with_extension("tmp"), |draft| fs::write(draft, json))
    }

    /// The names of all the folders that a trace may have.
    pub fn folder_names() -> Vec<&'static str> {
        ["processes", "journals", "graphs"].into_iter().chain(TABLES.iter().map(|table| table.name)).collect()
    }

    pub fn create_folders(&self) -> Result<(), Error> {
        fs::create_dir_all(&self.root).map_err(Error::io(&self.root))?;
        let names = ["processes", "journals"].into_iter().chain(TABLES.iter().map(|table| table.name));
        for folder in names.map(|name| self.root.join(name)).chain(self.spool.clone()) {
            fs::create_dir_all(&folder).map_err(Error::io(&folder))?;
        }
        Ok(())
    }

    /// Removes all files of one process, its description first, so that no reader misses its rows.
    pub fn remove_process(&self, process: &str) -> Result<(), Error> {
        let files = self.list()?.remove(process).unwrap_or_default();
        let description = self.process_file(process);
        for path in std::iter::once(description.as_path()).chain(paths_in(&files)) {
            fs::remove_file(path).map_err(Error::io(path))?;
        }
        Ok(())
    }

    pub(crate) fn process_file(&self, process: &str) -> PathBuf {
        self.processes().join(format!("{process}.json"))
    }

    pub(crate) fn processes(&self) -> PathBuf {
        self.root.join("processes")
    }

    pub fn graph(&self, process: &str) -> PathBuf {
        self.root.join("graphs").join(format!("{process}.json"))
    }

    pub fn part(&self, table: &str, process: &str, part: u32) -> PathBuf {
        self.root.join(table).join(format!("{process}-{part:05}.parquet"))
    }

    pub(crate) fn journal(&self, table: &str, process: &str, part: u32) -> PathBuf {
        self.journals().join(format!("{process}-{part:05}.{table}.arrows"))
    }

    pub(crate) fn list(&self) -> Result<HashMap<String, ProcessFiles>, Error> {
        self.list_with(self.spool.iter())
    }

    /// Lists every process's files in one pass, since a listing is slow on a shared file system. A journal in one
    /// of the `spools` is newer than its copy.
    pub(crate) fn list_with<'a>(
        &self,
        spools: impl Iterator<Item = &'a PathBuf>,
    ) -> Result<HashMap<String, ProcessFiles>, Error> {
        let mut found = HashMap::new();
        // Journals first: one that is sealed in between is then listed twice, rather than not at all.
        let mut journals = files_ending(&self.root.join("journals"), ".arrows")?;
        for spool in spools {
            // A spool that cannot be read is reported as out of reach, by the absence of its files.
            journals.extend(files_ending(spool, ".arrows").unwrap_or_default());
        }
        for (stem, path) in journals {
            if let Some((stem, name)) = stem.rsplit_once('.')
                && let Some(table) = journal_names().find(|table| *table == name)
                && let Some(files) = entry_for(&mut found, table, stem)
            {
                files.journal = Some(path);
            }
        }
        for table in TABLES {
            for (stem, path) in files_ending(&self.root.join(table.name), ".parquet")? {
                if let Some(files) = entry_for(&mut found, table.name, &stem) {
                    files.sealed = Some(path);
                }
            }
        }
        Ok(found)
    }
}

/// The tables, and the journal of starts.
pub(crate) fn journal_names() -> impl Iterator<Item = &'static str> {
    TABLES.iter().map(|table| table.name).chain([STARTS])
}

pub(crate) fn paths_in(files: &ProcessFiles) -> impl Iterator<Item = &Path> {
    let parts = files.values().flat_map(BTreeMap::values);
    parts.flat_map(|part| [part.sealed.as_deref(), part.journal.as_deref()]).flatten()
}

/// `None` unless the stem is `<process>-<part>`.
fn entry_for<'a>(
    found: &'a mut HashMap<String, ProcessFiles>,
    table: &'static str,
    stem: &str,
) -> Option<&'a mut PartFiles> {
    let (process, part) = stem.rsplit_once('-')?;
    let part = part.parse().ok()?;
    Some(found.entry(process.to_owned()).or_default().entry(table).or_default().entry(part).or_default())
}

/// The stems and paths of a folder's files, in order. Hidden files, such as the `._` twins of macOS, are left out.
pub(crate) fn files_ending(folder: &Path, ending: &str) -> Result<Vec<(String, PathBuf)>, Error> {
    let entries = match fs::read_dir(folder).map_err(Error::io(folder)) {
        Err(error) if error.is_not_found() => return Ok(Vec::new()),
        entries => entries?,
    };
    let mut files = Vec::new();
    for entry in entries {
        let entry = entry.map_err(Error::io(folder))?;
        let name = entry.file_name();
        if let Some(stem) = name.to_str().and_then(|name| name.strip_suffix(ending))
            && !stem.starts_with('.')
        {
            files.push((stem.to_owned(), entry.path()));
        }
    }
    files.sort();
    Ok(files)
}
