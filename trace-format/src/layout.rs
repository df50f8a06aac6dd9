//! Where each file of a trace lies.

use std::collections::{BTreeMap, HashMap};
use std::fs;
use std::path::{Path, PathBuf};

use crate::Error;
use crate::schema::TABLES;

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
        let (mut copies, own) = (Vec::new(), format!("{process}-"));
        for (stem, path) in files_ending(&self.journals(), ".arrows")?.iter().filter(|it| it.0.starts_with(&own)) {
            let [draft, copy] = ["copy", "arrows"].map(|end| self.root.join("journals").join(format!("{stem}.{end}")));
            match fs::copy(path, &draft).and_then(|_| fs::rename(&draft, &copy)).map_err(Error::io(&copy)) {
                Err(error) if error.is_not_found() && !path.exists() => {}
                outcome => copies.push(outcome.map(|()| copy)?),
            }
        }
        Ok(copies)
    }

    /// Of all the folders that a trace may have.
    pub fn folder_names() -> Vec<&'static str> {
        ["processes", "journals", "graphs"].into_iter().chain(TABLES.iter().map(|table| table.name)).collect()
    }

    pub fn create_folders(&self) -> Result<(), Error> {
        fs::create_dir_all(&self.root).map_err(Error::io(&self.root))?;
        let names = ["processes", "journals"].into_iter().chain(TABLES.iter().map(|table| table.name));
        let mut folders = names.map(|name| self.root.join(name)).chain(self.spool.clone());
        folders.try_for_each(|path| fs::create_dir_all(&path).map_err(Error::io(&path)))
    }

    /// Removes all files of one process, its description first, so that no reader misses its rows.
    pub fn remove_process(&self, process: &str) -> Result<(), Error> {
        let tables = self.list()?.remove(process).unwrap_or_default().into_values();
        let rows = tables.flat_map(BTreeMap::into_values).flat_map(|files| [files.sealed, files.journal]).flatten();
        let mut paths = std::iter::once(self.processes().join(format!("{process}.json"))).chain(rows);
        paths.try_for_each(|path| fs::remove_file(&path).map_err(Error::io(&path)))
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
        let mut found = HashMap::<String, ProcessFiles>::new();
        let mut note = |table: &'static str, stem: &str, sealed: bool, path: &Path| {
            let Some((process, Ok(part))) = stem.rsplit_once('-').map(|(name, part)| (name, part.parse())) else {
                return;
            };
            let files = found.entry(process.to_owned()).or_default().entry(table).or_default().entry(part).or_default();
            *(if sealed { &mut files.sealed } else { &mut files.journal }) = Some(path.to_owned());
        };
        // Journals first: one that is sealed in between is then listed twice, rather than not at all.
        let spooled = spools.flat_map(|spool| files_ending(spool, ".arrows").unwrap_or_default());
        for (stem, path) in files_ending(&self.root.join("journals"), ".arrows")?.into_iter().chain(spooled) {
            let mut tables = TABLES.iter().map(|table| table.name).chain([STARTS]);
            if let Some((stem, name)) = stem.rsplit_once('.')
                && let Some(table) = tables.find(|table| *table == name)
            {
                note(table, stem, false, &path);
            }
        }
        for table in TABLES {
            for (stem, path) in files_ending(&self.root.join(table.name), ".parquet")? {
                note(table.name, &stem, true, &path);
            }
        }
        Ok(found)
    }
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
        if let Some(stem) = name.to_str().and_then(|name| name.strip_suffix(ending)).filter(|s| !s.starts_with('.')) {
            files.push((stem.to_owned(), entry.path()));
        }
    }
    files.sort();
    Ok(files)
}
