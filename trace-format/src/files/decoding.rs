//! What reading a part and reading a journal share.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::path::Path;

use arrow_array::RecordBatch;
use arrow_schema::Schema;

use crate::base::error::Error;
use crate::base::interrupt::Interrupted;
use crate::base::version::{FORMAT_VERSION, VERSION_KEY};

/// Takes a file's batches, one at a time.
pub(crate) type Sink<'a> = dyn FnMut(RecordBatch) -> Result<(), Error> + 'a;

pub(super) fn refuse_newer(schema: &Schema, path: &Path) -> Result<(), Error> {
    match schema.metadata().get(VERSION_KEY).and_then(|version| version.parse::<u64>().ok()) {
        Some(version) if version > FORMAT_VERSION.into() => Err(Error::NewerFormat { path: path.to_owned(), version }),
        _ => Ok(()),
    }
}

/// The Arrow and Parquet decoders panic on some corrupt input.
pub(super) fn contain_panic<T>(path: &Path, read: impl FnOnce() -> Result<T, Error>) -> Result<T, Error> {
    match catch_unwind(AssertUnwindSafe(read)) {
        Ok(outcome) => outcome,
        Err(cause) if cause.is::<Interrupted>() => resume_unwind(cause),
        Err(_) => Err(Error::damaged(path, "its contents are corrupt")),
    }
}
