//! Reading the measurements.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use flate2::read::GzDecoder;
use serde::de::DeserializeOwned;

pub(super) fn data_path(name: &str) -> PathBuf {
    let folder = std::env::var_os("MAREY_BENCH_DATA").expect("MAREY_BENCH_DATA names the folder of measurements");
    Path::new(&folder).join(name)
}

/// From a CSV file, which may be gzipped.
pub(super) fn read_rows<Row: DeserializeOwned>(path: &Path) -> Vec<Row> {
    let file = File::open(path).unwrap_or_else(|error| panic!("{}: {error}", path.display()));
    let is_gzipped = path.extension().is_some_and(|extension| extension == "gz");
    let text: Box<dyn Read> = if is_gzipped { Box::new(GzDecoder::new(file)) } else { Box::new(file) };
    csv::Reader::from_reader(text).deserialize().map(Result::unwrap).collect()
}
