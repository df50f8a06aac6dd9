//! Imports files that are given as text, and shows what came of them.

use std::path::PathBuf;

use marey_convert::{Error, Progress, import};
use marey_format::Trace;
use marey_format::internal::{Recording, Table};

pub(crate) struct Imported {
    pub recordings: Vec<Recording>,
    pub warnings: Vec<String>,
}

pub(crate) fn try_import(files: &[(&str, &[u8])]) -> Result<Imported, Error> {
    let scratch = tempfile::tempdir().unwrap();
    let [source, output]: [PathBuf; 2] = ["in", "out"].map(|name| scratch.path().join(name));
    for (name, bytes) in files {
        std::fs::create_dir_all(source.join(name).parent().unwrap()).unwrap();
        std::fs::write(source.join(name), bytes).unwrap();
    }
    import(&[source], &output, &Progress::default())?;
    let mut left = std::fs::read_dir(&output).unwrap().map(|entry| entry.unwrap().file_name());
    assert_eq!(left.find(|name| name.to_string_lossy().starts_with('.')), None, "the import left its scratch behind");
    assert_eq!(marey_format::internal::check(&output).unwrap().problems, [""; 0]);
    let trace = Trace::open(output).unwrap();
    let recordings = (0..trace.processes().len()).map(|process| trace.read(process).unwrap()).collect();
    Ok(Imported { recordings, warnings: trace.warnings().to_vec() })
}

pub(crate) fn import_one(file: impl AsRef<[u8]>) -> Imported {
    try_import(&[("trace.json", file.as_ref())]).unwrap()
}

impl Imported {
    /// The name, start and further arguments of every span and kernel, in order of time.
    pub(crate) fn events(&self) -> Vec<(String, i64, String)> {
        let mut events = Vec::new();
        for Recording { tables, .. } in &self.recordings {
            let spans = tables.spans.rows().map(|row| (row.name, row.start_ns, row.args));
            let kernels = tables.kernels.rows().map(|row| (row.name, row.start_ns.unwrap(), row.args));
            let text = |id: Option<_>| id.map_or(String::new(), |id| tables.names[id].to_owned());
            events.extend(spans.chain(kernels).map(|(name, start, args)| (text(Some(name)), start.0, text(args))));
        }
        events.sort_by_key(|&(_, start, _)| start);
        events
    }

    pub(crate) fn names(&self) -> Vec<String> {
        self.events().into_iter().map(|(name, ..)| name).collect()
    }
}
